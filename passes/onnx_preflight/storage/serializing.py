"""Writing a model file and its data file, with the weights streamed in chunks."""

from __future__ import annotations

import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import onnx
import onnx_ir as ir

from onnx_preflight.errors import InputError
from onnx_preflight.storage import wire
from onnx_preflight.storage.layout import PAGE, PROTOBUF_LIMIT
from onnx_preflight.storage.publishing import Stage
from onnx_preflight.storage.slots import Slot
from onnx_preflight.storage.sources import Span
from onnx_preflight.storage.sparse import SparseTensor, restore_sparse
from onnx_preflight.storage.tensors import Chunk, StreamedTensor, chunks_of
from onnx_preflight.storage.validation import root_cause
from onnx_preflight.units import show_bytes

Progress = Callable[[int, int], None]  # bytes written, of how many
# For a weight's name, its packed forms: ONNX Runtime's key for each, and its buffers.
Packed = Mapping[str | None, Mapping[str, Sequence[Span]]]

_StandIns = list[tuple[Slot, ir.TensorProtocol]]

_FLUSH_EVERY = 1 << 24


def write_files(
    model: ir.Model,
    slots: Sequence[Slot],
    external: Sequence[Slot],
    stage: Stage,
    progress: Progress | None = None,
    packed: Packed | None = None,
) -> None:
    """Write the model to the stage, with the `external` ones of its `slots` in a data file."""
    outside = set(map(id, external))
    inline = [slot for slot in slots if id(slot) not in outside and _needs_splicing(slot.tensor)]
    meter = _Meter(progress, sum(slot.tensor.nbytes for slot in (*inline, *external)))
    tokens: wire.Tokens[ir.TensorProtocol] = wire.Tokens()
    stand_ins: _StandIns = [(s, _Token(s.tensor, tokens.add(s.tensor))) for s in inline]
    if external:
        stand_ins += _write_data(external, stage, meter, packed or {})
    pieces = wire.splice(_serialize(model, slots, stand_ins), tokens, lambda tensor: tensor.nbytes)
    size = sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces)
    if size > PROTOBUF_LIMIT:
        raise InputError(
            f"one file of {show_bytes(size)} would pass protobuf's limit of 2 GiB; "
            "write a .onnx file without --single-file"
        )
    with _Output.open(stage.model, meter) as output:
        for piece in pieces:
            output.write([piece] if isinstance(piece, bytes) else chunks_of(piece))
    meter.advance(meter.total)


def _needs_splicing(tensor: ir.TensorProtocol) -> bool:
    if isinstance(tensor, SparseTensor):
        return False
    if isinstance(tensor, ir.serde.TensorProtoTensor):
        return bool(tensor.metadata_props)  # which onnx-ir would write twice
    return isinstance(tensor, StreamedTensor | ir.ExternalTensor) or tensor.nbytes >= wire.LIFT_FROM


def _write_data(slots: Sequence[Slot], stage: Stage, meter: _Meter, packed: Packed) -> _StandIns:
    places: dict[int, dict[str, str]] = {}
    with _Output.open(stage.scratch("part"), meter, checksum=0) as output:
        for slot in slots:
            if id(slot.tensor) in places:
                continue
            offset = output.write_aligned(chunks_of(slot.tensor))
            place = places[id(slot.tensor)] = {"offset": str(offset)}
            place["length"] = str(slot.tensor.nbytes)
            for index, (key, spans) in enumerate(packed.get(slot.name, {}).items()):
                buffers = [f"{output.write_aligned(s.chunks())};{s.length};0" for s in spans]
                place[f"prepacked_{index}"] = "|".join([key, *buffers])
    location = stage.adopt_data(stage.scratch("part"), output.checksum or 0)
    return [(s, _link(s.tensor, {"location": location, **places[id(s.tensor)]})) for s in slots]


def _link(tensor: ir.TensorProtocol, entries: Mapping[str, str]) -> ir.TensorProtocol:
    """The tensor as a reference. An ir.ExternalTensor has no room for the packed entries."""
    proto = onnx.TensorProto(
        name=tensor.name or None,
        doc_string=tensor.doc_string or None,
        data_type=tensor.dtype,
        dims=tensor.shape.numpy(),
        data_location=onnx.TensorProto.EXTERNAL,
        external_data=[onnx.StringStringEntryProto(key=k, value=v) for k, v in entries.items()],
    )
    link = ir.serde.TensorProtoTensor(proto)
    link.metadata_props.update(tensor.metadata_props)
    return link


class _Token(StreamedTensor):
    """A tensor with a token in place of its data."""

    def __init__(self, like: ir.TensorProtocol, token: bytes) -> None:
        super().__init__(like, like.dtype, like.shape.numpy())
        self._token = token

    def chunks(self) -> Iterator[Chunk]:
        yield self._token


def _serialize(model: ir.Model, slots: Sequence[Slot], stand_ins: _StandIns) -> bytes:
    sparse = wire.Tokens[SparseTensor]()
    for slot in slots:
        if isinstance(slot.tensor, SparseTensor):
            stand_ins.append((slot, _Token(slot.tensor, sparse.add(slot.tensor))))
    # Swapping tensors for the moment is much cheaper than cloning the graph.
    try:
        for slot, stand_in in stand_ins:
            slot.put(stand_in)
        written = ir.serde.serialize_model(model)
        restore_sparse(written, sparse)
        return written.SerializeToString(deterministic=True)
    except ir.serde.SerdeError as error:
        raise InputError(f"the model cannot be written as ONNX: {root_cause(error)}") from error
    finally:
        for slot, _ in stand_ins:
            slot.put(slot.tensor)


class _Meter:
    def __init__(self, progress: Progress | None, total: int) -> None:
        self._progress, self._done, self.total = progress, 0, total

    def advance(self, count: int) -> None:
        self._done = min(self._done + count, self.total)
        if self._progress is not None:
            self._progress(self._done, self.total)


class _Output:
    """A file being written, with its CRC-32 if it was opened with one."""

    def __init__(self, file: IO[bytes], meter: _Meter, checksum: int | None) -> None:
        self._file, self._meter, self.checksum = file, meter, checksum
        self._position = self._flushed = 0

    @classmethod
    @contextmanager
    def open(cls, path: Path, meter: _Meter, checksum: int | None = None) -> Iterator[_Output]:
        with path.open("wb") as file:
            yield cls(file, meter, checksum)

    def write_aligned(self, chunks: Iterable[Chunk]) -> int:
        """Write from the next page on, and return that offset."""
        self.write([bytes(-self._position % PAGE)])
        offset = self._position
        self.write(chunks)
        return offset

    def write(self, chunks: Iterable[Chunk]) -> None:
        for chunk in chunks:
            self._position += self._file.write(chunk)
            if self.checksum is not None:
                self.checksum = zlib.crc32(chunk, self.checksum)
            if self._position - self._flushed >= _FLUSH_EVERY:
                self._start_flush()

    def _start_flush(self) -> None:
        count = self._position - self._flushed
        if hasattr(os, "posix_fadvise"):  # sets the disk to work now, and not at the final sync
            os.posix_fadvise(self._file.fileno(), self._flushed, count, os.POSIX_FADV_DONTNEED)
        self._flushed = self._position
        self._meter.advance(count)
