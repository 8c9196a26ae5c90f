"""Writing a model file and its data files, with the weights streamed in chunks.

The graph is serialized with a stand-in for each large tensor: a reference if it goes to the data
file, and a token if it stays inline. The data then takes the token's place on the way to the disk.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import onnx
import onnx_ir as ir

from onnx_preflight.errors import InputError
from onnx_preflight.storage.access import PRIVATE_FILE
from onnx_preflight.storage.conversion import to_proto
from onnx_preflight.storage.protos import Tokens, root_cause, tensors_in, wire
from onnx_preflight.storage.reading import parse
from onnx_preflight.storage.tensors import (
    ByteRange,
    Chunk,
    Slot,
    SparseTensor,
    StreamedTensor,
    chunks_of,
    restore_sparse,
)
from onnx_preflight.storage.writing.data_file import PackedWeights, write_data_file
from onnx_preflight.storage.writing.output_file import Meter, OutputFile, Progress
from onnx_preflight.storage.writing.placement import PROTOBUF_LIMIT
from onnx_preflight.units import show_bytes


def write_files(
    model: ir.Model,
    slots: Sequence[Slot],
    path: Path,
    *,
    data_files: Mapping[Path, Sequence[Slot]],
    packed: PackedWeights | None = None,
    progress: Progress | None = None,
) -> None:
    """Write the model to `path`, with some of its `slots` in data files beside it."""
    external = [slot for shard in data_files.values() for slot in shard]
    in_data_file = set(external)
    spliced_tokens = Tokens[ir.TensorProtocol]()
    sparse_tokens = Tokens[SparseTensor]()
    stand_ins: dict[Slot, ir.TensorProtocol] = {}
    for slot in slots:
        if isinstance(slot.tensor, SparseTensor):
            stand_ins[slot] = _TokenTensor(slot.tensor, sparse_tokens.add(slot.tensor))
        elif slot not in in_data_file and _needs_splicing(slot.tensor):
            stand_ins[slot] = _TokenTensor(slot.tensor, spliced_tokens.add(slot.tensor))

    weights = [*spliced_tokens.items, *(slot.tensor for slot in external)]
    meter = Meter(progress, total=sum(tensor.nbytes for tensor in weights))
    for file, shard in data_files.items():
        stand_ins.update(write_data_file(shard, file, meter, packed or {}))

    proto = _to_proto(model, stand_ins)
    restore_sparse(proto, sparse_tokens)
    serialized = proto.SerializeToString(deterministic=True)
    del proto  # a large graph should not be held twice while its weights are written
    pieces = wire.splice(serialized, spliced_tokens, length=lambda tensor: tensor.nbytes)
    _write_model_file(pieces, path, meter)
    meter.finish()


def copy_with_locations(model: Path, copy: Path, locations: Mapping[str, str]) -> None:
    """Copy a model file, and have the copy call its data files by other names."""

    def relocate(proto: onnx.ModelProto) -> None:
        for tensor in tensors_in(proto):
            for entry in tensor.external_data:
                if entry.key == "location":
                    entry.value = locations[entry.value]

    copy_edited(model, copy, relocate)


def copy_edited(model: Path, copy: Path, edit: Callable[[onnx.ModelProto], None]) -> None:
    """Copy a binary model file with an edit, which sees a token for each large tensor's data."""
    spans = Tokens[ByteRange]()
    proto = parse(model, spans)
    edit(proto)
    pieces = wire.splice(proto.SerializeToString(), spans, length=lambda span: span.length)
    copy.touch(PRIVATE_FILE)
    with copy.open("wb") as file:
        for piece in pieces:
            file.writelines([piece] if isinstance(piece, bytes) else piece.chunks())


def _needs_splicing(tensor: ir.TensorProtocol) -> bool:
    if isinstance(tensor, ir.serde.TensorProtoTensor):
        return bool(tensor.metadata_props)  # which onnx-ir would write twice
    return isinstance(tensor, StreamedTensor | ir.ExternalTensor) or tensor.nbytes >= wire.LIFT_FROM


class _TokenTensor(StreamedTensor):
    """A tensor with a token in place of its data."""

    def __init__(self, like: ir.TensorProtocol, token: bytes) -> None:
        super().__init__(like, like.dtype, like.shape.numpy())
        self._token = token

    def chunks(self) -> Iterator[Chunk]:
        yield self._token


def _to_proto(model: ir.Model, stand_ins: Mapping[Slot, ir.TensorProtocol]) -> onnx.ModelProto:
    # Swapping tensors for the moment is much cheaper than cloning the graph.
    try:
        for slot, stand_in in stand_ins.items():
            slot.put(stand_in)
        return to_proto(model)
    except ir.serde.SerdeError as error:
        raise InputError(f"the model cannot be written as ONNX: {root_cause(error)}") from error
    finally:
        for slot in stand_ins:
            slot.put(slot.tensor)


def _write_model_file(
    pieces: Sequence[bytes | ir.TensorProtocol], path: Path, meter: Meter
) -> None:
    size = sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces)
    if size > PROTOBUF_LIMIT:
        raise InputError(
            f"one file of {show_bytes(size)} would pass protobuf's limit of 2 GiB; "
            "write a .onnx file without --single-file"
        )
    path.touch(PRIVATE_FILE)
    with path.open("wb") as file:
        output = OutputFile(file, meter)
        for piece in pieces:
            output.write([piece] if isinstance(piece, bytes) else chunks_of(piece))
