"""Make a scalar of a first operand that has one element."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.rewrites.for_targets.base import TargetPass
from onnx_preflight.rewrites.support import PassContext


class ScalarOperandsPass(TargetPass):
    """Drop the operand's axes, where the other operand gives the result as many."""

    name = "scalar-operands"

    def mend(self, context: PassContext, node: ir.Node) -> None:
        first, second = (context.facts[value] for value in node.inputs)
        if first.count != 1 or len(first.dims or ()) > len(second.dims or ()):
            context.left(node, "the result has its rank from the first operand")
            return
        context.edit.set_input(node, 0, context.edit.insert(node, "Squeeze", node.inputs[:1]))
        context.applied(node, "made its first operand a scalar")
