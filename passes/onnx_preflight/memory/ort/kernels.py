"""What the CPU kernels do with memory, beyond reading inputs and writing outputs."""

from __future__ import annotations

import math
from itertools import zip_longest

import onnx_ir as ir

from onnx_preflight.memory.program import Step, Tensor
from onnx_preflight.memory.sizing import Sizes

# The input that a kernel may overwrite with its result. Binary arithmetic never does.
IN_PLACE = dict.fromkeys(
    "Cast Celu Clip Elu HardSigmoid LeakyRelu LogSoftmax Relu Selu Sigmoid Softmax Softplus "  # noqa: SIM905
    "Softsign Tanh ThresholdedRelu".split(),
    0,
) | {"ConvSum": 3}

# The constant inputs that a kernel copies into a layout of its own at load.
_MATRIX_PRODUCTS = ("MatMul", "FusedMatMul", "Gemm", "MatMulInteger", "MatMulIntegerToFloat")
_PACKED = dict.fromkeys(_MATRIX_PRODUCTS, (1,)) | {
    "Attention": (1,),
    "ConvTranspose": (1,),
    "DynamicQuantizeLSTM": (1, 2),
    "DynamicQuantizeMatMul": (1,),
    "FusedGemm": (1,),
    "GRU": (1, 2),
    "LSTM": (1, 2),
    "MatMulNBits": (1,),
    "QAttention": (1,),
    "QConv": (1,),
    "QGemm": (1, 3),
    "QLinearConv": (3,),
    "QLinearMatMul": (3,),
    "QMatMul": (1,),
}
# Temporaries as large as the result.
_COPIES = {"LRN": 2, "GroupNormalization": 2, "HardSwish": 1, "Mish": 1, "BiasGelu": 1}
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4, "DynamicQuantizeLSTM": 4}
_FLOAT = 4


def kernel(step: Step) -> str:
    return step.op.removeprefix("com.microsoft.")


def packed_weights(step: Step) -> list[Tensor]:
    found = [t for i in _PACKED.get(kernel(step), ()) if (t := step.input(i)) and t.constant]
    if kernel(step) in _MATRIX_PRODUCTS:
        found = [t for t in found if len(t.fact.dims or ()) == 2]
    return [tensor for tensor in found if tensor.dtype is not ir.DataType.DOUBLE]


def scratch_first(step: Step, sizes: Sizes) -> list[int]:
    """The buffers that a kernel takes even before its result, which decides where that lands."""
    if step.op != "Where" or not step.outputs:
        return []
    # Each operand is selected by the condition on its own, and the two are then merged.
    whole, result = sizes.bytes(step.outputs[0]), sizes.shape(step.outputs[0])
    condition, *operands = (sizes.shape(tensor) for tensor in step.inputs if tensor)
    if not whole or result is None or condition is None or None in operands:
        return [whole] * 2
    each = whole // math.prod(result)
    pairs = (zip_longest(condition[::-1], (shape or ())[::-1], fillvalue=1) for shape in operands)
    return [each * math.prod(map(max, dims)) for dims in pairs]


def scratch(step: Step, sizes: Sizes, opset: int) -> list[int]:
    """The buffers that a kernel takes from the arena and returns before it ends."""
    op = kernel(step)
    if not step.outputs:
        return []
    if op in _COPIES:
        return [sizes.bytes(step.outputs[0])] * _COPIES[op]
    if op in ("Sum", "Mean", "Max", "Min"):
        return [sizes.bytes(step.outputs[0])] * (len(step.inputs) > 2)
    if op in ("Loop", "Scan"):  # each iteration's results, before they are joined
        states = len(step.inputs) - 2 if op == "Loop" else len(step.outputs)
        return [sizes.bytes(tensor) for tensor in step.outputs[max(states, 0) :]]
    if op == "Einsum":  # transposed operands, and the product before its own transposition
        return [sizes.bytes(tensor) for tensor in (*step.reads, *step.outputs)]
    if op == "NonZero":
        return [sizes.bytes(step.outputs[0])]
    if not ("Conv" in op or "Attention" in op or "Softmax" in op or op in _GATES):
        return []
    shapes = [tensor and sizes.shape(tensor) for tensor in (*step.inputs, step.outputs[0])]
    try:
        return _by_shape(op, step, [shape or () for shape in shapes], opset)
    except (LookupError, ArithmeticError, TypeError):  # a shape is unknown, and reported as such
        return []


def _by_shape(op: str, step: Step, shapes: list[tuple[int, ...]], opset: int) -> list[int]:
    source, result = shapes[0], shapes[-1]
    if op in ("Softmax", "LogSoftmax"):  # any axis but the last is transposed there and back
        moved = opset >= 13 and step.attr("axis", -1) % len(source) != len(source) - 1
        return [_FLOAT * math.prod(source)] * 2 * moved
    if op in _GATES:  # the input's share of every gate, for all time steps at once
        gates = _FLOAT * math.prod(source[:2]) * step.attr("hidden_size") * _GATES[op]
        both = step.attr("direction") == "bidirectional"
        return [gates, gates, _FLOAT * math.prod(source), gates // _GATES[op]] if both else [gates]
    if "Attention" in op:
        return _attention(step, shapes)
    weight = shapes[3 if op == "QLinearConv" else 1]
    window, positions = math.prod(weight[1:]), math.prod(result[2:])
    if op == "ConvTranspose":  # one image as columns
        return [_FLOAT * window * math.prod(source[2:])]
    if op in ("ConvInteger", "QLinearConv", "QConv"):
        return [window * positions] * (math.prod(weight[2:]) > 1)
    # Float convolution expands a few columns at a time, unless filters outnumber positions.
    expands = weight[0] // step.attr("group", 1) > positions or len(source) > 5
    return [_FLOAT * window * positions] * (expands and step.outputs[0].block == 1)


def _attention(step: Step, shapes: list[tuple[int, ...]]) -> list[int]:
    query, result = shapes[0], shapes[-1]
    whole = _FLOAT * math.prod(result)
    if step.op == "Attention":
        heads = query[1] if len(query) == 4 else step.attr("q_num_heads")
        keys = shapes[1][-2] + (shapes[4][-2] if step.input(4) else 0)
        return [_FLOAT * query[0] * heads * query[-2] * keys]
    keys = query[1]
    if kernel(step) == "MultiHeadAttention":
        keys = shapes[1][-2] if step.input(1) else keys
        if not any(step.inputs[4:]) and not step.attr("unidirectional"):  # works in tiles
            return [whole] * 3
    if kernel(step) == "GroupQueryAttention" and step.input(3):
        keys += shapes[3][2]
    return [3 * whole, _FLOAT * query[0] * step.attr("num_heads") * query[1] * keys, whole]
