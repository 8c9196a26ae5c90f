"""Which values and lengths depend on the inputs' values, and which count along an axis."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_preflight.analysis import MOVES, Analysis, Origin, Visit, symbols_of
from onnx_preflight.graph import is_op, subgraphs

# Ops that keep the elements which pass some test, each with the input that the test is on.
_FILTERS = {"Compress": 1, "NonMaxSuppression": 1, "NonZero": 0, "Unique": 0}
_COUNTING = ("CumSum", "Range", "ReduceSum", "Shape", "Size")
_FROM_SIZES = ("ConstantOfShape", "Range", "Shape", "Size")
_REARRANGING = ("Pad", *MOVES.keys() - {"Concat", "Gather"})
_FINDING_INDICES = ("ArgMax", "ArgMin", "TopK", *_FILTERS)


class Origins:
    """Where the values of an analyzed model come from.

    Attributes:
        data: The values that depend on the inputs' values, if only through a length.
        counted: The values that are computed from dynamic sizes, such as positions.
        by_data: The names of the symbols that the inputs' values decide.
        by_sizes: The names of the symbols that first stand in a counted value.
        filters: For each symbol that counts what passes a test, the node that tests.
    """

    def __init__(self, model: ir.Model, facts: Analysis) -> None:
        self.data: set[ir.Value | None] = set(model.graph.inputs)
        self.counted: set[ir.Value | None] = set()
        self.by_data: set[str] = set()
        self.by_sizes: set[str] = set()
        self.filters: dict[str, ir.Node] = {}
        self._facts = facts
        self._seen: set[str] = set()
        for value in model.graph.inputs:
            self.by_data.update(self._new_symbols(value))
        # What a Loop or a call hands in may be data, and may be a counter.
        inner = [v for graph in facts.graphs() if graph is not model.graph for v in graph.inputs]
        self.data.update(inner)
        self.counted.update(inner)
        self._contents = set(self.data)  # those that depend on data through more than a length
        for value in inner:
            self._new_symbols(value)
        for visit in facts.visits:
            node = visit.node
            operands = [*node.inputs, *(v for graph in subgraphs(node) for v in graph.outputs)]
            self._follow_values(visit, operands)
            self._name_symbols(visit, operands)

    def _follow_values(self, visit: Visit, operands: Sequence[ir.Value | None]) -> None:
        node, facts = visit.node, [fact for fact in visit.inputs if fact is not None]
        is_data = not self.data.isdisjoint(operands)
        if is_op(node, "Shape", "Size"):
            lengths = symbols_of(dim for fact in facts for dim in fact.dims or ())
            is_data = any(length.name in self.by_data for length in lengths)
        if is_data:
            self.data.update(node.outputs)

        sources = operands[:1] if is_op(node, *_REARRANGING) else operands
        if not is_op(node, *_FROM_SIZES) and not self._contents.isdisjoint(sources):
            self._contents.update(node.outputs)

        sizes = (x for fact in facts for x in (*(fact.dims or ()), *(fact.elements or ())))
        starts_counting = is_op(node, *_COUNTING) and bool(symbols_of(sizes))
        is_counted = starts_counting or not self.counted.isdisjoint(sources)
        if is_counted and not is_op(node, *_FINDING_INDICES):
            self.counted.update(node.outputs)

    def _name_symbols(self, visit: Visit, operands: Sequence[ir.Value | None]) -> None:
        node = visit.node
        tested = operands[_FILTERS[node.op_type] :] if is_op(node, *_FILTERS) else []
        if not self._contents.isdisjoint(tested):
            for length in symbols_of(dim for fact in visit.outputs for dim in fact.dims or ()):
                if length.origin is Origin.LENGTH and length.name not in self._seen:
                    self.filters[length.name] = node
                    self.by_data.add(length.name)
        # The first of several operands is what a node rearranges, which sets none of its sizes.
        sets_sizes = operands if is_op(node, "Range") else operands[1:] or operands
        for value in node.outputs:
            new = self._new_symbols(value)
            is_length = bool(new and symbols_of(self._facts[value].dims or ()))
            if value in self.data and not (is_length and self.data.isdisjoint(sets_sizes)):
                self.by_data.update(new)
            elif value in self.counted:
                self.by_sizes.update(new)

    def _new_symbols(self, value: ir.Value) -> set[str]:
        fact = self._facts[value]
        symbols = symbols_of((*(fact.dims or ()), *(fact.elements or ())))
        new = {s.name for s in symbols if s.origin is not Origin.INPUT} - self._seen
        self._seen |= new
        return new
