"""The data file, and the references to it that the model file holds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from onnx_preflight.storage.tensors import Slot, Source, Span, chunks_of
from onnx_preflight.storage.writing.output_file import Meter, OutputFile
from onnx_preflight.storage.writing.stage import Stage

_Entries = dict[str, str]  # a tensor's `external_data`


@dataclass(frozen=True)
class PackedForm:
    """A weight as one of ONNX Runtime's kernels packs it.

    Its entry in `external_data` is the key, then `|offset;length;checksum` for each buffer.
    """

    key: str
    buffers: Sequence[Span]

    @classmethod
    def parse(cls, entry: str, source: Source) -> PackedForm:
        key, *places = entry.split("|")
        buffers = []
        for place in places:
            offset, length, *_ = place.split(";")
            buffers.append(Span(source, int(offset), int(length)))
        return cls(key, buffers)

    def write(self, output: OutputFile) -> str:
        """Copy the buffers to a data file, and return the entry for the copy."""
        parts = [self.key]
        for buffer in self.buffers:
            offset = output.write_aligned(buffer.chunks())
            parts.append(f"{offset};{buffer.length};0")
        return "|".join(parts)


PackedWeights = Mapping[str | None, Sequence[PackedForm]]  # by the weight's name


def write_data_file(
    slots: Sequence[Slot], stage: Stage, meter: Meter, packed: PackedWeights
) -> dict[Slot, ir.TensorProtocol]:
    """Write the slots' tensors to the stage, and return the reference to each."""
    unnamed = stage.scratch("part")
    written: dict[int, _Entries] = {}  # by `id`: a tensor in several slots is stored once
    with unnamed.open("wb") as file:
        output = OutputFile(file, meter, with_checksum=True)
        for slot in slots:
            if id(slot.tensor) not in written:
                forms = packed.get(slot.name, ())
                written[id(slot.tensor)] = _write_tensor(slot.tensor, forms, output)
    location = stage.adopt_data(unnamed, output.checksum)
    return {
        slot: _reference(slot.tensor, {"location": location, **written[id(slot.tensor)]})
        for slot in slots
    }


def _write_tensor(
    tensor: ir.TensorProtocol, forms: Sequence[PackedForm], output: OutputFile
) -> _Entries:
    offset = output.write_aligned(chunks_of(tensor))
    entries = {"offset": str(offset), "length": str(tensor.nbytes)}
    for index, form in enumerate(forms):
        entries[f"prepacked_{index}"] = form.write(output)
    return entries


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
