"""Axis rules of ops that work by element or along a few axes, and of products."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.analysis import Call, Unknown
from onnx_preflight.ops import (
    expect,
    normalized,
    reduced_axes,
)
from onnx_preflight.pieces.axis_rules.table import (
    Dependence,
    Dims,
    Follow,
    broadcast,
    first,
    rule,
    rule_of,
)

# Element by element


@rule(
    """
    Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast CastLike Ceil Celu Clip Cos Cosh Elu
    Erf Exp Floor Gelu HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg Not
    Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan
    Tanh ThresholdedRelu com.microsoft.Gelu com.microsoft.QuickGelu
    """
)
def _unary(call: Call, result: Dims, axis: int) -> Dependence:
    return first(axis)


@rule(
    """
    Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less
    LessOrEqual Max Mean Min Mod Mul Or Pow PRelu Sub Sum Where Xor
    """
)
def _elementwise(call: Call, result: Dims, axis: int) -> Dependence:
    return Dependence(broadcast(call, range(len(call.inputs)), len(result) - axis))


def is_by_element(node: ir.Node) -> bool:
    return rule_of(node) in (_unary, _elementwise)


@rule("QuantizeLinear DequantizeLinear")
def _quantization(call: Call, result: Dims, axis: int) -> Dependence:
    has_one_scale = call.fact(1).count == 1
    expect(has_one_scale or (len(call.shape(1)) == 1 and axis != call.axis(len(result), 1)))
    return first(axis)


# Along one axis, or a few


@rule("Softmax LogSoftmax Hardmax")
def _softmax(call: Call, result: Dims, axis: int) -> Dependence:
    if call.opset < 13:  # it takes all axes from its own on as one
        expect(axis < call.axis(len(result), 1))
    else:
        expect(axis != call.axis(len(result), -1))
    return first(axis)


@rule("LpNormalization TopK")
def _along_last_axis(call: Call, result: Dims, axis: int) -> Dependence:
    expect(axis != call.axis(len(result), -1))
    return first(axis)


@rule("CumSum")
def _cumulative_sum(call: Call, result: Dims, axis: int) -> Dependence:
    along = call.size(1)
    expect(isinstance(along, int) and axis != normalized(along, len(result)))
    return first(axis)


@rule("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def _layer_norm(call: Call, result: Dims, axis: int) -> Dependence:
    expect(axis < call.axis(len(result), -1))
    expect(not broadcast(call, [1, 2], len(result) - axis))
    return first(axis)


@rule("BatchNormalization LRN")
def _by_channel(call: Call, result: Dims, axis: int) -> Dependence:
    expect(axis != 1 and not call.flag("training_mode"))
    return first(axis)


@rule("InstanceNormalization")
def _instance_norm(call: Call, result: Dims, axis: int) -> Dependence:
    expect(axis < 2)
    return first(0) if axis == 0 else Dependence({0: Follow(1), 1: Follow(0), 2: Follow(0)})


@rule("GroupNormalization DepthToSpace SpaceToDepth")
def _by_image(call: Call, result: Dims, axis: int) -> Dependence:
    expect(axis == 0)
    return first(0)


@rule("GlobalAveragePool GlobalMaxPool GlobalLpPool")
def _global_pool(call: Call, result: Dims, axis: int) -> Dependence:
    expect(axis < 2)
    return first(axis)


@rule(
    """
    ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare ArgMax ArgMin
    """
)
def _reduction(call: Call, result: Dims, axis: int) -> Dependence:
    rank = len(call.shape())
    reduced = [call.axis(rank)] if call.node.op_type.startswith("Arg") else reduced_axes(call)
    if call.flag("keepdims", True):
        expect(axis not in reduced)
        return first(axis)
    return first([each for each in range(rank) if each not in reduced][axis])


# Products


@rule("MatMul MatMulInteger")
def _matmul(call: Call, result: Dims, axis: int) -> Dependence:
    left, right = call.shape(0, min_rank=2), call.shape(1, min_rank=2)
    zero_points = (call.fact(index) for index in (2, 3) if call.has(index))
    from_end = len(result) - axis
    if from_end == 2 and len(right) == 2:  # where zero points go by column, any rows will do
        expect(not call.has(2) or call.fact(2).count == 1)
    else:
        expect(all(fact.count == 1 for fact in zero_points))
    if from_end == 1:
        return Dependence({1: Follow(len(right) - 1)})
    if from_end == 2:
        return first(len(left) - 2)
    return Dependence(broadcast(call, [0, 1], from_end))


@rule("com.microsoft.MatMulNBits com.microsoft.BiasGelu com.microsoft.FastGelu")
def _by_row(call: Call, result: Dims, axis: int) -> Dependence:
    expect(axis < len(result) - 1)
    return first(axis)


@rule("Gemm")
def _gemm(call: Call, result: Dims, axis: int) -> Dependence:
    is_transposed = call.flag("transA" if axis == 0 else "transB")
    factor = {axis: Follow(1 - axis if is_transposed else axis)}
    return Dependence(factor | broadcast(call, [2], 2 - axis))


@rule("Einsum")
def _einsum(call: Call, result: Dims, axis: int) -> Dependence:
    operands, arrow, letters = call.str_attr("equation").replace(" ", "").partition("->")
    expect(bool(arrow) and "." not in operands + letters)
    letter, terms = letters[axis], operands.split(",")
    expect(all(term.count(letter) <= 1 for term in terms))
    places = {index: term.index(letter) for index, term in enumerate(terms) if letter in term}
    return Dependence({i: Follow(at) for i, at in places.items() if call.shape(i)[at] != 1})


@rule("GRU LSTM RNN")
def _recurrent(call: Call, result: Dims, axis: int) -> Dependence:
    """By batch, with the lengths and the first states."""
    expect(axis == 2 and not call.flag("layout"))
    batch_axes = {0: 1, 4: 0, 5: 1, 6: 1}
    return Dependence({index: Follow(at) for index, at in batch_axes.items() if call.has(index)})


@rule("Attention")
def _attention(call: Call, result: Dims, axis: int) -> Dependence:
    """By batch, by head, or by query row where no row's position counts."""
    expect(len(call.inputs) <= 4)
    if axis == 0:
        return Dependence(dict.fromkeys((0, 1, 2), Follow(0)) | broadcast(call, [3], 4))
    if axis == 1 and len(result) == 4:
        heads, shared = call.shape(0)[1], call.shape(1)[1]
        if not isinstance(heads, int) or not isinstance(shared, int) or shared < 1:
            raise Unknown
        expect(not call.has_attr("q_num_heads") and not call.has_attr("kv_num_heads"))
        keys = dict.fromkeys((1, 2), Follow(1, up=heads // shared))
        return Dependence({0: Follow(1)} | keys | broadcast(call, [3], 3))
    only_scales = set(call.node.attributes) <= {"scale", "softcap", "q_num_heads", "kv_num_heads"}
    expect(axis == len(result) - 2 and only_scales)
    return Dependence({0: Follow(axis)} | broadcast(call, [3], 2))
