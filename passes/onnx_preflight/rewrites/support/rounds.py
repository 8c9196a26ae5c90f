"""The base of passes that act on the analysis, and repeat until it shows nothing more to do."""

from __future__ import annotations

import abc
from collections.abc import Iterator

import onnx_ir as ir

from onnx_preflight.analysis import Analysis, Fact, analyze
from onnx_preflight.rewrites.support.base import RewritePass
from onnx_preflight.rewrites.support.editing import Editor
from onnx_preflight.rewrites.support.ort_quirks.fragile import fragile_nodes, why_fragile
from onnx_preflight.rewrites.support.ort_quirks.runtime_view import name_sliced_dims

_MAX_ROUNDS = 16


class Round:
    """One look at a model. Exact edits leave the facts about existing values true."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.facts: Analysis = analyze(model)
        self.edit = Editor(model)
        self.fragile = fragile_nodes(model, self.facts)

    def may_edit(self, graph: ir.Graph) -> bool:
        # A subgraph that cannot run is harmless until a runtime can see that at load time.
        return graph is self.model.graph or not self.facts.fails(graph)

    def integers(self, graph: ir.Graph | None, numbers: int | list[int]) -> ir.Value:
        """An int64 constant that the facts know about."""
        value = self.edit.integers(graph, numbers)
        fact = ((len(numbers),), tuple(numbers)) if isinstance(numbers, list) else ((), (numbers,))
        self.facts.record(value, Fact(ir.DataType.INT64, *fact))
        return value

    def nodes(self) -> Iterator[ir.Node]:
        """The nodes that may be rewritten, in order."""
        for graph in filter(self.may_edit, self.facts.graphs()):
            yield from (node for node in graph if node not in self.fragile)


class RoundsPass(RewritePass):
    def _rewrite(self, model: ir.Model) -> None:
        for _ in range(_MAX_ROUNDS):
            # What an earlier round left alone is decided anew.
            self.remarks = [remark for remark in self.remarks if remark.applied]
            done, look = len(self.remarks), Round(model)
            self._round(look)
            look.edit.sweep()
            for reason in dict.fromkeys(look.fragile.values()):
                self._left(reason, why_fragile(reason))
            if not any(remark.applied for remark in self.remarks[done:]):
                break
        if any(remark.applied for remark in self.remarks):
            name_sliced_dims(model)

    @abc.abstractmethod
    def _round(self, look: Round) -> None: ...
