"""The data file, and the references to it that the model file holds."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir

from onnx_preflight.storage.access import PRIVATE_FILE
from onnx_preflight.storage.tensors import (
    ByteRange,
    FileTensor,
    Slot,
    SourceFile,
    WidenedTensor,
    chunks_of,
)
from onnx_preflight.storage.writing.output_file import Meter, OutputFile

_Entries = dict[str, str]  # a tensor's `external_data`


@dataclass(frozen=True)
class PackedForm:
    """A weight as one of ONNX Runtime's kernels packs it.

    Its entry in `external_data` is the key, then `|offset;length;checksum` for each buffer.
    """

    key: str
    buffers: Sequence[ByteRange]

    @classmethod
    def parse(cls, entry: str, source: SourceFile) -> PackedForm:
        key, *places = entry.split("|")
        buffers = []
        for place in places:
            offset, length, *_ = place.split(";")
            buffers.append(ByteRange(source, int(offset), int(length)))
        return cls(key, buffers)

    def write(self, output: OutputFile) -> str:
        """Copy the buffers to a data file, and return the entry for the copy."""
        parts = [self.key]
        for buffer in self.buffers:
            offset = output.write_aligned(buffer.chunks())
            parts.append(f"{offset};{buffer.length};0")
        return "|".join(parts)


PackedWeights = Mapping[str | None, Sequence[PackedForm]]  # by the weight's name


def storage_key(tensor: ir.TensorProtocol) -> Hashable:
    """Equal for tensors that are one object or one stretch of a file, which is written once."""
    if isinstance(tensor, WidenedTensor):
        return storage_key(tensor.narrow), tensor.narrow.dtype, repr(tensor.transpose)
    if isinstance(tensor, FileTensor):
        return tensor.span
    if isinstance(tensor, ir.ExternalTensor):
        return tensor.path, tensor.offset or 0, tensor.nbytes
    return id(tensor)


def write_data_file(
    slots: Sequence[Slot], path: Path, meter: Meter, packed: PackedWeights
) -> dict[Slot, ir.TensorProtocol]:
    """Write the slots' tensors to a file, and return the reference to each."""
    offsets: dict[Hashable, int] = {}
    references = {}
    path.touch(PRIVATE_FILE)
    with path.open("wb") as file:
        output = OutputFile(file, meter)
        for slot in slots:
            key = storage_key(slot.tensor)
            if key not in offsets:
                offsets[key] = output.write_aligned(chunks_of(slot.tensor))
            entries = {
                "location": path.name,
                "offset": str(offsets[key]),
                "length": str(slot.tensor.nbytes),
            }
            for index, form in enumerate(packed.get(slot.name, ())):
                entries[f"prepacked_{index}"] = form.write(output)
            references[slot] = _reference(slot.tensor, entries)
    return references


def _reference(tensor: ir.TensorProtocol, entries: _Entries) -> ir.TensorProtocol:
    """The tensor as a reference. An ir.ExternalTensor has no room for the packed entries."""
    proto = onnx.TensorProto(
        name=tensor.name or None,
        doc_string=tensor.doc_string or None,
        data_type=tensor.dtype,
        dims=tensor.shape.numpy(),
        data_location=onnx.TensorProto.EXTERNAL,
    )
    for key, value in entries.items():
        proto.external_data.add(key=key, value=value)
    reference = ir.serde.TensorProtoTensor(proto)
    reference.metadata_props.update(tensor.metadata_props)
    return reference
