"""List a Slice's axes in rising order."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnx_preflight.analysis import Call, slice_bounds
from onnx_preflight.rewrites.for_targets.base import TargetPass
from onnx_preflight.rewrites.support import PassContext


class SortSliceAxesPass(TargetPass):
    """Reorder the axes, and the starts, ends and steps with them. Omitted axes are written out."""

    name = "sort-slice-axes"

    def mend(self, context: PassContext, node: ir.Node) -> None:
        call, edit = context.facts.call(node), context.edit
        if not call.is_given("axes"):
            _write_axes(context, call)
            return
        order = [int(i) for i in np.argsort([bound.axis for bound in slice_bounds(call)])]
        for name in ("starts", "ends", "axes"):  # before opset 10
            if stated := call.ints_attr(name):
                edit.set_attribute(node, name, [stated[position] for position in order])
        for index, operand in enumerate(node.inputs[1:], 1):
            if operand is None:
                continue
            fact = context.facts[operand]
            if fact.constant is not None and fact.dtype is not None:
                ordered = edit.constant(
                    node.graph, np.array(fact.constant, fact.dtype.numpy())[order]
                )
            else:
                ordered = edit.insert(node, "Gather", [operand, edit.integers(node.graph, order)])
            edit.set_input(node, index, ordered)
        context.applied(node, "put its axes in rising order")


def _write_axes(context: PassContext, call: Call) -> None:
    node, axes = call.node, [bound.axis for bound in slice_bounds(call)]
    if not call.has(1):  # before opset 10
        context.edit.set_attribute(node, "axes", axes)
    elif (dtype := call.dtype(1)) is not None:
        listed = context.edit.constant(node.graph, np.array(axes, dtype.numpy()))
        context.edit.set_input(node, 3, listed)
    else:
        context.left(node, "the type of its bounds is not known")
        return
    context.applied(node, "wrote out its axes")
