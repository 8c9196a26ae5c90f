"""Ops whose output has the shape of one input, or of all inputs broadcast together."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.analysis.call import MICROSOFT, Call, register_rule
from onnx_preflight.analysis.facts import Fact, Need
from onnx_preflight.analysis.symbolic import at_least
from onnx_preflight.ops import expect

BOOL, FLOAT = ir.DataType.BOOL, ir.DataType.FLOAT

_SAME_SHAPE = [
    "Abs",
    "Acos",
    "Acosh",
    "Asin",
    "Asinh",
    "Atan",
    "Atanh",
    "BitwiseNot",
    "Ceil",
    "Celu",
    "Clip",
    "Cos",
    "Cosh",
    "CumProd",
    "CumSum",
    "Elu",
    "Erf",
    "Exp",
    "Expm1",
    "Floor",
    "Gelu",
    "GroupNormalization",
    "HardSigmoid",
    "HardSwish",
    "Hardmax",
    "InstanceNormalization",
    "LRN",
    "LeakyRelu",
    "Log",
    "Log1p",
    "LogCumSumExp",
    "LogSoftmax",
    "LpNormalization",
    "MeanVarianceNormalization",
    "Mish",
    "Neg",
    "Not",
    "Reciprocal",
    "Relu",
    "ReverseSequence",
    "Round",
    "Scatter",
    "Selu",
    "Shrink",
    "Sigmoid",
    "Sign",
    "Sin",
    "Sinh",
    "Softmax",
    "Softplus",
    "Softsign",
    "Sqrt",
    "Swish",
    "Tan",
    "Tanh",
    "TensorScatter",
    "ThresholdedRelu",
    "Trilu",
]
_SAME_SHAPE_MICROSOFT = [
    "BiasAdd",
    "BiasGelu",
    "BiasSoftmax",
    "FastGelu",
    "Gelu",
    "GroupNorm",
    "MoE",
    "QLinearLeakyRelu",
    "QLinearSigmoid",
    "QLinearSoftmax",
    "QMoE",
    "QuickGelu",
    "Trilu",
]
_ARITHMETIC = [
    "Add",
    "And",
    "BitShift",
    "BitwiseAnd",
    "BitwiseOr",
    "BitwiseXor",
    "Div",
    "Max",
    "Mean",
    "Min",
    "Mod",
    "Mul",
    "Or",
    "PRelu",
    "Pow",
    "StringConcat",
    "Sub",
    "Sum",
    "Xor",
]
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")


@register_rule(*_SAME_SHAPE)
@register_rule(*_SAME_SHAPE_MICROSOFT, domain=MICROSOFT)
def _same_shape(call: Call) -> Fact:
    return call.result(call.fact().dims)


@register_rule("Identity")
def _identity(call: Call) -> Fact:
    return call.fact()


@register_rule("IsInf", "IsNaN", "RegexFullMatch")
def _predicate(call: Call) -> Fact:
    return call.result(call.fact().dims, BOOL)


@register_rule("Cast")
def _cast(call: Call) -> Fact:
    return call.result(call.fact().dims, call.dtype_attr("to"))


@register_rule("CastLike")
def _cast_like(call: Call) -> Fact:
    return Fact(call.dtype(1), call.fact().dims)


@register_rule("Bernoulli", "EyeLike", "RandomNormalLike", "RandomUniformLike")
def _like(call: Call) -> Fact:
    dtype = call.dtype_attr("dtype") if call.has_attr("dtype") else None
    return call.result(call.fact().dims, dtype)


@register_rule("Dropout")
def _dropout(call: Call) -> list[Fact]:
    dims = call.fact().dims
    return [call.result(dims), call.result(dims, BOOL if call.opset >= 10 else None)]


@register_rule(*_ARITHMETIC, *_COMPARISONS, "Where")
def _broadcasting(call: Call) -> Fact:
    op = call.node.op_type
    expect(len(call.inputs) > 0)
    dtype = BOOL if op in _COMPARISONS else call.dtype(1 if op == "Where" else 0)
    if dtype is None and op != "Pow":  # only an exponent can have a type of its own
        dtype = call.dtype(len(call.inputs) - 1)
    shapes = [fact.dims for fact in call.inputs if fact is not None and fact.dims is not None]
    if len(shapes) < len(call.inputs) or call.opset < 7:  # before that, an attribute aligns them
        return Fact(dtype)
    return Fact(dtype, call.broadcast(*shapes))


@register_rule("QLinearAdd", "QLinearMul", domain=MICROSOFT)
def _quantized_binary(call: Call) -> Fact:
    return call.result(call.broadcast(call.shape(0), call.shape(3), traced=False))


@register_rule("QLinearWhere", domain=MICROSOFT)
def _quantized_where(call: Call) -> Fact:
    shapes = [call.shape(index) for index in (0, 1, 4)]
    return Fact(call.dtype(1), call.broadcast(*shapes, traced=False))


@register_rule("QuantizeLinear", domain=MICROSOFT)
def _quantize(call: Call) -> Fact:
    return Fact(call.dtype(2) if call.has(2) else ir.DataType.UINT8, call.fact().dims)


@register_rule("DequantizeLinear", domain=MICROSOFT)
def _dequantize(call: Call) -> Fact:
    return Fact(call.dtype(1), call.fact().dims)


@register_rule("BiasSplitGelu", domain=MICROSOFT)
def _split_gelu(call: Call) -> Fact:
    *outer, width = call.shape(min_rank=1)
    return call.result((*outer, width // 2))


@register_rule("LayerNormalization", "SimplifiedLayerNormalization")
def _layer_norm(call: Call) -> list[Fact]:
    dims = call.shape()
    axis = call.axis(len(dims), -1)
    stash = call.dtype_attr("stash_type", FLOAT)
    statistic = Fact(stash, dims[:axis] + (1,) * (len(dims) - axis))
    return [Fact(call.dtype(1), dims), statistic, statistic]


@register_rule("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def _skip_layer_norm(call: Call) -> list[Fact]:
    dims = call.shape()
    statistic = Fact(FLOAT, (*dims[:-1], 1))
    return [call.result(dims), statistic, statistic, call.result(dims)]


@register_rule("EmbedLayerNormalization", "QEmbedLayerNormalization", domain=MICROSOFT)
def _embed_layer_norm(call: Call) -> list[Fact]:
    batch, length = call.shape(rank=2)
    quantized = call.node.op_type == "QEmbedLayerNormalization"
    has_position_ids = not quantized and call.has(8)
    positions = call.fact(3).dims
    if positions and not has_position_ids and not at_least(positions[0], length):
        call.require(Need.AT_LEAST, positions[0], length, (3, 0), (0, 1), only_if=[batch])
    embedded = Fact(call.dtype(8 if quantized else 2), (batch, length, call.shape(2, rank=2)[1]))
    return [embedded, Fact(ir.DataType.INT32, (batch,)), embedded]
