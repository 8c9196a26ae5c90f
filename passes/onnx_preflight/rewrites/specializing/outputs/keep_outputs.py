"""Keep only some of a model's outputs, parts of them, or inner values."""

from __future__ import annotations

from collections.abc import Iterable

from onnx_preflight.conditions import Condition
from onnx_preflight.pieces import select_outputs
from onnx_preflight.rewrites.support import PassContext, RewritePass

TO_HOIST = "onnx_preflight.to_hoist"  # in a Slice's `meta`: what it keeps of each axis


class KeepOutputsPass(RewritePass):
    """Drop the other outputs, with the nodes and weights that only they need.

    Left alone: the inputs, so that a caller's feed still fits.

    Args:
        outputs: The outputs that stay, in the order that they are to have. Each names an output or
            an inner value, with an index if only a part stays: `logits[:, -1:]`.
    """

    name = "keep-outputs"

    def __init__(self, outputs: Iterable[str]) -> None:
        super().__init__()
        self._condition = Condition.parse(outputs=outputs)

    def rewrite(self, context: PassContext) -> None:
        model, graph = context.model, context.model.graph
        before, slices = {value: str(value.name) for value in graph.outputs}, {}
        if Condition.of(model).outputs != self._condition.outputs:  # a part is taken only once
            slices = select_outputs(model, self._condition.outputs or ())
        if list(graph.outputs) == list(before):  # as in the last round, when the others are done
            for value in graph.inputs:
                if not (value.uses() or value.is_graph_output() or value.is_initializer()):
                    context.left(str(value.name), "nothing reads this input now; --set removes it")
            return
        self._condition.record(model)
        context.reanalyze()  # for an editor that knows the new names
        for value in before:
            context.edit.release(value)
        context.reanalyze()
        for node, parts in slices.items():
            node.meta[TO_HOIST] = parts
        kept = {str(value.name): value for value in graph.outputs}
        changes = {name: "no longer an output" for name in before.values() if name not in kept}
        for name, value in kept.items():
            if value not in before:
                changes[name] = (
                    "only a part is kept" if name in before.values() else "now an output"
                )
        for name, change in changes.items():
            context.applied(name, change)
        if not changes:
            context.applied(graph.name or "graph", "its outputs have a new order")
