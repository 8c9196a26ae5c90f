"""Slice one axis at a time."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnx_preflight.analysis import slice_bounds
from onnx_preflight.rewrites.for_targets.base import TargetPass
from onnx_preflight.rewrites.support import PassContext

_AXES = 3


class SliceEachAxisPass(TargetPass):
    """Turn a Slice of several axes into a chain of Slices, whose axes no optimizer can reorder."""

    name = "slice-each-axis"

    def mend(self, context: PassContext, node: ir.Node) -> None:
        call, edit = context.facts.call(node), context.edit
        if call.has(1) and call.dtype(1) is None:
            context.left(node, "the type of its bounds is not known")
            return
        if not self.may_change_form(context, node):
            return
        axes = [bound.axis for bound in slice_bounds(call)]
        data = node.inputs[0]
        for position, axis in enumerate(axes):
            operands, attributes = _on_one_axis(context, node, position, axis)
            if position < len(axes) - 1:
                data = edit.insert(node, "Slice", [data, *operands], **attributes)
            else:
                edit.become(node, "Slice", [data, *operands], **attributes)
        context.applied(node, "made it one Slice for each axis")


def _on_one_axis(
    context: PassContext, node: ir.Node, position: int, axis: int
) -> tuple[list[ir.Value | None], dict[str, list[int]]]:
    """A Slice's inputs after the data, and its attributes, for one of its axes."""
    call, edit = context.facts.call(node), context.edit
    if (dtype := call.dtype(1)) is None:  # before opset 10
        bounds = {name: [call.ints_attr(name)[position]] for name in ("starts", "ends")}
        return [], {**bounds, "axes": [axis]}

    def entry(index: int) -> ir.Value | None:
        if index == _AXES:
            return edit.constant(node.graph, np.array([axis], dtype.numpy()))
        if (numbers := call.fact(index).constant) is not None:
            return edit.constant(node.graph, np.array([numbers[position]], dtype.numpy()))
        chosen = edit.integers(node.graph, [position])
        return edit.insert(node, "Gather", [node.inputs[index], chosen])

    return [entry(index) for index in range(1, 5) if index == _AXES or call.has(index)], {}
