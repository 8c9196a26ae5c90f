"""Which tensors go to the data file."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_preflight.storage.slots import Slot
from onnx_preflight.storage.sparse import SparseTensor
from onnx_preflight.storage.tensors import FileTensor, WidenedTensor

PAGE = 4096
PROTOBUF_LIMIT = 2**31 - 1
CAST_LIMIT = 1 << 20  # bytes of cast weights that a single file may hold

_ROOM_FOR_THE_GRAPH = 1 << 26
_EXTERNAL_KEY = "onnx_preflight.external_data"


def prefer_external_data(model: ir.Model) -> None:
    """Have `save` put all of this model's large weights in a data file."""
    model.graph.meta[_EXTERNAL_KEY] = True


def wants_mapping(model: ir.Model, slots: Sequence[Slot]) -> bool:
    """Whether the weights were rewritten to be mapped, and would save no memory inline."""
    cast = sum(slot.tensor.nbytes for slot in slots if isinstance(slot.tensor, WidenedTensor))
    return cast > CAST_LIMIT or bool(model.graph.meta.get(_EXTERNAL_KEY))


def external_slots(model: ir.Model, slots: Sequence[Slot], *, everything: bool) -> list[Slot]:
    """Each tensor goes out as it came in, unless there is a reason to move all the large ones."""
    slots = [slot for slot in slots if not isinstance(slot.tensor, SparseTensor)]
    everything = everything or wants_mapping(model, slots)
    inline = sum(slot.tensor.nbytes for slot in slots if not _came_external(slot.tensor))
    everything = everything or inline > PROTOBUF_LIMIT - _ROOM_FOR_THE_GRAPH
    return [
        slot
        for slot in slots
        if slot.is_weight
        and slot.tensor.nbytes >= _smallest_external(slot.tensor)
        and (everything or _came_external(slot.tensor))
    ]


def _came_external(tensor: ir.TensorProtocol) -> bool:
    if isinstance(tensor, WidenedTensor):
        return _came_external(tensor.narrow)
    if isinstance(tensor, FileTensor):
        return tensor.span.external
    return isinstance(tensor, ir.ExternalTensor)


def _smallest_external(tensor: ir.TensorProtocol) -> int:
    # ONNX Runtime refuses a model whose shape inference needs an external tensor.
    if tensor.dtype in (ir.DataType.INT64, ir.DataType.INT32):
        return 1 << 16
    # Below a page, padding would outweigh the tensor.
    return 1024 if isinstance(tensor, WidenedTensor) or _came_external(tensor) else PAGE
