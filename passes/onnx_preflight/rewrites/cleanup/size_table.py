"""The small integer tensors that a graph has computed so far, and cheaper ways to more of them."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import NamedTuple

import onnx_ir as ir

from onnx_preflight.analysis import MOVES, Expr, Fact, Int
from onnx_preflight.graph import is_op, producer_of
from onnx_preflight.rewrites.support import Editor

_INT64 = ir.DataType.INT64
_SCALAR, _VECTOR = 0, 1  # the ranks at which a single size is held
_MAX_CHAIN = 8


class _Dim(NamedTuple):
    tensor: ir.Value
    axis: int


class SizeTable:
    """Where each size can be had, at the current point of a walk through the nodes in order.

    Attributes:
        computed: For proven contents, the first value that has them.
    """

    def __init__(self, edit: Editor) -> None:
        self._edit = edit
        self._facts = edit.facts
        self.computed: ChainMap[Fact, ir.Value] = ChainMap()
        self._first_dim: ChainMap[Int, _Dim] = ChainMap()
        self._input_by_dims: dict[tuple[Int, ...] | None, ir.Value] = {}

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Enter a graph. What it computes cannot be read outside it."""
        outer = self.computed, self._first_dim
        self.computed = self.computed.new_child()
        self._first_dim = self._first_dim.new_child()
        yield
        self.computed, self._first_dim = outer

    def note_input(self, value: ir.Value) -> None:
        """Remember an input of the outermost graph by its shape."""
        self._input_by_dims.setdefault(self._facts[value].dims, value)

    def note_tensor(self, value: ir.Value) -> None:
        """Remember the earliest tensor that has each dim."""
        for axis, dim in enumerate(self._facts[value].dims or ()):
            if isinstance(dim, Expr) and dim not in self._first_dim:
                self._first_dim[dim] = _Dim(value, axis)

    def note_computed(self, value: ir.Value, fact: Fact) -> None:
        """Remember a new value that was built to have these contents."""
        self.computed[fact] = value
        self._facts.record(value, fact)

    def cheaper(self, node: ir.Node, fact: Fact) -> ir.Value | None:
        """Build another way to a node's int64 result, if one takes fewer nodes or reads an input.

        1. A Shape that equals an input's reads that input.
        2. A single size is read from an input, or made from the same size at the other rank.
        3. A vector at the end of a long chain of moves becomes one Concat of its sizes.
        """
        assert fact.elements is not None and fact.dims is not None
        if fact.dtype != _INT64 or len(fact.dims) > 1:
            return None
        same_shape = self._input_by_dims.get(fact.elements) if is_op(node, "Shape") else None
        if same_shape is not None:  # case 1
            if same_shape is node.inputs[0]:
                return None
            return self._edit.insert(node, "Shape", [same_shape])
        if len(fact.elements) == 1:  # case 2
            size, rank = fact.elements[0], len(fact.dims)
            return (
                self._single(node, size, rank)
                if self._single_is_cheaper(node, size, rank)
                else None
            )
        if self._concat_is_cheaper(node, fact.elements):  # case 3
            return self._vector(node, fact.elements)
        return None

    def without_tensor(self, shape: ir.Node, fact: Fact) -> ir.Value | None:
        """A Shape's result from earlier tensors, so that the one it reads need not be computed."""
        assert fact.elements is not None
        for size in fact.elements:
            if isinstance(size, Expr):
                first = self._first_dim.get(size)
                if first is None or first.tensor is shape.inputs[0]:
                    return None
        return self._vector(shape, fact.elements)

    def _is_input_dim(self, size: Int) -> bool:
        # An input is alive anyway. A runtime that reads another tensor's shape late would
        # hold on to that tensor until then.
        return size in self._first_dim and self._first_dim[size].tensor.producer() is None

    def _at_other_rank(self, size: Int, rank: int) -> ir.Value | None:
        return self.computed.get(_single_fact(size, _VECTOR if rank == _SCALAR else _SCALAR))

    def _single_is_cheaper(self, node: ir.Node, size: Int, rank: int) -> bool:
        """False if the node already is what `_single` would build, or is as cheap."""
        other = self._at_other_rank(size, rank)
        reads_other = other is not None and other in node.inputs
        measured = _measured_tensor(node.outputs[0])
        if self._is_input_dim(size):
            input_dims = self._facts[self._first_dim[size].tensor].dims
            if measured is not None and self._facts[measured].dims == input_dims:
                return False
            return not (reads_other and rank == _SCALAR)
        if other is None or reads_other:
            return False
        return measured is None or measured is not _measured_tensor(other)

    def _concat_is_cheaper(self, node: ir.Node, sizes: tuple[Int, ...]) -> bool:
        if is_op(node, "Concat", "Shape"):
            return False
        dynamic = [size for size in dict.fromkeys(sizes) if isinstance(size, Expr)]
        missing = [size for size in dynamic if _single_fact(size, _VECTOR) not in self.computed]
        for size in missing:
            if _single_fact(size, _SCALAR) not in self.computed and not self._is_input_dim(size):
                return False
        new_nodes = len(missing) + 1
        return new_nodes < _chain_of_moves(node)

    def _single(self, before: ir.Node, size: Int, rank: int) -> ir.Value:
        wanted = _single_fact(size, rank)
        if wanted not in self.computed:
            other = self._at_other_rank(size, rank)
            if other is not None and not self._is_input_dim(size):
                value = self._at_rank(before, other, rank)
            else:
                value = self._read_dim(before, self._first_dim[size], rank)
            self.note_computed(value, wanted)
        return self.computed[wanted]

    def _at_rank(self, before: ir.Node, size: ir.Value, rank: int) -> ir.Value:
        # Not a Reshape: ONNX Runtime's symbolic inference fails on a scalar that one makes.
        op_type = "Squeeze" if rank == _SCALAR else "Unsqueeze"
        return self._edit.insert(before, op_type, [size], axes=[0])

    def _read_dim(self, before: ir.Node, dim: _Dim, rank: int) -> ir.Value:
        dims = self._facts[dim.tensor].dims
        assert dims is not None
        shape = Fact(_INT64, (len(dims),), dims)
        if shape not in self.computed:
            self.note_computed(self._edit.insert(before, "Shape", [dim.tensor]), shape)
        if len(dims) == 1 and rank == _VECTOR:
            return self.computed[shape]
        index = self._edit.integers(before.graph, [dim.axis] if rank == _VECTOR else dim.axis)
        return self._edit.insert(before, "Gather", [self.computed[shape], index])

    def _vector(self, before: ir.Node, sizes: tuple[Int, ...]) -> ir.Value:
        pieces = []
        for is_static, run in groupby(sizes, key=lambda size: isinstance(size, int)):
            if is_static:
                numbers = [size for size in run if isinstance(size, int)]
                pieces.append(self._edit.integers(before.graph, numbers))
            else:
                pieces += [self._single(before, size, _VECTOR) for size in run]
        if len(pieces) == 1:
            return pieces[0]
        return self._edit.insert(before, "Concat", pieces, axis=0)


def _single_fact(size: Int, rank: int) -> Fact:
    return Fact(_INT64, (1,) * rank, (size,))


def _measured_tensor(value: ir.Value) -> ir.Value | None:
    """The tensor whose Shape a value is, or is picked from in one step."""
    node = value.producer()
    if node is not None and is_op(node, "Gather", "Slice", "Squeeze"):
        node = producer_of(node.inputs[0])
    return node.inputs[0] if node is not None and is_op(node, "Shape") else None


def _chain_of_moves(node: ir.Node | None) -> int:
    """How many nodes in a row, up to this one, only move elements. A Concat starts a chain."""
    length = 0
    while length < _MAX_CHAIN:
        if node is None or not is_op(node, *MOVES) or node.inputs[0] is None:
            break
        length += 1
        node = None if node.op_type == "Concat" else node.inputs[0].producer()
    return length
