"""Kernels that compute on whole temporary tensors, which they take from the arena."""

from __future__ import annotations

import math
from itertools import zip_longest

import onnx_ir as ir

from onnx_preflight.memory.ort.scratch.rules import FLOAT, NOTHING, Kernel, Scratch, rule

# Temporaries as large as the first input. Most are steps of the function that stands for the op.
_INPUT_COPIES = (
    dict.fromkeys(("BiasGelu", "CenterCropPad", "FastGelu", "HardSwish", "Mish", "Swish"), 1)
    | dict.fromkeys(("LRN", "MeanVarianceNormalization"), 2)
    | dict.fromkeys(("GroupNormalization", "SoftmaxCrossEntropyLoss"), 3)
)
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4, "DynamicQuantizeLSTM": 4}
_SCAN_LAYOUT = ("scan_input_axes", "scan_output_axes")


@rule(*_INPUT_COPIES)
def _copies(kernel: Kernel) -> Scratch:
    return Scratch([kernel.bytes(0)] * _INPUT_COPIES[kernel.op])


@rule("Sum", "Mean", "Max", "Min")
def _result_so_far(kernel: Kernel) -> Scratch:
    return Scratch([kernel.result_bytes]) if len(kernel.step.inputs) > 2 else NOTHING


@rule("Where", "QLinearWhere")
def _where(kernel: Kernel) -> Scratch:
    """Each operand is selected by the condition on its own, and the two are then merged."""
    total = kernel.result_bytes
    if not total or not kernel.has_shapes or kernel.op != "Where":
        return Scratch(arena_first=[total, total])
    item = total // math.prod(kernel.result_shape)
    counts = [_broadcast_count(kernel.shape(0), kernel.shape(index)) for index in (1, 2)]
    return Scratch(arena_first=[item * count for count in counts])


def _broadcast_count(a: tuple[int, ...], b: tuple[int, ...]) -> int:
    return math.prod(max(pair) for pair in zip_longest(reversed(a), reversed(b), fillvalue=1))


@rule("Loop")
def _loop(kernel: Kernel) -> Scratch:
    """Each iteration's results, before they are joined."""
    state_count = max(len(kernel.step.inputs) - 2, 0)
    return Scratch([kernel.sizes.bytes(tensor) for tensor in kernel.step.outputs[state_count:]])


@rule("Scan")
def _scan(kernel: Kernel) -> Scratch:
    """What is scanned along another axis than the first is transposed."""
    step, attributes = kernel.step, kernel.step.node.attributes
    state_count = len(step.inputs) - step.int_attr("num_scan_inputs")
    copies = []
    for name, tensors in zip(_SCAN_LAYOUT, (step.reads[: len(step.inputs)], step.outputs)):
        axes = attributes.get_ints(name, ())
        copies += [kernel.sizes.bytes(t) for t, axis in zip(tensors[state_count:], axes) if axis]
    return Scratch(copies)


@rule("Softmax", "LogSoftmax", "Hardmax", "QLinearSoftmax")
def _softmax(kernel: Kernel) -> Scratch:
    """Any axis but the last is transposed there and back. Before opset 13 it is flattened."""
    axis = kernel.step.int_attr("axis", -1)
    is_last = axis == -1 or (kernel.has_shapes and axis == len(kernel.shape(0)) - 1)
    return NOTHING if kernel.opset < 13 or is_last else Scratch([kernel.bytes(0)] * 2)


@rule(*_GATES)
def _recurrent(kernel: Kernel) -> Scratch:
    """The input's share of every gate is computed for all time steps at once."""
    states = FLOAT * math.prod(kernel.shape(0)[:2]) * kernel.step.int_attr("hidden_size")
    gates = states * _GATES[kernel.op]
    if kernel.step.text_attr("direction") != "bidirectional":
        return Scratch([gates])
    reversed_input = FLOAT * kernel.count(0)
    return Scratch([gates, gates, reversed_input, states])


@rule("Conv", "ConvSum", "FusedConv", "ConvTranspose", "DeformConv")
@rule("ConvInteger", "QLinearConv", "QConv")
def _conv(kernel: Kernel) -> Scratch:
    """One image as columns (im2col): a window of the input for each position."""
    op, source = kernel.op, kernel.shape(0)
    weight = kernel.shape(3 if op == "QLinearConv" else 1)
    window, positions = math.prod(weight[1:]), math.prod(kernel.result_shape[2:])
    if op == "ConvTranspose":
        return Scratch([FLOAT * window * math.prod(source[2:])])
    if op == "DeformConv":  # with four neighbours and their weights for each sampled point
        taps = math.prod(weight[2:]) * positions
        return Scratch([FLOAT * source[1] * taps, 16 * kernel.count(2) // max(source[0], 1)])
    if op in ("ConvInteger", "QLinearConv", "QConv"):
        is_pointwise = math.prod(weight[2:]) <= 1
        return NOTHING if is_pointwise else Scratch([window * positions])
    if kernel.step.outputs[0].channel_block > 1:
        return NOTHING
    # Floats are expanded a few columns at a time, unless filters outnumber positions.
    filters = weight[0] // kernel.step.int_attr("group", 1)
    has_over_three_axes = len(source[2:]) > 3
    is_expanded = filters > positions or has_over_three_axes
    return Scratch([FLOAT * window * positions]) if is_expanded else NOTHING


@rule("Attention", "QAttention", "MultiHeadAttention", "GroupQueryAttention")
def _attention(kernel: Kernel) -> Scratch:
    """The scores of all heads, and for the contrib ops Q, K, V and the result by head."""
    step, query = kernel.step, kernel.shape(0)
    if step.op == "Attention":  # the standard op
        heads = query[1] if len(query) == 4 else step.int_attr("q_num_heads")
        past = kernel.shape(4)[-2] if step.input(4) else 0
        return Scratch([FLOAT * query[0] * heads * query[-2] * (kernel.shape(1)[-2] + past)])
    result = FLOAT * math.prod(kernel.result_shape)
    batch, queries = query[0], query[1]
    keys = queries
    if kernel.op == "MultiHeadAttention":
        has_mask_or_cache = any(step.inputs[4:]) or step.int_attr("unidirectional")
        if not has_mask_or_cache:  # it works in tiles, and never holds all scores
            return Scratch([result, result, result])
        if step.input(1):
            keys = kernel.shape(1)[-2]
    cache = {"Attention": 4, "QAttention": 8, "MultiHeadAttention": 6}.get(kernel.op, 3)
    if step.input(cache):
        keys += kernel.shape(cache)[-2]
    scores = FLOAT * batch * step.int_attr("num_heads") * queries * keys
    return Scratch([3 * result, scores, result])


@rule("DynamicQuantizeMatMul")
def _quantized_input(kernel: Kernel) -> Scratch:
    return Scratch([kernel.bytes(0) // FLOAT])


@rule("QLinearMatMul", "QMatMul", "QGemm")
def _wide_sums(kernel: Kernel) -> Scratch:
    """A result of 8 bits is summed in 32."""
    is_float = kernel.step.outputs[0].dtype is ir.DataType.FLOAT
    return NOTHING if is_float else Scratch([FLOAT * kernel.result_bytes])


@rule("QLinearAveragePool")
def _dequantized_input(kernel: Kernel) -> Scratch:
    return Scratch([FLOAT * kernel.bytes(0)])


@rule("MatMulNBits", "MatMulBnb4")
def _low_bit_product(kernel: Kernel) -> Scratch:
    """A weight that was packed at load meets a quantized input. Any other is dequantized whole."""
    step, weight = kernel.step, kernel.step.input(1)
    if kernel.op == "MatMulNBits" and weight is not None and weight.constant:
        is_quantized = step.int_attr("accuracy_level") == 4 or not step.node.domain
        return Scratch([kernel.bytes(0) // FLOAT]) if is_quantized else NOTHING
    return Scratch([FLOAT * step.int_attr("K") * step.int_attr("N")])


@rule("Multinomial")
def _cumulative_odds(kernel: Kernel) -> Scratch:
    return Scratch([8 * kernel.shape(0)[-1]])


@rule("LinearClassifier")
def _input_as_floats(kernel: Kernel) -> Scratch:
    is_float = kernel.step.reads[0].dtype is ir.DataType.FLOAT
    return NOTHING if is_float else Scratch([FLOAT * kernel.count(0)])


@rule("SVMClassifier", "SVMRegressor")
def _support_vector_products(kernel: Kernel) -> Scratch:
    """Each row against each support vector."""
    step = kernel.step
    vectors = step.int_attr("n_supports") + sum(
        step.node.attributes.get_ints("vectors_per_class", ())
    )
    return Scratch([FLOAT * math.prod(kernel.shape(0)[:-1]) * vectors])
