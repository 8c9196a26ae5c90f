"""What JSEP gets wrong: the WebGPU backend that `import "onnxruntime-web"` gives."""

from __future__ import annotations

import contextlib
import itertools
import math

import onnx_ir as ir

from onnx_preflight.analysis import (
    Analysis,
    Call,
    Int,
    Origin,
    Unknown,
    at_least,
    axis_length,
    equal,
    lower,
    slice_bounds,
    symbols_of,
)
from onnx_preflight.dims import INT32_MAX
from onnx_preflight.graph import all_nodes, is_op, subgraphs, upstream
from onnx_preflight.ops import REDUCTIONS, reduced_axes
from onnx_preflight.targets.target import Hazard
from onnx_preflight.targets.webgpu.kernels import MAX_OPERANDS, is_on_device, on_device

_POOLS = ("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool")
# The runtime wraps these in Transposes, to run them with the channels last.
_CHANNELS_LAST = (
    *_POOLS, "BatchNormalization", "Conv", "ConvTranspose", "DepthToSpace", "GridSample",
    "InstanceNormalization", "Resize",
)  # fmt: skip
_MANY_ROWS = 1024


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
    others = [ranks(n) for n in earlier if is_op(n, "GatherND") and is_on_device(facts.call(n))]
    return any(rank == data and other != result for rank, other in others)


def _has_wide_attribute(call: Call) -> bool:
    return any(abs(x) > INT32_MAX for x in call.ints_attr("starts") + call.ints_attr("ends"))


def behind_transposes(model: ir.Model) -> set[ir.Node]:
    """All nodes of which `_follows_a_transpose` holds. No Slice there should gain an axis."""
    found: set[ir.Node] = set()
    for node in all_nodes(model):
        for source in node.predecessors():
            if source in found or subgraphs(source) or is_op(source, "Transpose", *_CHANNELS_LAST):
                found.add(node)
    return found


def _follows_a_transpose(node: ir.Node, facts: Analysis) -> bool:
    """The optimizer moves a Transpose down past a Slice, and permutes the Slice's axes for that."""
    return any(is_op(each, "Transpose", *_CHANNELS_LAST) for each in upstream(node.inputs[:1]))


def _splits_by_count(call: Call) -> bool:
    """Without lengths, the kernel reads the stored shape, at the axis as it is written."""
    if call.is_given("split"):
        return False
    dims = call.shape()
    return call.int_attr("axis", 0) < 0 or not isinstance(dims[call.axis(len(dims))], int)


def _has_needless_flag(call: Call) -> bool:
    return call.flag("noop_with_empty_axes") and call.has(1) and len(call.constants("axes")) > 0


def _has_many_rows(call: Call) -> bool:
    """As the kernel counts them: from as many of the first dims as the attribute has axes."""
    axes = call.ints_attr("axes")
    dims = enumerate(call.shape()[: len(axes)])
    return math.prod(max(lower(dim), 1) for axis, dim in dims if axis not in axes) > _MANY_ROWS


def _reduced_lengths(call: Call) -> dict[int, Int]:
    dims = call.shape()
    axes = reduced_axes(call) if call.node.op_type in REDUCTIONS else [call.axis(len(dims))]
    return {axis: dims[axis] for axis in axes}


def _reuses_a_loop(node: ir.Node, facts: Analysis) -> bool:
    """Whether a shader whose loop has another length may be used, since its key omits that."""
    call = facts.call(node)
    lengths = _reduced_lengths(call)
    if not all(isinstance(length, int) for length in lengths.values()):
        return True
    for other in (facts.call(each) for each in node.graph or () if is_op(each, node.op_type)):
        with contextlib.suppress(Unknown):
            theirs = _reduced_lengths(other)
            has_same_key = other.rank() == call.rank() and theirs.keys() == lengths.keys()
            if has_same_key and theirs != lengths:
                return True
    return False


JSEP_HAZARDS = (
    Hazard(
        name="reversal",
        ops=("Slice",),
        spot=on_device(_reverses_wrongly),
        message="on WebGPU a Slice with a negative step always starts at the last element, and "
        "never takes the first",
        rewrite="slice-as-gather",
        fix="On a dynamic axis, that needs opset 11 or later.",
    ),
    Hazard(
        name="slice-axes",
        ops=("Slice",),
        spot=on_device(_has_unsorted_axes),
        message="on WebGPU a Slice whose axes are not in rising order mixes up their bounds",
        rewrite="sort-slice-axes",
    ),
    Hazard(
        name="no-axes",
        ops=("Slice",),
        spot=on_device(_lacks_axes),
        message="on WebGPU a Slice of the first few axes fails unless it names them",
        rewrite="sort-slice-axes",
    ),
    Hazard(
        name="crossed-slice",
        ops=("Slice",),
        spot=on_device(_has_crossed_bounds),
        message="on WebGPU a Slice that ends before it starts fails, where it should be empty",
        fix="End it at its start.",
    ),
    Hazard(
        name="slice-attributes",
        ops=("Slice",),
        spot=on_device(_has_wide_attribute),
        message="on WebGPU a Slice before opset 10 has its bounds cut to 32 bits, so that "
        "INT64_MAX means -1",
        fix="Export at opset 10 or later.",
    ),
    Hazard(
        name="conv-defaults",
        ops=("Conv",),
        spot=on_device(_lacks_conv_attributes),
        message="on WebGPU a Conv fails if it leaves its attributes at their defaults",
        rewrite="conv-defaults",
    ),
    Hazard(
        name="ceil-mode",
        ops=("AveragePool", "MaxPool"),
        spot=on_device(lambda call: call.flag("ceil_mode")),
        message="on WebGPU a {op} with ceil_mode fails",
        fix="Export it with explicit padding.",
    ),
    Hazard(
        name="pool-dilations",
        ops=("MaxPool",),
        spot=on_device(lambda call: any(step != 1 for step in call.ints_attr("dilations"))),
        message="on WebGPU a MaxPool with dilations gives wrong numbers",
        fix="Export it without dilations.",
    ),
    Hazard(
        name="no-indices",
        ops=("GatherND", "ScatterND"),
        spot=on_device(_may_have_no_indices),
        message="on WebGPU a {op} fails when it has no indices, and the data decide that here",
        certain=False,
        rewrite="through-double",
    ),
    Hazard(
        name="shared-shader",
        ops=("GatherND",),
        spot=is_on_device,
        confirm=_shares_a_shader,
        message="on WebGPU a GatherND fails if it follows one whose result has another rank",
        certain=False,
        rewrite="through-double",
    ),
    Hazard(
        name="permuted-axes",
        ops=("Slice",),
        spot=on_device(lambda call: len(slice_bounds(call)) > 1),
        confirm=_follows_a_transpose,
        message="on WebGPU a Slice of several axes may mix up their bounds after a Conv or a "
        "Transpose",
        certain=False,
        rewrite="slice-each-axis",
    ),
    Hazard(
        name="wide-split",
        ops=("Split",),
        spot=on_device(lambda call: len(call.node.outputs) > MAX_OPERANDS),
        message=f"on WebGPU a Split into more than {MAX_OPERANDS} parts gives zeros",
        rewrite="split-as-slices",
    ),
    Hazard(
        name="split-by-count",
        ops=("Split",),
        spot=on_device(_splits_by_count),
        message="on WebGPU a Split into equal parts gives empty ones if its axis is dynamic or "
        "negative",
        rewrite="split-as-slices",
    ),
    Hazard(
        name="wide-concat",
        ops=("Concat",),
        spot=on_device(lambda call: len(call.inputs) > MAX_OPERANDS),
        message=f"before onnxruntime-web 1.31, a Concat of more than {MAX_OPERANDS} tensors gives "
        "zeros on WebGPU",
        certain=False,
        rewrite="nest-concats",
    ),
    Hazard(
        name="reduction-flag",
        ops=REDUCTIONS,
        spot=on_device(_has_needless_flag),
        confirm=_reuses_a_loop,
        message="on WebGPU a {op} with noop_with_empty_axes may use the length of an earlier one",
        certain=False,
        rewrite="plain-axes",
    ),
    Hazard(
        name="many-rows",
        ops=REDUCTIONS,
        spot=on_device(_has_many_rows),
        confirm=_reuses_a_loop,
        message="on WebGPU a {op} of this many rows may use the length of an earlier one",
        certain=False,
        fix="Export at opset 18 or later.",
    ),
    Hazard(
        name="arg-length",
        ops=("ArgMax", "ArgMin"),
        spot=is_on_device,
        confirm=_reuses_a_loop,
        message="on WebGPU an {op} may use the length of an earlier one, in this run or another",
        certain=False,
        fix="Export it as a TopK of 1, or pin the length with --dim.",
    ),
    Hazard(
        name="pad-axes",
        ops=("Pad",),
        spot=on_device(lambda call: call.has(3) and any(x < 0 for x in call.constants("axes"))),
        message="on WebGPU a Pad pads the wrong side if it names a negative axis",
        rewrite="plain-axes",
    ),
    Hazard(
        name="reversed-sum",
        ops=("CumSum",),
        spot=on_device(lambda call: call.flag("reverse")),
        message="on WebGPU a CumSum with reverse gives wrong numbers",
        fix="Export it as a flip, a CumSum and a flip.",
    ),
    Hazard(
        name="vector-product",
        ops=("MatMul",),
        spot=on_device(lambda call: 1 in (call.rank(0), call.rank(1))),
        message="on WebGPU a MatMul fails if an operand has rank 1",
        fix="Export it with that operand as a row or a column.",
    ),
    Hazard(
        name="volume",
        ops=(*_POOLS, "ConvTranspose"),
        spot=on_device(lambda call: len(call.shape()) > 4),
        message="on WebGPU a {op} fails in three dimensions",
        fix="Export it in two dimensions, with the third folded into the batch.",
    ),
)
