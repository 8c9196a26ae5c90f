"""Hazards that a model has at every size: Slice sentinels, false annotations, cast weights."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

import onnx_ir as ir

from onnx_preflight.analysis import (
    NARROW_FLOATS,
    Analysis,
    Call,
    Int,
    SliceBound,
    Unknown,
    at_least,
    axis_length,
    behind_moves,
    is_lazy_weight_gate,
    is_sentinel,
    is_small_vector,
    show_integer,
    slice_bounds,
)
from onnx_preflight.checks.findings import (
    RUN_REWRITE,
    Entry,
    Kind,
    finding,
)
from onnx_preflight.graph import all_nodes, is_op, stored_tensor
from onnx_preflight.sizes import annotated_values, fault
from onnx_preflight.units import show_bytes

_MEND_THE_NODE = "Make the node give what it is annotated with; the model does not load as it is."


def sentinel_slices(facts: Analysis) -> Iterator[Entry]:
    for graph in facts.graphs():
        for node in graph:
            if is_op(node, "Slice"):
                yield from _slice_findings(node, facts.call(node))


def _slice_findings(node: ir.Node, call: Call) -> Iterator[Entry]:
    try:
        bounds = slice_bounds(call)
    except Unknown:
        starts_and_ends = [x for index in (1, 2) for x in call.fact(index).elements or ()]
        if sentinels := [x for x in starts_and_ends if is_sentinel(x)]:
            fix = "Export it with constant axes, and then run `onnx-preflight rewrite`."
            yield _sentinel_finding(node, sentinels, fix)
        return
    for bound in bounds:
        if bound.ambiguous:
            message = (
                f"axis {bound.axis} has a negative step and ends at {show_integer(bound.end)}: "
                "the spec gives nothing, and ONNX Runtime the whole reversal"
            )
            yield finding(node, Kind.AMBIGUOUS_SLICE, message, "End it at INT64_MIN to reverse.")
    clear = [bound for bound in bounds if not bound.ambiguous]
    sentinels = [
        x for bound in clear for x in _replaceable_sentinels(bound, axis_length(call, bound.axis))
    ]
    if sentinels:
        yield _sentinel_finding(node, sentinels, _sentinel_fix(call, clear))


def _replaceable_sentinels(bound: SliceBound, dim: Int) -> list[int]:
    """The sentinels, except the end of a reversal and those that are within the axis."""
    sentinels = bound.sentinels[:-1] if bound.is_open_reversal(dim) else bound.sentinels
    return [sentinel for sentinel in sentinels if not at_least(dim, abs(sentinel))]


def _sentinel_finding(node: ir.Node, sentinels: Sequence[Int], fix: str) -> Entry:
    shown = " and ".join(dict.fromkeys(map(show_integer, sentinels)))
    message = f"it has {shown} as a bound, which tools can take for a length"
    return finding(node, Kind.SLICE_SENTINEL, message, fix)


def _sentinel_fix(call: Call, bounds: list[SliceBound]) -> str:
    if call.opset < 10:  # bounds are attributes there, so no dim can take their place
        return "Convert the model to opset 10 or later, and run `onnx-preflight rewrite`."
    if any(bound.sentinels and not (bound.forward or bound.backward) for bound in bounds):
        return "Export it with a constant step, and then run `onnx-preflight rewrite`."
    return RUN_REWRITE


def poisoned_annotations(facts: Analysis, refused: Collection[ir.Node]) -> Iterator[Entry]:
    """Annotations that are false. `refused` has the nodes that ONNX Runtime does not load."""
    producers = (value.producer() for node in refused for value in node.inputs if value is not None)
    at_refusal = {*refused, *filter(None, producers)}
    for value in annotated_values(facts):
        if value.graph is None or facts.fails(value.graph):  # no run ever has this value
            continue
        if message := fault(value, facts):
            producer = value.producer()
            where = str(value.name) if producer is None else producer
            # Correcting the annotation would not help a node that gets the wrong type.
            fix = _MEND_THE_NODE if producer in at_refusal else RUN_REWRITE
            yield finding(where, Kind.POISONED_SHAPE, message, fix)


def cast_weights(model: ir.Model, facts: Analysis) -> Iterator[Entry]:
    # A model that was made lazy keeps the Casts of its small vectors on purpose.
    lazy = any(map(is_lazy_weight_gate, all_nodes(model)))
    for node in all_nodes(model):
        if not is_op(node, "Cast", "CastLike") or facts[node.outputs[0]].dtype != ir.DataType.FLOAT:
            continue
        if not node.inputs:
            continue
        weight, moves = behind_moves(node.inputs[0])
        tensor = stored_tensor(weight, model)
        if weight is None or tensor is None or tensor.dtype not in NARROW_FLOATS:
            continue
        if any(map(is_lazy_weight_gate, moves)) or (lazy and is_small_vector(tensor)):
            continue
        yield finding(
            node,
            Kind.CAST_WEIGHTS,
            f"{weight.name} is {show_bytes(tensor.nbytes)} of {str(tensor.dtype).lower()}; at load "
            f"the runtime holds it and an fp32 copy, {show_bytes(3 * tensor.nbytes)} in all",
            "Run `onnx-preflight rewrite`, with `--weights lazy` for the least memory.",
        )
