"""Store constants as initializers, where tools look for weights."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.graph import constant_tensor
from onnx_preflight.rewrites.support import PassContext, RewritePass


class LiftConstantsPass(RewritePass):
    """Turn each Constant node into an initializer of the same name. Reads no tensor.

    Left alone: a graph's outputs, and the Constants of functions and of models before IR 4,
    which can hold no such initializer.
    """

    name = "lift-constants"
    shares_facts = True

    def rewrite(self, context: PassContext) -> None:
        for graph in context.edit.graphs:
            if context.edit.holds_initializers(graph):
                for node in graph:
                    if node.op_type == "Constant":
                        _lift(context, graph, node)


def _lift(context: PassContext, graph: ir.Graph, node: ir.Node) -> None:
    tensor = constant_tensor(node)
    if tensor is None:
        return
    (old,) = node.outputs
    if not old.name or old.is_graph_output() or old.name in graph.initializers:
        return
    context.applied(node, "stored as an initializer")
    context.edit.lift(node, tensor)
