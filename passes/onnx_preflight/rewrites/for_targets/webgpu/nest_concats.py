"""Join many tensors a few at a time."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.rewrites.for_targets.base import TargetPass
from onnx_preflight.rewrites.support import PassContext, agree_off_axis, become_concat


class NestConcatsPass(TargetPass):
    """Make a tree of Concats, none of which has more operands than a shader can bind."""

    name = "nest-concats"

    def mend(self, context: PassContext, node: ir.Node) -> None:
        call, parts = context.facts.call(node), [context.facts[value] for value in node.inputs]
        axis, rank = call.attr("axis"), call.rank()
        if axis is None or not rank or not agree_off_axis(parts, axis % rank):
            context.left(node, "the other dims of its operands are not proven equal")
            return
        if not self.may_change_form(context, node):
            return
        become_concat(context.edit, node, node.inputs, axis)
        context.applied(node, "made it a tree of smaller Concats")
