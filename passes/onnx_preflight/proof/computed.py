"""The results of nodes that work on constants, in bounded memory and time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_preflight.analysis import (
    MAX_LIVE_BYTES,
    MAX_READ_BYTES,
    MAX_STEP_BYTES,
    Call,
    Fact,
    evaluate_call,
    stored_tensors,
    work_limit,
    work_of,
)
from onnx_preflight.graph import all_nodes
from onnx_preflight.proof.contents import Contents
from onnx_preflight.proof.terms import Term
from onnx_preflight.storage import same_bytes

_Array = NDArray[np.generic]

_SMALL_BYTES = 4096  # a result this small is always held
_MAX_HELD_BYTES = 64 << 20  # of the larger ones
_MAX_UNFOLDED_WORK = 2**21  # of a step that both models have, such as scaling an int8 weight
_MARGIN = 2  # over the folder's limits: A has repeated and unused steps that the folder never saw


@dataclass
class _Live:
    array: _Array
    readers: int = 0


class Computed:
    """Computes constants step by step, and keeps of a long chain only what B has stored.

    A result becomes a constant term if B stores the same tensor, or if there is room to hold it
    until the proof ends. Any other keeps the term of its op, as if it depended on an input, and its
    array goes once its last reader has been visited.
    """

    def __init__(self, a: ir.Model, b: ir.Model) -> None:
        self._stored_in_b: dict[Hashable, list[Contents]] = defaultdict(list)
        for contents in map(Contents.of, stored_tensors(b)):
            self._stored_in_b[contents.dtype, contents.dims].append(contents)
        self._in_both = {*map(_identity, all_nodes(a))} & {*map(_identity, all_nodes(b))}
        self._work_left = _MARGIN * work_limit(a)
        self._live: dict[Term, _Live] = {}
        self._live_bytes = self._held_bytes = 0

    def has_all(self, operands: Sequence[Term | None]) -> bool:
        """Whether the contents of all operands are known."""
        return all(term.contents or term in self._live for term in filter(None, operands))

    def evaluate(self, call: Call, result: Fact, operands: Sequence[Term | None]) -> _Array | None:
        """The result of a node whose operands are known. None if it is open, or past a limit."""
        if result.dtype is None or result.count is None or not _is_array(result.dtype):
            return None
        for contents in (term.contents for term in operands if term and term.contents):
            # A computed tensor is in memory already. Any other may be a weight.
            limit = MAX_STEP_BYTES if type(contents.stored) is ir.Tensor else MAX_READ_BYTES
            if not contents.is_array or contents.size * contents.dtype.itemsize > limit:
                return None
        work = work_of(call.node, [term.fact for term in operands if term], result)
        if work > _MAX_UNFOLDED_WORK and _identity(call.node) in self._in_both:
            return None  # B has not folded it, so it will get the same term without this
        if result.count * result.dtype.itemsize > MAX_STEP_BYTES or work > self._work_left:
            return None
        self._work_left -= work
        arrays = [None if term is None else self._array(term) for term in operands]
        found = evaluate_call(call, result, arrays)
        return None if found is None else found.array

    def as_constant(self, array: _Array) -> Contents | None:
        """The contents to make a constant term of. None if the array is not worth holding."""
        if array.nbytes > _SMALL_BYTES:
            dtype = ir.DataType.from_numpy(array.dtype)
            for stored in self._stored_in_b.get((dtype, array.shape), ()):
                if _has_bytes_of(stored, array):
                    return stored
            if self._held_bytes + array.nbytes > _MAX_HELD_BYTES:
                return None
            self._held_bytes += array.nbytes
        return Contents.of(ir.Tensor(np.array(array, order="C")))

    def keep(self, term: Term, value: ir.Value, compute: Callable[[], _Array | None]) -> None:
        """Have a node's result ready for the readers of `value`, if it can be computed."""
        if term.contents is not None or not value.uses():
            return
        if term not in self._live:
            array = compute()
            if array is None or self._live_bytes + array.nbytes > _MARGIN * MAX_LIVE_BYTES:
                return
            self._live[term] = _Live(array)
            self._live_bytes += array.nbytes
        self._live[term].readers += len(value.uses())

    def release(self, operands: Sequence[Term | None]) -> None:
        """Note that a node has read these."""
        for term in operands:
            if term in self._live:
                self._live[term].readers -= 1
                if not self._live[term].readers:
                    self._live_bytes -= self._live.pop(term).array.nbytes

    def _array(self, term: Term) -> _Array:
        return self._live[term].array if term.contents is None else term.contents.array()


def _identity(node: ir.Node) -> Hashable:
    return node.op_type, *(value.name for value in node.outputs)


def _is_array(dtype: ir.DataType) -> bool:
    return dtype not in (ir.DataType.STRING, ir.DataType.UNDEFINED) and dtype.bitwidth >= 8


def _has_bytes_of(stored: Contents, array: _Array) -> bool:
    head = stored.head()
    if array.flat[: len(head) // array.itemsize].tobytes() != head:  # which spares most copies
        return False
    return same_bytes(stored.chunks(), [np.ravel(array).view(np.uint8).data])
