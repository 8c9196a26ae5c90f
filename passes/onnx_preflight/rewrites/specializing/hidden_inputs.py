"""Hiding an input's new shape or value from the nodes of which ONNX Runtime must infer no more.

They read the input through a Reshape to its own shape, whose target no inference can read:

    nothing = Cast<INT64>(Reshape(anchor, [-1])[:0])
    hidden = Reshape(x, Abs(Concat(Shape(x), nothing)))

`nothing` is empty, but comes from an input's data, so the runtime cannot fold the target either.
The zero of `hide-sizes` would not do: we and other runtimes fold that, and a pin removes it.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnx_preflight.analysis import Analysis
from onnx_preflight.rewrites.support import Editor, PassContext
from onnx_preflight.targets import frozen_nodes


def hide_inputs(context: PassContext, inputs: Sequence[ir.Value], facts: Analysis) -> None:
    """Call this before inputs are narrowed or fixed, and `context.reanalyze` after.

    A node that will then be frozen reads each through a Reshape, annotated as the input is now.
    In most models there is no such node, and nothing is added.

    Args:
        inputs: The tensor inputs of the model that are about to change.
        facts: What will hold once they have.
    """
    edit, graph = context.edit, context.model.graph
    frozen = frozen_nodes(context.model, facts, with_slices=True)
    users = {value: [use for use in value.uses() if use.node in frozen] for value in inputs}
    exposed = [value for value in inputs if users[value]]
    if not exposed:
        return
    first = graph[0]
    others = [v for v in graph.inputs if _comes_at_run_time(v) and v not in inputs]
    nothing = _empty_vector(edit, first, (others or exposed)[0])
    for value in exposed:
        dims = edit.insert(first, "Shape", [value])
        target = edit.insert(first, "Abs", [edit.insert(first, "Concat", [dims, nothing], axis=0)])
        hidden = edit.insert(first, "Reshape", [value, target])
        edit.annotate(hidden, value.dtype, _numbers_only(value.shape))
        for user, index in users[value]:
            edit.set_input(user, index, hidden)
        reason = frozen[users[value][0].node].node
        context.applied(reason, f"reads {value.name} through a Reshape that hides its new sizes")


def _comes_at_run_time(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and not value.is_initializer()


def _numbers_only(shape: ir.Shape | None) -> ir.Shape | None:
    if shape is None:
        return None
    return ir.Shape([dim if isinstance(dim, int) and dim >= 0 else None for dim in shape])


def _empty_vector(edit: Editor, before: ir.Node, anchor: ir.Value) -> ir.Value:
    flat = edit.insert(before, "Reshape", [anchor, _vector(edit, before, -1)])
    empty = edit.insert(before, "Slice", [flat], starts=[0], ends=[0])
    return edit.insert(before, "Cast", [empty], to=int(ir.DataType.INT64))


def _vector(edit: Editor, before: ir.Node, number: int) -> ir.Value:
    if edit.can_store(before.graph, ir.DataType.INT64):
        return edit.integers(before.graph, [number])
    real = edit.constant(before.graph, np.array([number], np.float32))
    return edit.insert(before, "Cast", [real], to=int(ir.DataType.INT64))
