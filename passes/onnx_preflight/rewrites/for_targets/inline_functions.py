"""Put the bodies of the model's functions in the place of their calls."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.copies import inline_functions
from onnx_preflight.graph import all_nodes
from onnx_preflight.rewrites.for_targets.base import TargetPass
from onnx_preflight.rewrites.support import PassContext


class InlineFunctionsPass(TargetPass):
    """Inline all functions. Left alone: those whose opsets differ from the model's."""

    name = "inline-functions"

    def rewrite(self, context: PassContext) -> None:
        model = context.model
        calls = [node for node in all_nodes(model) if node.op_identifier() in model.functions]
        if not calls:
            return
        opsets = dict(model.opset_imports)
        for function in model.functions.values():
            if any(opsets.setdefault(d, v) != v for d, v in function.opset_imports.items()):
                context.left(function.name, "its opsets differ from those of the model")
                return
        for call in calls:
            self.mend(context, call)
        inline_functions(model)
        context.reanalyze()

    def mend(self, context: PassContext, node: ir.Node) -> None:
        context.applied(node, f"inlined the function {node.op_type}")
