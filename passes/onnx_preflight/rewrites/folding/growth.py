"""The limit on how much folding may add to a model, over all runs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import onnx_ir as ir

from onnx_preflight.graph import all_graphs, is_op, stored_tensor

# In the metadata of each tensor that counts against the budget. It is saved with the tensor and
# goes when the tensor does, so every run can add up what earlier ones have spent.
_GROWN_KEY = "onnx_preflight.grown"
_FREE_BYTES = 16  # a result this small never counts
_TENSOR_OVERHEAD = 64  # bytes that a stored tensor takes beside its data
_ATTRIBUTE_BYTES = 12
_SHAPE_BYTES = 256


class GrowthBudget:
    """Prices a fold by the `size` of its result in bytes, and the tensors `freed` by it."""

    def __init__(self, model: ir.Model, limit: int) -> None:
        self._model = model
        self._limit = limit
        self._spent: int | None = None  # most folds are free, so it is added up on first need

    def allows(self, node: ir.Node, size: int, freed: Sequence[ir.TensorProtocol]) -> bool:
        cost = _cost(node, size, freed)
        if not cost:
            return True
        # The last eighth is kept for shapes, which unlock other folds.
        limit = self._limit if size <= _SHAPE_BYTES else self._limit * 7 // 8
        return self._spent_so_far() - _charged(freed) + cost <= limit

    def spend(self, node: ir.Node, size: int, freed: Sequence[ir.TensorProtocol]) -> dict[str, str]:
        """Pay for a fold before it is made. Returns the metadata that its result must carry."""
        cost, refund = _cost(node, size, freed), _charged(freed)
        if cost or refund:
            self._spent = self._spent_so_far() + cost - refund
        return {_GROWN_KEY: "1"} if cost else {}

    def _spent_so_far(self) -> int:
        if self._spent is None:
            self._spent = _charged(_stored_tensors(self._model))
        return self._spent


def _cost(node: ir.Node, size: int, freed: Sequence[ir.TensorProtocol]) -> int:
    """A result is free if it is no larger than the node and the user's tensors that it replaces."""
    names = [node.name, node.op_type]
    names += [value.name if value else "" for value in (*node.inputs, *node.outputs)]
    saved = sum(len(name or "") + 2 for name in names)  # each has a tag and a length
    saved += _ATTRIBUTE_BYTES * len(node.attributes)
    saved += sum(tensor.nbytes for tensor in freed if not _is_grown(tensor))
    return 0 if size <= max(saved, _FREE_BYTES) else size + _TENSOR_OVERHEAD


def _charged(tensors: Iterable[ir.TensorProtocol]) -> int:
    return sum(tensor.nbytes + _TENSOR_OVERHEAD for tensor in tensors if _is_grown(tensor))


def _is_grown(tensor: ir.TensorProtocol) -> bool:
    return _GROWN_KEY in tensor.metadata_props


def _stored_tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    for graph in all_graphs(model):
        constants = [node.outputs[0] for node in graph if is_op(node, "Constant")]
        for value in (*graph.initializers.values(), *constants):
            tensor = stored_tensor(value, model)
            if tensor is not None:
                yield tensor
