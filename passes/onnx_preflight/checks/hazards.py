"""What is stored in a model and troubles tools or devices: sentinels, annotations, Casts."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from onnx_preflight.analysis import (
    NARROW_FLOATS,
    Analysis,
    Unknown,
    annotated_values,
    at_least,
    axis_length,
    behind_moves,
    fault,
    is_sentinel,
    is_small_vector,
    is_wait,
    show_integer,
    slice_bounds,
)
from onnx_preflight.checks.findings import Finding
from onnx_preflight.graph import all_nodes, is_op, label, stored_tensor
from onnx_preflight.units import show_bytes

_REWRITE = "Run `onnx-preflight rewrite`."


def sentinel_slices(facts: Analysis) -> Iterator[Finding]:
    for node in (node for graph in facts.graphs() for node in graph if is_op(node, "Slice")):
        call, fix = facts.call(node), _REWRITE
        try:
            bounds = slice_bounds(call)
        except Unknown:
            huge = [x for i in (1, 2) for x in call.fact(i).elements or () if is_sentinel(x)]
            fix = "Export it with constant axes, and then run `onnx-preflight rewrite`."
        else:
            for bound in (bound for bound in bounds if bound.ambiguous):
                yield Finding(
                    "ambiguous-slice",
                    label(node),
                    f"axis {bound.axis} has a negative step and ends at {show_integer(bound.end)}: "
                    "the spec gives nothing, and ONNX Runtime the whole reversal",
                    "End it at INT64_MIN to reverse.",
                )
            bounds = [bound for bound in bounds if not bound.ambiguous]
            huge = [
                x
                for b in bounds
                for x in b.sentinels
                if not at_least(axis_length(call, b.axis), abs(x))
            ]
            if call.opset < 10:
                fix = "Convert the model to opset 10 or later, and run `onnx-preflight rewrite`."
            elif any(b.sentinels and not (b.forward or b.backward) for b in bounds):
                fix = "Export it with a constant step, and then run `onnx-preflight rewrite`."
        if huge:
            shown = " and ".join(dict.fromkeys(map(show_integer, huge)))
            message = f"it has {shown} as a bound, which tools can take for a length"
            yield Finding("slice-sentinel", label(node), message, fix)


def poisoned_annotations(facts: Analysis) -> Iterator[Finding]:
    for value in annotated_values(facts):
        if (
            value.graph is not None
            and not facts.fails(value.graph)
            and (wrong := fault(value, facts))
        ):
            producer = value.producer()
            where = str(value.name) if producer is None else label(producer)
            yield Finding("poisoned-shape", where, wrong, _REWRITE)


def cast_weights(model: ir.Model, facts: Analysis) -> Iterator[Finding]:
    # A model that was made lazy keeps the Casts of its small vectors on purpose.
    lazy = any(map(is_wait, all_nodes(model)))
    for node in all_nodes(model):
        if not is_op(node, "Cast", "CastLike") or facts[node.outputs[0]].dtype != ir.DataType.FLOAT:
            continue
        weight, moves = behind_moves(node.inputs[0])
        tensor = stored_tensor(weight, model)
        if weight is None or tensor is None or tensor.dtype not in NARROW_FLOATS:
            continue
        if any(map(is_wait, moves)) or (lazy and is_small_vector(tensor)):
            continue
        yield Finding(
            "cast-weights",
            label(node),
            f"{weight.name} is {show_bytes(tensor.nbytes)} of {str(tensor.dtype).lower()}; at load "
            f"the runtime holds it and an fp32 copy, {show_bytes(3 * tensor.nbytes)} in all",
            "Run `onnx-preflight rewrite`, with `--weights lazy` for the least memory.",
        )
