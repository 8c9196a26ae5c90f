"""Keep only some of a model's outputs."""

from __future__ import annotations

from collections.abc import Iterable

from onnx_preflight.conditions import Condition, find_outputs
from onnx_preflight.rewrites.support import PassContext, RewritePass


class KeepOutputsPass(RewritePass):
    """Drop the other outputs, with the nodes and weights that only they need.

    Left alone: the inputs, so that a caller's feed still fits.

    Args:
        outputs: The names of those that stay, in the order that they are to have.
    """

    name = "keep-outputs"

    def __init__(self, outputs: Iterable[str]) -> None:
        super().__init__()
        self._condition = Condition.parse(outputs=outputs)

    def rewrite(self, context: PassContext) -> None:
        model, graph = context.model, context.model.graph
        before, kept = list(graph.outputs), find_outputs(model, self._condition.outputs or ())
        if kept == before:  # as in the last round, when the other passes are done
            for value in graph.inputs:
                if not (value.uses() or value.is_graph_output() or value.is_initializer()):
                    context.left(str(value.name), "nothing reads this input now; --set removes it")
            return
        graph.outputs[:] = kept
        self._condition.record(model)
        for value in before:
            context.edit.release(value)
        context.reanalyze()
        dropped = [str(value.name) for value in before if value not in kept]
        for name in dropped:
            context.applied(name, "no longer an output")
        if not dropped:
            context.applied(graph.name or "graph", "its outputs have a new order")
