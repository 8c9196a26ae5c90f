"""What the CPU kernels do with memory, beyond reading inputs and writing outputs."""

from __future__ import annotations

import math
from itertools import zip_longest

import onnx_ir as ir

from onnx_preflight.memory.program import Block, Step, Tensor
from onnx_preflight.memory.tensor_sizes import TensorSizes

# The input that a kernel may overwrite with its result. Binary arithmetic never does.
IN_PLACE = {"ConvSum": 3} | dict.fromkeys(
    {"Cast", "Celu", "Clip", "Elu", "HardSigmoid", "LeakyRelu", "LogSoftmax", "Relu", "Selu"}
    | {"Sigmoid", "Softmax", "Softplus", "Softsign", "Tanh", "ThresholdedRelu"},
    0,
)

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
_RESULT_COPIES = {
    "NonZero": 1,
    "LRN": 2,
    "GroupNormalization": 2,
    "HardSwish": 1,
    "Mish": 1,
    "BiasGelu": 1,
}
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4, "DynamicQuantizeLSTM": 4}
_FLOAT = 4  # bytes
# Standard ops whose kernels take working memory that grows with their input, and is left out here.
_UNMODELLED = frozenset(
    {"TopK", "Unique", "NonMaxSuppression", "DFT", "Det", "Multinomial", "RoiAlign"}
    | {"ScatterND", "GatherND", "DeformConv", "TfIdfVectorizer", "ImageDecoder", "Scan"}
    | {"SoftmaxCrossEntropyLoss", "MeanVarianceNormalization", "SequenceMap"}
)


def unmodelled_ops(program: Block) -> list[str]:
    """The ops whose scratch memory is not in the estimate. Of other domains, few are known."""
    found = set()
    for step in (step for block in program.walk() for step in block.steps):
        op = _kernel(step)
        is_known = op in _PACKED or op in _RESULT_COPIES or "Attention" in op or "Conv" in op
        if step.op in _UNMODELLED or (step.node.domain and not is_known):
            found.add(step.op)
    return sorted(found)


def packed_weights(step: Step) -> list[Tensor]:
    operands = (step.input(index) for index in _PACKED.get(_kernel(step), ()))
    weights = [tensor for tensor in operands if tensor is not None and tensor.constant]
    if _kernel(step) in _MATRIX_PRODUCTS:
        weights = [weight for weight in weights if len(weight.dims) == 2]
    return [weight for weight in weights if weight.dtype is not ir.DataType.DOUBLE]


def scratch_before_result(step: Step, sizes: TensorSizes) -> list[int]:
    """The buffers that a kernel takes even before its result, which decides where that lands."""
    if step.op != "Where" or not step.outputs:
        return []
    # Each operand is selected by the condition on its own, and the two are then merged.
    result_bytes, result = sizes.bytes(step.outputs[0]), sizes.shape(step.outputs[0])
    shapes = [shape for shape in map(sizes.shape, step.reads) if shape is not None]
    if not result_bytes or result is None or len(shapes) != 3:
        return [result_bytes, result_bytes]
    condition, *operands = shapes
    item_bytes = result_bytes // math.prod(result)
    return [item_bytes * _broadcast_count(condition, operand) for operand in operands]


def scratch_after_result(step: Step, sizes: TensorSizes, opset: int) -> list[int]:
    """The other buffers that a kernel takes from the arena, and returns before it ends."""
    op = _kernel(step)
    if not step.outputs:
        return []
    if op in _RESULT_COPIES:
        return [sizes.bytes(step.outputs[0])] * _RESULT_COPIES[op]
    if op in ("Sum", "Mean", "Max", "Min") and len(step.inputs) > 2:  # the result so far
        return [sizes.bytes(step.outputs[0])]
    if op == "Loop":  # each iteration's results, before they are joined
        state_count = max(len(step.inputs) - 2, 0)
        return [sizes.bytes(tensor) for tensor in step.outputs[state_count:]]
    if op == "Einsum":  # transposed operands, and the product before its own transposition
        return [sizes.bytes(tensor) for tensor in (*step.reads, *step.outputs)]
    try:
        if op in ("Softmax", "LogSoftmax"):
            return _softmax_scratch(step, sizes, opset)
        if op in _GATES:
            return _recurrent_scratch(step, sizes)
        if "Attention" in op:
            return _attention_scratch(step, sizes)
        if "Conv" in op:
            return _conv_scratch(step, sizes)
    except (IndexError, ZeroDivisionError):  # a shape is unknown, which the plan reports
        pass
    return []


def _kernel(step: Step) -> str:
    return step.op.removeprefix("com.microsoft.")


def _shape(tensor: Tensor | None, sizes: TensorSizes) -> tuple[int, ...]:
    """Empty for a tensor that is absent or of unknown rank."""
    return () if tensor is None else sizes.shape(tensor) or ()


def _broadcast_count(a: tuple[int, ...], b: tuple[int, ...]) -> int:
    return math.prod(max(pair) for pair in zip_longest(reversed(a), reversed(b), fillvalue=1))


def _softmax_scratch(step: Step, sizes: TensorSizes, opset: int) -> list[int]:
    """Any axis but the last is transposed there and back. Before opset 13 it is flattened."""
    source = _shape(step.input(0), sizes)
    if opset < 13 or step.int_attr("axis", -1) % len(source) == len(source) - 1:
        return []
    return [_FLOAT * math.prod(source)] * 2


def _recurrent_scratch(step: Step, sizes: TensorSizes) -> list[int]:
    """The input's share of every gate is computed for all time steps at once."""
    source = _shape(step.input(0), sizes)
    states = _FLOAT * math.prod(source[:2]) * step.int_attr("hidden_size")
    gates = states * _GATES[_kernel(step)]
    if step.text_attr("direction") != "bidirectional":
        return [gates]
    reversed_input = _FLOAT * math.prod(source)
    return [gates, gates, reversed_input, states]


def _conv_scratch(step: Step, sizes: TensorSizes) -> list[int]:
    """One image as columns (im2col): a window of the input for each position."""
    op = _kernel(step)
    source, result = _shape(step.input(0), sizes), _shape(step.outputs[0], sizes)
    weight = _shape(step.input(3 if op == "QLinearConv" else 1), sizes)
    window, positions = math.prod(weight[1:]), math.prod(result[2:])
    if op == "ConvTranspose":
        return [_FLOAT * window * math.prod(source[2:])]
    if op in ("ConvInteger", "QLinearConv", "QConv"):
        is_pointwise = math.prod(weight[2:]) <= 1
        return [] if is_pointwise else [window * positions]
    if step.outputs[0].channel_block > 1:
        return []
    # Floats are expanded a few columns at a time, unless filters outnumber positions.
    filters = weight[0] // step.int_attr("group", 1)
    has_over_three_axes = len(source[2:]) > 3
    return [_FLOAT * window * positions] if filters > positions or has_over_three_axes else []


def _attention_scratch(step: Step, sizes: TensorSizes) -> list[int]:
    """The scores of all heads, and for the contrib ops Q, K, V and the result by head."""
    query, key = _shape(step.input(0), sizes), _shape(step.input(1), sizes)
    if step.op == "Attention":  # the standard op
        heads = query[1] if len(query) == 4 else step.int_attr("q_num_heads")
        past = _shape(step.input(4), sizes)[-2] if step.input(4) else 0
        return [_FLOAT * query[0] * heads * query[-2] * (key[-2] + past)]
    result = _FLOAT * math.prod(_shape(step.outputs[0], sizes))
    batch, queries = query[0], query[1]
    keys = queries
    if _kernel(step) == "MultiHeadAttention":
        has_mask_or_cache = any(step.inputs[4:]) or step.int_attr("unidirectional")
        if not has_mask_or_cache:  # it works in tiles, and never holds all scores
            return [result, result, result]
        if step.input(1):
            keys = key[-2]
    if _kernel(step) == "GroupQueryAttention" and step.input(3):
        keys += _shape(step.input(3), sizes)[2]
    scores = _FLOAT * batch * step.int_attr("num_heads") * queries * keys
    return [3 * result, scores, result]
