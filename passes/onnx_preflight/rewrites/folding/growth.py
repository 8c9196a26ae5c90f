"""The limits on how much folding may add to a model, over all runs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import onnx_ir as ir

from onnx_preflight.analysis import stored_tensors
from onnx_preflight.units import show_bytes

# In the metadata of each tensor that counts against a limit, which its value names. It is saved
# with the tensor and goes when the tensor does, so every run can add up what earlier ones spent.
_GROWN_KEY = "onnx_preflight.grown"
_ORDINARY, _FOR_LOAD = "1", "load"

_DEFAULT_LIMIT = 64 << 10
_FREE_BYTES = 16  # a result this small never counts
_TENSOR_OVERHEAD = 64  # bytes that a stored tensor takes beside its data
_ATTRIBUTE_BYTES = 12
_SHAPE_BYTES = 256

_LEAST_SAVING = 4 << 20  # at load, for a region to be worth a larger file
_UNPACKING = 32  # steps of up to this many times the stored operands only unpack a weight
_LARGE_GAIN = 8  # steps of this many times the results may grow even a small model
_LOAD_LIMIT_IF_LARGE_GAIN = 64 << 20
_MOST_FOR_LOAD = 256 << 20  # the results stay in memory until the model is saved


class Price(NamedTuple):
    """What a fold adds to the model and takes from it.

    Attributes:
        nodes: The nodes that go.
        results: The bytes of each constant that comes.
        freed: The stored tensors that go.
        held: The bytes of all steps, which ONNX Runtime keeps if it folds them at load.
        read: The bytes of all stored operands.
    """

    nodes: Sequence[ir.Node]
    results: Sequence[int]
    freed: Sequence[ir.TensorProtocol] = ()
    held: int = 0
    read: int = 0

    @property
    def size(self) -> int:
        return sum(self.results)

    @property
    def saves_at_load(self) -> bool:
        """Whether the runtime would hold much more than the results.

        That does not go for int8 weights that are cast and scaled: their author wants a small file.
        """
        saves_much = self.held - self.size >= max(self.size, _LEAST_SAVING)
        return saves_much and self.held >= _UNPACKING * self.read


class GrowthBudget:
    """Says which folds a model can afford.

    Args:
        limit: The most that all folds may add. With None it is 64 KiB, and the folds that save
            memory at load may add a quarter of the weights' size, or 64 MiB if they save most.
    """

    def __init__(self, model: ir.Model, limit: int | None) -> None:
        self._model = model
        self._limit = _DEFAULT_LIMIT if limit is None else limit
        self._is_default = limit is None

    def allows(self, price: Price) -> bool:
        return not _cost(price) or self._account_for(price) is not None

    def spend(self, price: Price) -> dict[str, str]:
        """Pay for an allowed fold before it is made. Returns the metadata for its results."""
        account = self._account_for(price) if _cost(price) else None
        if refund := _charged(price.freed):
            self._spent.subtract(refund)
        if account is None:
            return {}
        self._spent[account] += _cost(price)
        return {_GROWN_KEY: account}

    def _account_for(self, price: Price) -> str | None:
        spent = self._spent - _charged(price.freed)
        # The last eighth is kept for shapes, which unlock other folds.
        limit = self._limit if price.size <= _SHAPE_BYTES else self._limit * 7 // 8
        if spent[_ORDINARY] + _cost(price) <= limit:
            return _ORDINARY
        if not (self._is_default and price.saves_at_load):
            return None
        limit = min(self._weight_bytes // 4, _MOST_FOR_LOAD)
        if price.held >= _LARGE_GAIN * price.size:
            limit = max(limit, _LOAD_LIMIT_IF_LARGE_GAIN)
        return _FOR_LOAD if spent[_FOR_LOAD] + _cost(price) <= limit else None

    @cached_property
    def _spent(self) -> Counter[str]:
        """By account. Most folds are free, so it is added up on first need."""
        return _charged(stored_tensors(self._model))

    @cached_property
    def _weight_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in stored_tensors(self._model) if not _is_grown(tensor))


def too_much_growth(size: int) -> str:
    return f"its result of {show_bytes(size)} would grow the model too much for --max-growth"


def _cost(price: Price) -> int:
    """Results are free if they are no larger than the nodes and the user's tensors that go."""
    saved = sum(tensor.nbytes for tensor in price.freed if not _is_grown(tensor))
    for node in price.nodes:
        names = [node.name, node.op_type]
        names += [value.name if value else "" for value in (*node.inputs, *node.outputs)]
        saved += sum(len(name or "") + 2 for name in names)  # each has a tag and a length
        saved += _ATTRIBUTE_BYTES * len(node.attributes)
    if price.size <= max(saved, _FREE_BYTES * len(price.results)):
        return 0
    return price.size + _TENSOR_OVERHEAD * len(price.results)


def _charged(tensors: Iterable[ir.TensorProtocol]) -> Counter[str]:
    spent: Counter[str] = Counter()
    for tensor in filter(_is_grown, tensors):
        spent[tensor.metadata_props[_GROWN_KEY]] += tensor.nbytes + _TENSOR_OVERHEAD
    return spent


def _is_grown(tensor: ir.TensorProtocol) -> bool:
    return _GROWN_KEY in tensor.metadata_props
