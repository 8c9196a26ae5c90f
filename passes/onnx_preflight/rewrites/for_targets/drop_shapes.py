"""Drop the stored shapes that a runtime with symbolic shapes would hold against its own."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.rewrites.for_targets.base import TargetPass
from onnx_preflight.rewrites.support import PassContext
from onnx_preflight.targets import misinfers_slices


class DropShapesPass(TargetPass):
    """Drop every shape inside the main graph, since a doubtful one passes on to those after it.

    Left alone: the model's inputs and outputs, and a model that ONNX Runtime needs them for.
    """

    name = "drop-shapes"

    def mend(self, context: PassContext, node: ir.Node) -> None:
        graph = context.model.graph
        if misinfers_slices(context.model):
            context.left(node, "ONNX Runtime needs the stored shapes; raise the opset")
            return
        values = [value for each in graph for value in each.outputs if not value.is_graph_output()]
        if annotated := [value for value in values if value.shape is not None]:
            for value in annotated:
                context.edit.annotate(value, None, None)
            context.applied(graph.name or "graph", f"dropped {len(annotated):,} stored shapes")
