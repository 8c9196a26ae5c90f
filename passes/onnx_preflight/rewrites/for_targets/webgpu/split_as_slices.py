"""Give a Split a form that binds few buffers, and needs no stored shape."""

from __future__ import annotations

from itertools import accumulate

import onnx_ir as ir

from onnx_preflight.analysis import Call
from onnx_preflight.dims import INT64_MAX
from onnx_preflight.rewrites.for_targets.base import TargetPass
from onnx_preflight.rewrites.support import PassContext
from onnx_preflight.targets import MAX_OPERANDS


class SplitAsSlicesPass(TargetPass):
    """Make a Slice of each part that is used.

    A Split of few parts whose lengths are constant stays one, and states them.
    """

    name = "split-as-slices"

    def mend(self, context: PassContext, node: ir.Node) -> None:
        call, edit, count = context.facts.call(node), context.edit, len(node.outputs)
        axis, data = call.int_attr("axis", 0), node.inputs[0]
        parts = [context.facts[value].dims for value in node.outputs]
        lengths = [dims[axis] for dims in parts if dims and isinstance(dims[axis], int)]
        if len(lengths) == count <= MAX_OPERANDS:
            edit.become(node, "Split", [data], axis=axis, split=lengths)
            context.applied(node, "stated the lengths of its parts")
            return
        if not self.may_change_form(context, node):
            return
        if edit.opset(node.graph) < 10:
            context.left(node, "its other form needs opset 10 or later")
            return
        if len(lengths) == count:
            starts = [edit.integers(node.graph, [x]) for x in accumulate([0, *lengths[:-1]])]
            edges = [*starts, edit.integers(node.graph, [sum(lengths)])]
        else:
            edges = [*_computed_starts(context, call, axis), edit.integers(node.graph, [INT64_MAX])]
        for value, start, end in zip(node.outputs, edges, edges[1:]):
            if value.uses() or value.is_graph_output():
                edit.replace(value, edit.insert(node, "Slice", [data, start, end], axes=[axis]))
        edit.remove(node)
        context.applied(node, "made a Slice of each part")


def _computed_starts(context: PassContext, call: Call, axis: int) -> list[ir.Value]:
    edit, node, count = context.edit, call.node, len(call.node.outputs)

    def op(op_type: str, left: ir.Value | None, right: ir.Value | int) -> ir.Value:
        right = edit.integers(node.graph, [right]) if isinstance(right, int) else right
        return edit.insert(node, op_type, [left, right])

    starts = [edit.integers(node.graph, [0])]
    if call.has(1) and call.fact(1).count != 0:
        for index in range(count - 1):
            starts.append(op("Add", starts[-1], op("Gather", node.inputs[1], index)))
        return starts
    dim = op("Gather", edit.insert(node, "Shape", node.inputs[:1]), axis)
    # With `num_outputs`, the last part may be shorter than the others.
    length = op("Div", op("Add", dim, count - 1) if call.has_attr("num_outputs") else dim, count)
    return starts + [op("Mul", length, index) for index in range(1, count)]
