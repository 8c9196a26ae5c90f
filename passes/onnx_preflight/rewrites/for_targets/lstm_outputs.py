"""Give an LSTM all of its outputs."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.rewrites.for_targets.base import TargetPass
from onnx_preflight.rewrites.support import PassContext


class LstmOutputsPass(TargetPass):
    """Name all three outputs, although nothing reads some."""

    name = "lstm-outputs"

    def mend(self, context: PassContext, node: ir.Node) -> None:
        node.resize_outputs(3)
        for value in node.outputs:
            value.name = value.name or context.edit.names.fresh("pf_lstm")
        context.applied(node, "named all of its outputs")
