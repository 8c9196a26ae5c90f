"""onnxruntime-web on WebGPU, with JSEP: the backend that `import "onnxruntime-web"` gives.

A node that JSEP has no kernel for runs correctly on the CPU, so most hazards skip it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable

import onnx_ir as ir

from onnx_preflight.analysis import (
    Analysis,
    Call,
    Origin,
    at_least,
    axis_length,
    equal,
    number_operands,
    slice_bounds,
    symbols_of,
)
from onnx_preflight.dims import INT32_MAX
from onnx_preflight.graph import is_op, is_size_guard
from onnx_preflight.targets.hosts import CHROMIUM
from onnx_preflight.targets.target import DRIVERS, Hazard, Target, op_name
from onnx_preflight.targets.web import WEB, WEB_HAZARDS, external_data_line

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


def _is_on_device(call: Call) -> bool:
    """Whether there is a kernel for the node. An unknown type is assumed to have one."""
    op = op_name(call.node)
    dtypes = [call.dtype(1 if op == "Where" else 0)]
    if op == "Cast":
        dtypes.append(call.dtype_attr("to"))
    return op in _TYPES_OF and all(dtype is None or dtype in _TYPES_OF[op] for dtype in dtypes)


def _on_device(spot: Callable[[Call], bool]) -> Callable[[Call], bool]:
    return lambda call: _is_on_device(call) and spot(call)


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
    return not _is_on_device(call) and not _is_int64_work(call)


def _reverses_wrongly(call: Call) -> bool:
    """A reversal is right only from the last element, and if it stops before the first."""
    for bound in slice_bounds(call):
        dim = axis_length(call, bound.axis)
        if bound.backward:
            stops_early = at_least(bound.end, 0) or at_least(bound.end + dim, 0)
            if not stops_early or not equal(bound.first(dim), dim - 1):
                return True
    return False


def _has_unsorted_axes(call: Call) -> bool:
    call.shape()  # without a rank, negative axes have no order
    axes = [bound.axis for bound in slice_bounds(call)]
    return axes != sorted(axes)


def _lacks_axes(call: Call) -> bool:
    return not call.is_given("axes") and len(slice_bounds(call)) < len(call.shape())


def _has_crossed_bounds(call: Call) -> bool:
    return any(
        bound.forward and at_least(bound.end, 0) and at_least(bound.start, bound.end + 1)
        for bound in slice_bounds(call)
    )


def _lacks_conv_attributes(call: Call) -> bool:
    """With `kernel_shape` the others get their defaults. Without it only 2-D pads do."""
    if call.has_attr("kernel_shape"):
        return False
    has_pads = call.has_attr("pads") or len(call.fact(1).dims or ()) == 4
    return not (has_pads and call.has_attr("strides") and call.has_attr("dilations"))


def _may_have_no_indices(call: Call) -> bool:
    """Whether the data decide the number of indices, as they do after NonZero."""
    counts = call.fact(1).dims or ()
    return any(
        not at_least(count, 1) and any(s.origin is not Origin.INPUT for s in symbols_of([count]))
        for count in counts
    )


def _shares_a_shader(node: ir.Node, facts: Analysis) -> bool:
    """Whether an earlier GatherND differs only in the rank of its result, which a key omits."""

    def ranks(gather: ir.Node) -> list[int]:
        return [len(facts[value].dims or ()) for value in (gather.inputs[0], gather.outputs[0])]

    data, result = ranks(node)
    earlier = itertools.takewhile(lambda other: other is not node, node.graph or ())
    others = [ranks(n) for n in earlier if is_op(n, "GatherND") and _is_on_device(facts.call(n))]
    return any(rank == data and other != result for rank, other in others)


def _has_wide_attribute(call: Call) -> bool:
    return any(abs(x) > INT32_MAX for x in call.ints_attr("starts") + call.ints_attr("ends"))


def _uses_float16(call: Call) -> bool:
    if call.node.op_type == "Cast" and call.dtype_attr("to") == _Type.FLOAT16:
        return True
    # A weight's Cast is done once, as the model loads, and on the CPU.
    is_folded = all(
        v is None or (v.is_initializer() and not v.is_graph_input()) for v in call.node.inputs
    )
    return call.dtype(1 if call.node.op_type == "Where" else 0) == _Type.FLOAT16 and not is_folded


_HAZARDS = (
    Hazard(
        name="reversal",
        ops=("Slice",),
        spot=_on_device(_reverses_wrongly),
        message="on WebGPU a Slice with a negative step always starts at the last element, and "
        "never takes the first",
        rewrite="slice-as-gather",
        fix="On a dynamic axis, that needs opset 11 or later.",
    ),
    Hazard(
        name="slice-axes",
        ops=("Slice",),
        spot=_on_device(_has_unsorted_axes),
        message="on WebGPU a Slice whose axes are not in rising order mixes up their bounds",
        rewrite="sort-slice-axes",
    ),
    Hazard(
        name="no-axes",
        ops=("Slice",),
        spot=_on_device(_lacks_axes),
        message="on WebGPU a Slice of the first few axes fails unless it names them",
        rewrite="sort-slice-axes",
    ),
    Hazard(
        name="crossed-slice",
        ops=("Slice",),
        spot=_on_device(_has_crossed_bounds),
        message="on WebGPU a Slice that ends before it starts fails, where it should be empty",
        fix="End it at its start.",
    ),
    Hazard(
        name="slice-attributes",
        ops=("Slice",),
        spot=_on_device(_has_wide_attribute),
        message="on WebGPU a Slice before opset 10 has its bounds cut to 32 bits, so that "
        "INT64_MAX means -1",
        fix="Export at opset 10 or later.",
    ),
    Hazard(
        name="conv-defaults",
        ops=("Conv",),
        spot=_on_device(_lacks_conv_attributes),
        message="on WebGPU a Conv fails if it leaves its attributes at their defaults",
        rewrite="conv-defaults",
    ),
    Hazard(
        name="ceil-mode",
        ops=("AveragePool", "MaxPool"),
        spot=_on_device(lambda call: call.flag("ceil_mode")),
        message="on WebGPU a {op} with ceil_mode fails",
        fix="Export it with explicit padding.",
    ),
    Hazard(
        name="pool-dilations",
        ops=("MaxPool",),
        spot=_on_device(lambda call: any(step != 1 for step in call.ints_attr("dilations"))),
        message="on WebGPU a MaxPool with dilations gives wrong numbers",
        fix="Export it without dilations.",
    ),
    Hazard(
        name="no-indices",
        ops=("GatherND", "ScatterND"),
        spot=_on_device(_may_have_no_indices),
        message="on WebGPU a {op} fails when it has no indices, and the data decide that here",
        certain=False,
        rewrite="through-double",
    ),
    Hazard(
        name="shared-shader",
        ops=("GatherND",),
        spot=_is_on_device,
        confirm=_shares_a_shader,
        message="on WebGPU a GatherND fails if it follows one whose result has another rank",
        certain=False,
        rewrite="through-double",
    ),
    Hazard(
        name="float16",
        spot=_on_device(_uses_float16),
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

WEBGPU = Target(
    name="webgpu",
    title="onnxruntime-web on WebGPU",
    hazards=WEB_HAZARDS + _HAZARDS,
    backends={"JSEP": DRIVERS / "webgpu_jsep.py", "native": DRIVERS / "webgpu_native.py"},
    missing=CHROMIUM.missing,
    release=WEB.release,
    own_ops=("com.microsoft.BiasAdd", "com.microsoft.BiasSplitGelu"),
    data_files_line=external_data_line,
)
