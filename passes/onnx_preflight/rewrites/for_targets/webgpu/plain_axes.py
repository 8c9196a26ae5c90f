"""State the axes of a Pad or a reduction in the plainest way."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnx_preflight.rewrites.for_targets.base import TargetPass
from onnx_preflight.rewrites.support import PassContext


class PlainAxesPass(TargetPass):
    """Count a Pad's axes from the front. Drop `noop_with_empty_axes` where there are axes."""

    name = "plain-axes"

    def mend(self, context: PassContext, node: ir.Node) -> None:
        call, edit = context.facts.call(node), context.edit
        if node.op_type != "Pad":
            edit.set_attribute(node, "noop_with_empty_axes", None)
            context.applied(node, "dropped noop_with_empty_axes, since it has axes")
        elif rank := call.rank():
            axes = [axis + rank if axis < 0 else axis for axis in call.constants("axes")]
            edit.set_input(node, 3, edit.constant(node.graph, np.array(axes, np.int64)))
            context.applied(node, "counted its axes from the front")
        else:
            context.left(node, "the rank of its data is not known")
