"""Give a Conv one filter more than it needs."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnx_preflight.rewrites.for_targets.base import TargetPass
from onnx_preflight.rewrites.support import PassContext


class SpareFilterPass(TargetPass):
    """Add a filter of zeros and slice its channel off, so that another kernel is chosen.

    Each other channel is the same sum as before. Padding the input would change the sums.
    """

    name = "spare-filter"

    def mend(self, context: PassContext, node: ir.Node) -> None:
        call, edit = context.facts.call(node), context.edit
        filters, *others = call.shape(1)
        dims = [dim for dim in others if isinstance(dim, int)]
        if call.dtype(1) != ir.DataType.FLOAT or len(dims) < len(others):
            context.left(node, "its weights are not float32 of a static shape")
            return
        assert isinstance(filters, int)
        operands = list(node.inputs)
        for index, shape in ((1, [1, *dims]), (2, [1])):  # the weights, and any bias
            if call.has(index):
                zeros = edit.constant(node.graph, np.zeros(shape, np.float32))
                operands[index] = edit.insert(node, "Concat", [operands[index], zeros], axis=0)
        attributes = {name: call.attr(name) for name in node.attributes}
        wider = edit.insert(node, "Conv", operands, **attributes)
        edit.become(node, "Slice", [wider], starts=[0], ends=[filters], axes=[1])
        context.applied(node, "gave it a spare filter, whose channel is sliced off")
