"""Which values and lengths depend on the inputs' values, and which count along an axis."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.analysis import MOVES, Analysis, Origin, Visit, symbols_of
from onnx_preflight.graph import is_op, subgraphs

# Ops that keep the elements which pass some test, each with the input that the test is on.
_FILTERS = {"Compress": 1, "NonMaxSuppression": 1, "NonZero": 0, "Unique": 0}
_COUNTING = ("CumSum", "Range", "ReduceSum", "Shape", "Size")
_FINDING_INDICES = ("ArgMax", "ArgMin", "TopK", *_FILTERS)


class Origins:
    """Where the values of an analyzed model come from.

    Attributes:
        counted: The values that are computed from sizes, such as positions.
        by_data: The names of the symbols that the inputs' values decide.
        filters: For each of those that counts what passes a test, the node that tests.
    """

    def __init__(self, model: ir.Model, facts: Analysis) -> None:
        self.counted: set[ir.Value | None] = set()
        self.by_data: set[str] = set()
        self.filters: dict[str, ir.Node] = {}
        self._facts = facts
        self._data: set[ir.Value | None] = set(model.graph.inputs)
        self._seen: set[str] = set()
        for graph in facts.graphs():
            if graph is not model.graph:  # what a Loop or a call hands in may be anything
                self._data.update(graph.inputs)
                self.counted.update(graph.inputs)
        for value in model.graph.inputs:
            self.by_data.update(self._new_symbols(value))
        for visit in facts.visits:
            self._follow(visit)

    def _follow(self, visit: Visit) -> None:
        node = visit.node
        inner = [value for graph in subgraphs(node) for value in graph.outputs]
        operands = [*node.inputs, *inner]
        if is_op(node, "Shape", "Size"):
            lengths = symbols_of(self._facts[node.inputs[0]].dims or ()) if node.inputs else ()
            is_data = any(length.name in self.by_data for length in lengths)
        else:
            is_data = not self._data.isdisjoint(operands)
        if is_data:
            self._data.update(node.outputs)

        moved = operands[:1] if is_op(node, "Pad", *MOVES.keys() - {"Concat"}) else operands
        is_counted = is_op(node, *_COUNTING) or not self.counted.isdisjoint(moved)
        if is_counted and not is_op(node, *_FINDING_INDICES):
            self.counted.update(node.outputs)

        if is_op(node, *_FILTERS) and not self._data.isdisjoint(operands[_FILTERS[node.op_type] :]):
            for length in symbols_of(x for fact in visit.outputs for x in fact.dims or ()):
                if length.origin is Origin.LENGTH and length.name not in self._seen:
                    self.filters[length.name] = node
                    self.by_data.add(length.name)
        # The first of several operands is what a node rearranges, which sets none of its sizes.
        sets_sizes = operands if is_op(node, "Range") else operands[1:] or operands
        for value in node.outputs:
            is_length = bool(symbols_of(self._facts[value].dims or ()))
            new = self._new_symbols(value)
            if new and is_data and not (is_length and self._data.isdisjoint(sets_sizes)):
                self.by_data.update(new)

    def _new_symbols(self, value: ir.Value) -> set[str]:
        fact = self._facts[value]
        symbols = symbols_of((*(fact.dims or ()), *(fact.elements or ())))
        new = {s.name for s in symbols if s.origin is not Origin.INPUT} - self._seen
        self._seen |= new
        return new
