"""Run both models up to the places where the proof found them to part, and read the values."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from onnx_preflight.proof import Mismatch, Side
from onnx_preflight.runtime import Feed
from onnx_preflight.verification.runs import Comparison

_MOST_VALUES = 256
_MOST_ELEMENTS = 2**25  # of a weight


class InnerValues:
    """Copies of both models that give the values at the mismatches as their only outputs.

    Attributes:
        mismatches: Those that can be read, by the name of their output. A subgraph's cannot.
        comparison: Of the two copies.
    """

    def __init__(self, comparison: Comparison, mismatches: Sequence[Mismatch]) -> None:
        a, b = comparison.a, comparison.b
        readable = [
            each
            for each in mismatches
            if _is_readable(each.a, a.inlined) and _is_readable(each.b, b.inlined)
        ]
        self.mismatches = {f"inner {i}": each for i, each in enumerate(readable[:_MOST_VALUES])}
        ours = {name: each.a.value.name for name, each in self.mismatches.items()}
        theirs = {name: each.b.value.name for name, each in self.mismatches.items()}
        self.comparison = comparison.between(
            a.variant(partial(_give_only, values=ours)),
            b.variant(partial(_give_only, values=theirs)),
        )

    def read(self, feed: Feed, time_limit: float) -> tuple[Feed, Feed]:
        return self.comparison.a.run(feed), self.comparison.b.run(feed, time_limit=time_limit)


def values_by_name(graph: ir.Graph) -> dict[str | None, ir.Value]:
    """A graph's own values, without those of its subgraphs."""
    made: Iterable[ir.Value] = (value for node in graph for value in node.outputs)
    return {value.name: value for value in (*graph.inputs, *graph.initializers.values(), *made)}


def _is_readable(side: Side, model: ir.Model) -> bool:
    fits = (side.fact.count or 0) <= _MOST_ELEMENTS
    return side.value.graph is model.graph and not side.fact.container and fits


def _give_only(model: ir.Model, values: dict[str, str | None]) -> None:
    graph, known = model.graph, values_by_name(model.graph)
    graph.outputs.clear()
    for output_name, name in values.items():
        output = ir.Value(name=output_name)
        graph.append(ir.node("Identity", [known[name]], outputs=[output], name=output_name))
        graph.outputs.append(output)
    RemoveUnusedNodesPass()(model)
