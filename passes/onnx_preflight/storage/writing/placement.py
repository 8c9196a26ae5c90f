"""Which tensors go to the data file."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_preflight.storage.tensors import FileTensor, Slot, SparseTensor, WidenedTensor

PAGE = 4096
PROTOBUF_LIMIT = 2**31 - 1

_MAX_INLINE_CAST = 1 << 20  # bytes of cast weights that a single file may hold
_ROOM_FOR_THE_GRAPH = 1 << 26
_EXTERNAL_KEY = "onnx_preflight.external_data"


def prefer_external_data(model: ir.Model) -> None:
    """Have `save` put all of this model's large weights in a data file."""
    model.graph.meta[_EXTERNAL_KEY] = True


def wants_mapping(model: ir.Model, slots: Sequence[Slot]) -> bool:
    """Whether the weights were rewritten to be mapped, and would save no memory inline."""
    cast = sum(slot.tensor.nbytes for slot in slots if isinstance(slot.tensor, WidenedTensor))
    return cast > _MAX_INLINE_CAST or bool(model.graph.meta.get(_EXTERNAL_KEY))


def external_slots(model: ir.Model, slots: Sequence[Slot], *, all_large: bool) -> list[Slot]:
    """Each tensor goes out as it came in, unless there is a reason to move all the large ones."""
    dense = [slot for slot in slots if not isinstance(slot.tensor, SparseTensor)]
    large = [slot for slot in dense if slot.is_weight and _is_large(slot.tensor)]
    if all_large or wants_mapping(model, dense) or _too_much_inline(dense):
        return large
    return [slot for slot in large if _came_external(slot.tensor)]


def fits_inline(tensor_bytes: int) -> bool:
    return tensor_bytes <= PROTOBUF_LIMIT - _ROOM_FOR_THE_GRAPH


def _too_much_inline(slots: Sequence[Slot]) -> bool:
    inline = sum(slot.tensor.nbytes for slot in slots if not _came_external(slot.tensor))
    return not fits_inline(inline)


def _came_external(tensor: ir.TensorProtocol) -> bool:
    if isinstance(tensor, WidenedTensor):
        return _came_external(tensor.narrow)
    if isinstance(tensor, FileTensor):
        return tensor.span.external
    return isinstance(tensor, ir.ExternalTensor)


def _is_large(tensor: ir.TensorProtocol) -> bool:
    if tensor.dtype in (ir.DataType.INT64, ir.DataType.INT32):
        # ONNX Runtime refuses a model whose shape inference needs an external tensor.
        return tensor.nbytes >= 1 << 16
    if isinstance(tensor, WidenedTensor) or _came_external(tensor):
        return tensor.nbytes >= 1024
    return tensor.nbytes >= PAGE  # below a page, padding would outweigh the tensor
