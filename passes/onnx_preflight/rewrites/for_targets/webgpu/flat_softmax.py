"""Write out the flattening that Softmax implies before opset 13."""

from __future__ import annotations

import math

import onnx_ir as ir

from onnx_preflight.rewrites.for_targets.base import TargetPass
from onnx_preflight.rewrites.support import PassContext, reshape_target


class FlatSoftmaxPass(TargetPass):
    """Make it a Flatten, a Softmax of the last axis, and a Reshape back."""

    name = "flat-softmax"

    def mend(self, context: PassContext, node: ir.Node) -> None:
        call, edit, data = context.facts.call(node), context.edit, node.inputs[0]
        dims = call.shape()
        axis = call.axis(len(dims), 1)
        target = reshape_target((math.prod(dims[:axis]), math.prod(dims[axis:])), dims)
        if target is None:
            context.left(node, "no Reshape restores its shape at every size; pin dims with --dim")
            return
        if not self.may_change_form(context, node):
            return
        flat = edit.insert(node, "Flatten", [data], axis=axis)
        rows = edit.insert(node, "Softmax", [flat], axis=1)
        edit.become(node, "Reshape", [rows], shape=target)
        context.applied(node, "made it a Softmax of the last axis of a matrix")
