"""tract, on the CPU, with dynamic dims left symbolic."""

from __future__ import annotations

import contextlib
import re
from collections import defaultdict

import onnx_ir as ir

from onnx_preflight.analysis import (
    Analysis,
    Call,
    Int,
    Need,
    Origin,
    SliceBound,
    Unknown,
    at_least,
    equal,
    substitute,
    symbols_of,
)
from onnx_preflight.dims import real_name
from onnx_preflight.graph import is_op, producer_of, subgraphs, upstream
from onnx_preflight.targets import common_hazards, spotting
from onnx_preflight.targets.target import DRIVERS, Hazard, Target, needs_module

_BROADCASTS = ("Add", "Div", "Equal", "Greater", "Less", "Max", "Min", "Mul", "Pow", "Sub", "Where")
_NOT_AN_EXPRESSION = re.compile(r":|\w +\w")
_NUMBER_OPERAND = {"Resize": 3, "TopK": 1, "Trilu": 1}
_MISSING_OPS = """
    AffineGrid Bernoulli BitCast CausalConvWithState CenterCropPad Col2Im CumProd DeformConv
    DequantizePacked Det Expm1 GeGLU GroupedMatMul ImageDecoder LinearAttention Log1p
    LogCumSumExp Loop LpPool MaxUnpool NegativeLogLikelihoodLoss Optional OptionalGetElement
    OptionalHasElement Pack RegexFullMatch ReverseSequence RoiAlign
    SoftmaxCrossEntropyLoss StringConcat StringNormalizer StringSplit SwiGLU TensorScatter
    TfIdfVectorizer Unique Unpack Upsample
"""
_SEQUENCE_OPS = """
    ConcatFromSequence SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert
    SequenceLength SequenceMap SplitToSequence
"""
_CLASSICAL_OPS = """
    ArrayFeatureExtractor CategoryMapper LinearClassifier LinearRegressor Normalizer
    TreeEnsembleClassifier
"""


def broadcast_numbers(facts: Analysis) -> dict[ir.Value | None, set[int]]:
    """The static dims of each value that come of broadcasting a dynamic dim, as in `[N] + [3]`.

    tract calls that dim `broadcast(N, 3)`, and refuses a model that says it is 3.
    """
    sources: dict[ir.Node, set[int]] = defaultdict(set)
    for needed in facts.requirements:
        numbers = {side for side in (needed.left, needed.right) if isinstance(side, int)}
        if needed.need is Need.BROADCAST and len(numbers) == 1:
            sources[needed.node] |= numbers
    found: dict[ir.Value | None, set[int]] = {}
    for node in (node for graph in facts.graphs() for node in graph) if sources else ():
        inherited = sources[node].union(*(found.get(value, ()) for value in node.inputs))
        if not inherited:
            continue
        # Any other number may derive from those, unless an input has it in its own right.
        plain = {dim for value in node.inputs for dim in facts[value].dims or ()} - inherited
        for value in node.outputs:
            found[value] = {d for d in facts[value].dims or () if isinstance(d, int)} - plain - {1}
    return found


def _steps_where_tract_cannot(bound: SliceBound, dim: Int) -> bool:
    if bound.step == 1 or not isinstance(dim, int):
        return bound.step != 1
    return not (at_least(dim, bound.step) and at_least(bound.start, -dim) and dim > 0)


def _may_pass_the_axis(bound: SliceBound, dim: Int) -> bool:
    reaches = [abs(x) for x in (bound.start, bound.end) if isinstance(x, int)]
    return not isinstance(dim, int) and any(
        1 < x < 2**31 - 1 and not at_least(dim, x) for x in reaches
    )


def _pads_by_varying_amounts(call: Call) -> bool:
    return not all(isinstance(amount, int) for amount in call.vector("pads"))


def _reads_unnamed_dims(call: Call) -> bool:
    return any(spotting.unnamed_axes(value) for value in call.node.inputs if value is not None)


def _reads_unreadable_names(call: Call) -> bool:
    ports = (v for v in call.node.inputs if v and v.is_graph_input())
    dims = (dim for v in ports if spotting.is_in_main_graph(v) for dim in v.shape or ())
    return any(_NOT_AN_EXPRESSION.search(real_name(dim) or "") for dim in dims)


def _has_operand_from_dims(call: Call) -> bool:
    return not all(isinstance(x, int) for x in call.sizes(_NUMBER_OPERAND[call.node.op_type]))


def _slices_by_attributes(call: Call) -> bool:
    return not call.has(1) and spotting.on_some_axis(lambda _, dim: not isinstance(dim, int))(call)


def _has_dynamic_batch(call: Call) -> bool:
    return not isinstance(call.shape(rank=3)[0 if call.flag("layout") else 1], int)


def _has_doubtful_shape(node: ir.Node, facts: Analysis) -> bool:
    """A stored name that no input has, or a number that follows only from a broadcast."""
    if node.graph is None or not node.outputs or not spotting.is_in_main_graph(node.outputs[0]):
        return False
    stated = [dim for v in node.outputs if not v.is_graph_output() for dim in v.shape or ()]
    known = {None, *(real_name(dim) for port in node.graph.inputs for dim in port.shape or ())}
    if any(real_name(dim) not in known for dim in stated):
        return True
    if not stated or node.op_type not in _BROADCASTS:
        return False
    operands = (reversed(facts[value].dims or ()) for value in node.inputs)
    pairs = (pair for dims in operands for pair in zip(dims, reversed(stated)))
    return any(not isinstance(dim, int) and str(dim) != str(said) for dim, said in pairs)


def _has_unlike_branches(node: ir.Node, facts: Analysis) -> bool:
    shapes = ([facts[value].dims for value in branch.outputs] for branch in subgraphs(node))
    return len({tuple(each) for each in shapes}) > 1


def _flattens_several_dims(call: Call) -> bool:
    return sum(not isinstance(dim, int) for dim in call.shape()) > 1


def _has_shape_from_data(call: Call) -> bool:
    operand = call.fact(0 if call.node.op_type == "ConstantOfShape" else 1)
    if operand.elements is None:
        return True
    return any(size.origin is Origin.VALUE for size in symbols_of(operand.elements))


def _casts_dims_to_int32(call: Call) -> bool:
    holds_dims = call.fact().elements is not None and call.fact().constant is None
    return holds_dims and call.dtype_attr("to") == ir.DataType.INT32


def _joins_unlike_dims(call: Call) -> bool:
    first, *others = (call.shape(index) for index in range(len(call.inputs)))
    axis = call.axis(len(first), 1)
    pairs = (pair for shape in others for i, pair in enumerate(zip(first, shape)) if i != axis)
    return not all(equal(a, b) for a, b in pairs)


def _multiplies_sums(call: Call) -> bool:
    """tract multiplies `B * (H - 2) * (W - 2)` out in part, and then cannot divide it by B."""
    dynamic = [dim for dim in call.shape() if not isinstance(dim, int)]
    zeros = dict.fromkeys(symbols_of(dynamic), 0)
    return len(dynamic) > 2 and any(substitute(dim, zeros) != 0 for dim in dynamic)


def _fits_some_sizes_only(node: ir.Node, facts: Analysis) -> bool:
    needs = (Need.EQUAL, Need.MULTIPLE)
    return any(needed.node is node and needed.need in needs for needed in facts.requirements)


def _reads_a_cast_to_int64(node: ir.Node, facts: Analysis) -> bool:
    """tract keeps the result of such a Cast, and what is computed from it, as symbolic sizes."""
    pending, seen = [node.inputs[0]], set()
    while pending:
        value = pending.pop()
        maker = producer_of(value)
        if maker is None or maker in seen or facts[value].dtype != ir.DataType.INT64:
            continue
        if is_op(maker, "Cast"):
            return True
        seen.add(maker)
        pending += () if is_op(maker, "ConstantOfShape") else maker.inputs
    return False


def _rounds_a_dim_down(call: Call) -> bool:
    """Whether a Conv always has the same leftover, as a stride of 2 has on `2*N + 1` elements."""
    with contextlib.suppress(Unknown):
        sizes, kernel = call.shape()[2:], call.shape(1)[2:]
        pads = call.ints_attr("pads") or (0, 0) * len(sizes)
        dilations = call.ints_attr("dilations") or (1,) * len(sizes)
        rows = zip(sizes, kernel, dilations, call.ints_attr("strides"), pads, pads[len(sizes) :])
        for size, width, dilation, stride, before, after in rows:
            room = size + before + after - (width - 1) * dilation - 1
            leftover = room - room // max(stride, 1) * stride
            if not isinstance(size, int) and isinstance(leftover, int) and leftover != 0:
                return True
    return False


def _joins_a_rounded_dim(node: ir.Node, facts: Analysis) -> bool:
    """tract does not see that `(2*N + 1)/2` is N, so all operands must come by the same Convs."""
    call = facts.call(node)
    axis = call.axis(len(call.shape()), 1)
    if all(isinstance(dim, int) for i, dim in enumerate(call.shape()) if i not in (0, axis)):
        return False
    convs = (each for each in node.graph or () if is_op(each, "Conv"))
    rounding = frozenset(each for each in convs if _rounds_a_dim_down(facts.call(each)))
    return bool(rounding) and len({rounding & upstream([value]) for value in node.inputs}) > 1


_HAZARDS = (
    *common_hazards.missing_ops("tract", _MISSING_OPS, classical_ops=_CLASSICAL_OPS),
    Hazard(
        name="sequence",
        ops=tuple(_SEQUENCE_OPS.split()),
        message="tract has no sequences, and so no {op}",
        rewrite="split-sequences",
        fix="That needs the sequence to be read at constant places.",
    ),
    *common_hazards.beyond_plain_graphs("tract"),
    Hazard(
        name="unnamed-dims",
        spot=_reads_unnamed_dims,
        message="tract refuses the input that it reads, since a dynamic dim of it has no name",
        rewrite="name-dims",
    ),
    Hazard(
        name="unreadable-name",
        spot=_reads_unreadable_names,
        message="tract refuses the input that it reads, since a dim's name has a space or a colon",
        fix="Export it with plain names, such as batch_size, or pin the dims with --dim.",
    ),
    Hazard(
        name="operand-from-dims",
        ops=tuple(_NUMBER_OPERAND),
        spot=_has_operand_from_dims,
        message="tract may fail on a {op} whose sizes or k come from a dynamic dim",
        certain=False,
        fix="Pin the dims with --dim.",
    ),
    Hazard(
        name="attribute-slice",
        ops=("Slice",),
        spot=_slices_by_attributes,
        message="before opset 10, tract refuses most Slices of a dynamic axis",
        certain=False,
        fix="Export at opset 11 or later, or pin the dims with --dim.",
    ),
    Hazard(
        name="recurrent-batch",
        ops=("GRU", "LSTM", "RNN"),
        spot=_has_dynamic_batch,
        message="tract may fail on a {op} whose batch size changes between runs",
        certain=False,
        fix="Pin the batch size with --dim.",
    ),
    Hazard(
        name="stored-shape",
        confirm=_has_doubtful_shape,
        message="tract refuses a stored shape, such as min(T, 512), unless it derives the same",
        certain=False,
        rewrite="drop-shapes",
    ),
    Hazard(
        name="unlike-branches",
        ops=("If",),
        confirm=_has_unlike_branches,
        message="tract refuses an If whose branches give different shapes",
        certain=False,
        fix="Export each branch as a model of its own.",
    ),
    Hazard(
        name="flattened-dims",
        ops=("Flatten",),
        spot=_flattens_several_dims,
        message="tract refuses to flatten a tensor that has two dynamic dims",
        fix="Write it as a Reshape, or pin the dims with --dim.",
    ),
    Hazard(
        name="product-of-sums",
        ops=("Reshape",),
        spot=_multiplies_sums,
        message="tract may refuse to reshape three dynamic dims if one is a sum, such as H - 2",
        certain=False,
        fix="Pin the batch size with --dim.",
    ),
    Hazard(
        name="unlike-counts",
        ops=("Reshape",),
        confirm=_fits_some_sizes_only,
        message="tract may refuse a Reshape that fits at some sizes only",
        certain=False,
        fix="Pin the dims with --dim.",
    ),
    Hazard(
        name="summed-cast",
        ops=("CumSum",),
        confirm=_reads_a_cast_to_int64,
        message="tract takes what is cast to int64 for sizes, and fails on a CumSum of them",
        certain=False,
        fix="Export the sum in int32.",
    ),
    Hazard(
        name="shape-from-data",
        ops=("ConstantOfShape", "Expand", "Reshape", "Tile"),
        spot=_has_shape_from_data,
        message="tract may refuse this {op}, whose shape does not follow from the inputs' dims",
        certain=False,
        fix="Compute the shape from dims, or make it a constant.",
    ),
    Hazard(
        name="int32-dims",
        ops=("Cast",),
        spot=_casts_dims_to_int32,
        message="tract loses track of a dim that is cast to int32, and refuses it as a shape",
        certain=False,
        fix="Pin the dims with --dim.",
    ),
    Hazard(
        name="unlike-dims",
        ops=("Concat",),
        spot=_joins_unlike_dims,
        message="tract refuses a Concat whose other dims are equal at some sizes only",
        certain=False,
        fix="Pin the dims with --dim.",
    ),
    Hazard(
        name="rounded-dim",
        ops=("Concat",),
        confirm=_joins_a_rounded_dim,
        message="tract may refuse this Concat, since it does not see that a strided Conv gives one "
        "operand the length of another",
        certain=False,
        fix="Pin the dims with --dim.",
    ),
    Hazard(
        name="mel-filters",
        ops=("MelWeightMatrix",),
        message="tract may place the filters of a {op} in other bins than ONNX Runtime does",
        certain=False,
        fix="Store the filters, by rewriting with --fold-floats --max-growth 1MiB.",
    ),
    Hazard(
        name="random-like",
        ops=("RandomNormalLike",),
        message="tract refuses {op}",
        fix="Draw the noise outside, and make it an input.",
    ),
    Hazard(
        name="stft-rank",
        ops=("STFT",),
        spot=spotting.has_rank_2_signal,
        message="tract refuses an STFT whose signal has rank 2; the spec asks for rank 3",
        rewrite="stft-rank",
    ),
    Hazard(
        name="cropping-pad",
        ops=("Pad",),
        spot=spotting.crops,
        message="tract crashes on a Pad with a negative amount",
        rewrite="pad-then-slice",
    ),
    Hazard(
        name="varying-pad",
        ops=("Pad",),
        spot=_pads_by_varying_amounts,
        message="tract refuses a Pad whose amounts depend on a dim",
        rewrite="pad-then-slice",
        fix="Where that leaves it, pin the dims with --dim.",
    ),
    Hazard(
        name="stepped-slice",
        ops=("Slice",),
        spot=spotting.on_some_axis(_steps_where_tract_cannot),
        message="tract refuses most Slices that reverse or stride a dynamic or too short axis",
        certain=False,
        rewrite="slice-as-gather",
        fix="On a dynamic axis, that needs opset 11 or later.",
    ),
    Hazard(
        name="unclamped-slice",
        ops=("Slice",),
        spot=spotting.on_some_axis(_may_pass_the_axis),
        message="tract fails where the axis is shorter than a bound, instead of clamping it",
        certain=False,
        fix="Keep the inputs that long, and say so with --dim.",
    ),
)

TRACT = Target(
    name="tract",
    title="tract",
    hazards=_HAZARDS,
    backends={"CPU": DRIVERS / "tract.py"},
    missing=needs_module("tract", extra="tract"),
    takes_shapes=False,
)
