"""Give STFT's signal the rank that the spec asks for."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.rewrites.for_targets.base import TargetPass
from onnx_preflight.rewrites.support import PassContext


class StftRankPass(TargetPass):
    """Turn a real signal of `[batch, samples]` into `[batch, samples, 1]`."""

    name = "stft-rank"

    def mend(self, context: PassContext, node: ir.Node) -> None:
        signal = context.edit.insert(node, "Unsqueeze", node.inputs[:1], axes=[2])
        context.edit.set_input(node, 0, signal)
        context.applied(node, "gave its signal rank 3")
