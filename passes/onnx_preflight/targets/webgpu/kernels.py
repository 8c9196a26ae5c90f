"""Which nodes run on the device, going by JSEP's kernels, and the hazards of both backends.

A node that has no kernel runs correctly on the CPU, so most hazards skip it.
"""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from onnx_preflight.analysis import (
    Call,
    number_operands,
)
from onnx_preflight.graph import is_size_guard
from onnx_preflight.targets.target import Hazard, op_name

MAX_OPERANDS = 7  # a shader binds 8 buffers, the result included

_Type = ir.DataType
_FLOATS = {_Type.FLOAT, _Type.FLOAT16}
_NUMBERS = _FLOATS | {_Type.INT32, _Type.UINT32}
_KERNELS = (
    (
        _FLOATS,
        """Acos Acosh ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization Ceil Clip
        Conv ConvTranspose Cos Cosh DFT DepthToSpace Einsum Elu Erf Exp Flatten Floor Gelu Gemm
        GlobalAveragePool GlobalMaxPool GridSample HardSigmoid HardSwish InstanceNormalization
        LayerNormalization LeakyRelu Log MatMul MaxPool Pad Reciprocal ReduceL1 ReduceL2
        ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
        ReduceSumSquare Relu Resize Sigmoid SimplifiedLayerNormalization Sin Sinh Softmax Split
        Sqrt Tan Tanh ThresholdedRelu""",
    ),
    (
        _FLOATS,
        """com.microsoft.Attention com.microsoft.BiasAdd com.microsoft.BiasSplitGelu
        com.microsoft.FastGelu com.microsoft.FusedConv com.microsoft.Gelu
        com.microsoft.GroupQueryAttention com.microsoft.MatMulNBits
        com.microsoft.MultiHeadAttention com.microsoft.QuickGelu com.microsoft.RotaryEmbedding
        com.microsoft.SkipLayerNormalization com.microsoft.SkipSimplifiedLayerNormalization""",
    ),
    (
        _NUMBERS,
        """Abs Add Concat CumSum Div Equal Gather GatherElements GatherND Greater GreaterOrEqual
        Less LessOrEqual Mul Neg Pow Range Reshape ScatterND Slice Squeeze Sub Tile Transpose
        Unsqueeze Where""",
    ),
    (_NUMBERS | {_Type.BOOL}, "Cast Expand"),
    ({_Type.BOOL}, "Not"),
    ({_Type.INT8, _Type.UINT8, _Type.INT32}, "DequantizeLinear"),
    ({_Type.INT4, _Type.UINT4, _Type.UINT8}, "com.microsoft.GatherBlockQuantized"),
)
_TYPES_OF = {op: types for types, ops in _KERNELS for op in ops.split()}
_NO_WORK = {"CastLike", "Constant", "Dropout", "Identity", "If", "Shape", "Size"}


def is_on_device(call: Call) -> bool:
    """Whether there is a kernel for the node. An unknown type is assumed to have one."""
    op = op_name(call.node)
    dtypes = [call.dtype(1 if op == "Where" else 0)]
    if op == "Cast":
        dtypes.append(call.dtype_attr("to"))
    return op in _TYPES_OF and all(dtype is None or dtype in _TYPES_OF[op] for dtype in dtypes)


def on_device(spot: Callable[[Call], bool]) -> Callable[[Call], bool]:
    return lambda call: is_on_device(call) and spot(call)


def _is_size_work(call: Call) -> bool:
    """Sizes and small constants are best left on the CPU, where the device reads them from."""
    if call.node.op_type in ("ConstantOfShape", "Expand", "Range", "Tile"):
        return False
    if is_size_guard(call.node):
        return True
    return all(fact is None or fact.elements is not None for fact in call.inputs)


def _is_int64_work(call: Call) -> bool:
    """Whether a node would be on the device, were it not for int64."""
    dtypes = {call.dtype(index) for index in number_operands(call.node)}
    if call.node.op_type == "Cast" and dtypes:
        dtypes.add(call.dtype_attr("to"))
    others_fit = dtypes - {_Type.INT64} <= _NUMBERS | {_Type.BOOL}
    return _Type.INT64 in dtypes and others_fit and not _is_size_work(call)


def _falls_back(call: Call) -> bool:
    is_function = call.node.domain not in ("", "com.microsoft", "ai.onnx.ml")
    if is_function or op_name(call.node) in _NO_WORK or _is_size_work(call):
        return False
    return not is_on_device(call) and not _is_int64_work(call)


def _uses_float16(call: Call) -> bool:
    if call.node.op_type == "Cast" and call.dtype_attr("to") == _Type.FLOAT16:
        return True
    # A weight's Cast is done once, as the model loads, and on the CPU.
    is_folded = all(
        v is None or (v.is_initializer() and not v.is_graph_input()) for v in call.node.inputs
    )
    return call.dtype(1 if call.node.op_type == "Where" else 0) == _Type.FLOAT16 and not is_folded


def _softmax_flattens(call: Call) -> bool:
    rank = len(call.shape())
    return call.opset < 13 and call.axis(rank, 1) < rank - 1


KERNEL_HAZARDS = (
    Hazard(
        name="old-softmax",
        ops=("Softmax",),
        spot=on_device(_softmax_flattens),
        message="on WebGPU a Softmax before opset 13 fails or is wrong, unless on the last axis",
        rewrite="flat-softmax",
    ),
    Hazard(
        name="pool-indices",
        ops=("MaxPool",),
        spot=on_device(lambda call: any(value.name for value in call.node.outputs[1:])),
        message="on WebGPU a MaxPool fails if it has an output for the indices",
        fix="Export it without the indices.",
    ),
    Hazard(
        name="antialias",
        ops=("Resize",),
        spot=on_device(lambda call: call.flag("antialias")),
        message="on WebGPU a Resize with antialias fails",
        fix="Export it without antialias, or resize outside the model.",
    ),
    Hazard(
        name="float16",
        spot=on_device(_uses_float16),
        message="{op} works in float16, which is silently wrong on a device without shader-f16",
        certain=False,
        fix="Ship a float32 model where `adapter.features` lacks shader-f16.",
    ),
    Hazard(
        name="int64",
        spot=_is_int64_work,
        message="{op} falls back to the CPU, since WebGPU has no int64",
        certain=False,
        rewrite="narrow-integers",
        fix="Give the largest sizes with --dim, so that more is proven to fit int32.",
    ),
    Hazard(
        name="no-kernel",
        spot=_falls_back,
        message="{op} falls back to the CPU, since WebGPU has no kernel for it in this type",
        certain=False,
        fix="It is right, but the device waits for it; in a hot path, export another op.",
    ),
)
