"""The small integer tensors that a graph has computed so far, and cheaper ways to more of them."""

from __future__ import annotations

from collections import ChainMap
from itertools import groupby

import onnx_ir as ir

from onnx_preflight.analysis import MOVES, Expr, Fact, Int
from onnx_preflight.graph import is_op, producer_of
from onnx_preflight.rewrites.support.rounds import Round

INT64 = ir.DataType.INT64


def _single(x: Int, rank: int) -> Fact:
    return Fact(INT64, (1,) * rank, (x,))


class Sizes:
    """A table from proven contents to the first value that has them, with a scope per graph."""

    def __init__(self, look: Round) -> None:
        self._look = look
        self.computed: ChainMap[Fact, ir.Value] = ChainMap()
        self._holders: ChainMap[Int, tuple[ir.Value, int]] = ChainMap()
        self._inputs: dict[tuple[Int, ...] | None, ir.Value] = {}

    def enter(self) -> None:
        self.computed, self._holders = self.computed.new_child(), self._holders.new_child()

    def leave(self) -> None:
        self.computed, self._holders = self.computed.parents, self._holders.parents

    def note_input(self, value: ir.Value) -> None:
        """Remember an input of the outermost graph by its shape."""
        self._inputs.setdefault(self._look.facts[value].dims, value)

    def note_tensor(self, value: ir.Value) -> None:
        """Remember the earliest tensor that has each dim."""
        for axis, dim in enumerate(self._look.facts[value].dims or ()):
            if isinstance(dim, Expr) and dim not in self._holders:
                self._holders[dim] = value, axis

    def cheaper(self, node: ir.Node, fact: Fact) -> ir.Value | None:
        """Another way to a node's int64 result, if one takes fewer nodes or reads an input."""
        assert fact.elements is not None and fact.dims is not None
        if fact.dtype != INT64 or len(fact.dims) > 1:
            return None
        if is_op(node, "Shape") and (twin := self._inputs.get(fact.elements)) is not None:
            return None if twin is node.inputs[0] else self._look.edit.insert(node, "Shape", [twin])
        if len(fact.elements) == 1:
            return self._cheaper_single(node, fact.elements[0], len(fact.dims))
        dims = [x for x in dict.fromkeys(fact.elements) if isinstance(x, Expr)]
        missing = [x for x in dims if _single(x, 1) not in self.computed]
        reachable = all(_single(x, 0) in self.computed or self._from_input(x) for x in missing)
        if is_op(node, "Concat", "Shape") or not reachable or _moves(node) <= 1 + len(missing):
            return None
        return self._vector(node, fact.elements)

    def without_tensor(self, shape: ir.Node, fact: Fact) -> ir.Value | None:
        """A Shape's result from earlier tensors, so that the one it reads need not be computed."""
        assert fact.elements is not None
        holders = [self._holders.get(x) for x in fact.elements if isinstance(x, Expr)]
        if any(holder is None or holder[0] is shape.inputs[0] for holder in holders):
            return None
        return self._vector(shape, fact.elements)

    def _from_input(self, x: Int) -> bool:
        # An input is alive anyway. A runtime that reads another tensor's shape late would
        # hold on to that tensor until then.
        return x in self._holders and self._holders[x][0].producer() is None

    def _cheaper_single(self, node: ir.Node, x: Int, rank: int) -> ir.Value | None:
        other = self.computed.get(_single(x, 1 - rank))
        if self._from_input(x):
            read, holder = _shaped(node.outputs[0]), self._holders[x][0]
            if read is not None and self._look.facts[read].dims == self._look.facts[holder].dims:
                return None
            if other is not None and other in node.inputs and rank == 0:
                return None
        elif other is None or other in node.inputs or _reads_shape_of(node, _shaped(other)):
            return None
        return self._one(node, x, rank)

    def _one(self, before: ir.Node, x: Int, rank: int) -> ir.Value:
        edit, graph, wanted = self._look.edit, before.graph, _single(x, rank)
        if wanted not in self.computed:
            other = self.computed.get(_single(x, 1 - rank))
            if other is not None and not self._from_input(x):
                made = edit.insert(before, "Reshape", [other, edit.integers(graph, [1] * rank)])
            else:
                made = self._read(before, *self._holders[x], rank)
            self.computed[wanted] = made
            self._look.facts.record(made, wanted)
        return self.computed[wanted]

    def _read(self, before: ir.Node, tensor: ir.Value, axis: int, rank: int) -> ir.Value:
        edit, dims = self._look.edit, self._look.facts[tensor].dims
        assert dims is not None
        whole = Fact(INT64, (len(dims),), dims)
        if whole not in self.computed:
            self.computed[whole] = edit.insert(before, "Shape", [tensor])
            self._look.facts.record(self.computed[whole], whole)
        if len(dims) == rank == 1:
            return self.computed[whole]
        index = edit.integers(before.graph, [axis] if rank else axis)
        return edit.insert(before, "Gather", [self.computed[whole], index])

    def _vector(self, before: ir.Node, elements: tuple[Int, ...]) -> ir.Value:
        edit, pieces = self._look.edit, []
        for known, run in groupby(elements, key=lambda x: isinstance(x, int)):
            if known:
                pieces.append(edit.integers(before.graph, list(run)))  # type: ignore[arg-type]
            else:
                pieces += [self._one(before, x, 1) for x in run]
        return pieces[0] if len(pieces) == 1 else edit.insert(before, "Concat", pieces, axis=0)


def _shaped(value: ir.Value | None) -> ir.Value | None:
    """The tensor whose Shape a value is, or is picked from in one step."""
    node = producer_of(value)
    if node is not None and is_op(node, "Gather", "Slice", "Squeeze"):
        node = producer_of(node.inputs[0])
    return node.inputs[0] if node is not None and is_op(node, "Shape") else None


def _reads_shape_of(node: ir.Node, tensor: ir.Value | None) -> bool:
    return tensor is not None and _shaped(node.outputs[0]) is tensor


def _moves(node: ir.Node | None) -> int:
    """How many nodes in a row, up to this one, only move elements."""
    count = 0
    while node is not None and count < 8 and is_op(node, *MOVES) and node.inputs[0] is not None:
        count += 1
        node = None if node.op_type == "Concat" else node.inputs[0].producer()
    return count
