"""From an ir.Model to files: stage them, let the caller look, publish them."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import onnx.printer
import onnx_ir as ir

from onnx_preflight import runtime
from onnx_preflight.errors import InputError
from onnx_preflight.graph import all_graphs
from onnx_preflight.remarks import Remark, emit
from onnx_preflight.storage.conversion import from_proto
from onnx_preflight.storage.loader_configs import hub_config_of
from onnx_preflight.storage.protos import declared_bytes, external_entries, tensors_in
from onnx_preflight.storage.reading import ModelFiles, origins
from onnx_preflight.storage.tensors import Slot, WidenedTensor, streamed, tensor_slots
from onnx_preflight.storage.writing import data_names, placement
from onnx_preflight.storage.writing.copies import configs_following
from onnx_preflight.storage.writing.data_file import PackedWeights
from onnx_preflight.storage.writing.destinations import (
    check_holds_no_other_file,
    is_one_of,
    write_errors,
)
from onnx_preflight.storage.writing.layout import OutputFormat, OutputLayout
from onnx_preflight.storage.writing.output_file import Progress
from onnx_preflight.storage.writing.runtime_formats import convert_to_ort, pack_weights
from onnx_preflight.storage.writing.serializer import write_files
from onnx_preflight.storage.writing.shards import plan_shards
from onnx_preflight.storage.writing.stage import Stage, staging
from onnx_preflight.units import show_bytes


def save(
    model: ir.Model,
    path: str | os.PathLike[str],
    *,
    single_file: bool = False,
    external_data: bool = False,
    data_file: str | None = None,
    shard_size: int | str | None = None,
    prepacked: bool = False,
    custom_ops: runtime.Libraries = None,
    progress: Progress | None = None,
) -> list[Path]:
    """Write a model, whole or not at all. The model stays usable, even if it came from `path`.

    Args:
        model: Any model. Its weights are streamed, and go inline or external as they came,
            unless a weights pass or the 2 GiB limit calls for external data.
        path: `.ort` gives ONNX Runtime's format, `.onnxtxt` text, and anything else binary ONNX.
        single_file: Keep every weight inline.
        external_data: Put every large weight in a data file, as the next two do.
        data_file: The data file's name, in which `{model}` stands for the model file's. By default
            it follows the input's, or else is the model file's name and `.data`.
        shard_size: The most that one data file may hold: bytes, or text such as `2GB`.
        prepacked: Also store the weights as this machine's ONNX Runtime packs them.
        custom_ops: Paths of the custom-op libraries that the model needs. ONNX Runtime loads it
            for `.ort` and `prepacked`.
        progress: Called with the bytes written so far, and their total.

    Returns:
        The model file, then its data files.

    Raises:
        InputError: The model or the path cannot be written. The old files are untouched.
    """
    layout = OutputLayout(
        path=path,
        single_file=single_file,
        external_data=external_data,
        data_file=data_file,
        shard_size=shard_size,
        prepacked=prepacked,
        custom_ops=custom_ops,
    )
    with staged(model, layout, progress) as new:
        return new.publish()


def save_proto(proto: onnx.ModelProto, path: Path) -> None:
    """Write a caller's model to a scratch file, byte for byte if protobuf can hold it."""
    tensors = list(tensors_in(proto))
    for tensor in tensors:
        if tensor.data_location == tensor.EXTERNAL:
            # A file of that name in the working directory may belong to another model.
            raise InputError(
                f"tensor {tensor.name} is in the data file "
                f"{external_entries(tensor).get('location')}, and a ModelProto does not say in "
                "which folder; give the model's path, or load it with its external data"
            )
    if not placement.fits_inline(sum(map(declared_bytes, tensors))):
        save(from_proto(proto), path)
        return
    with write_errors(path):
        path.write_bytes(proto.SerializeToString())


class StagedModel:
    """A model that is written but not yet in place.

    Attributes:
        path: The new model file, with its data files beside it.
        size: The bytes of them all.
        files_before: How many files the model was read from.
        packed_for: What its packed weights are tied to, if it has any.
    """

    def __init__(
        self, stage: Stage, slots: list[Slot], sources: list[ModelFiles], packed_for: str | None
    ) -> None:
        self._stage = stage
        self._slots = slots
        self._access = [access for origin in sources for access in origin.access]
        self.path = stage.model
        self.size = sum(file.stat().st_size for file in stage.files)
        self.files_before = 1 + len({file for origin in sources for file in origin.data_files})
        self.packed_for = packed_for

    def publish(self) -> list[Path]:
        """Put the files in place, and return their paths."""
        stage = self._stage
        with configs_following(stage.output) as configs, write_errors(stage.output):
            obsolete = stage.obsolete_files()
            _detach(self._slots, [*obsolete, *map(stage.destination, stage.data)])
            stage.publish(obsolete, self._access)
        for config in configs:
            message = f"updated {config}, which tells its loader about the data files"
            emit(Remark("save", stage.output.name, applied=True, message=message, warning=True))
        return [stage.destination(file) for file in stage.files]


@contextmanager
def staged(
    model: ir.Model, layout: OutputLayout, progress: Progress | None = None
) -> Iterator[StagedModel]:
    """Write as `save` does, but change nothing at the path until the block calls `publish`."""
    output = Path(layout.path)
    _check_weights_are_attached(model)
    # Strings have no raw data, so onnx-ir writes them itself.
    slots = [slot for slot in tensor_slots(model) if slot.tensor.dtype != ir.DataType.STRING]
    sources = origins(model)
    keep, replaced = _input_data_files(sources, output)
    with staging(output, keep, replaced) as stage:
        writer = _StageWriter(model, slots, sources, layout, stage, progress)
        with write_errors(output):
            if not is_one_of(output, [each.folder / each.name for each in sources if each.name]):
                check_holds_no_other_file(output)
            writer.write()
        yield StagedModel(stage, slots, sources, writer.packed_for)


@dataclass
class _StageWriter:
    """Writes one model to a stage, with a method for each kind of output."""

    model: ir.Model
    slots: list[Slot]
    origins: list[ModelFiles]
    layout: OutputLayout
    stage: Stage
    progress: Progress | None
    packed_for: str | None = None
    wanted_names: list[str] = field(default_factory=list)  # of the data files

    def write(self) -> None:
        if self.layout.format is OutputFormat.ORT:
            self._write_ort()
        elif self.layout.format is OutputFormat.TEXT:
            self._write_text()
        elif self.layout.single_file:
            self._write_single_file()
        elif self.layout.prepacked:
            self._write_prepacked()
        else:
            all_large = self.layout.wants_data_file
            self._write_binary(
                placement.external_slots(self.model, self.slots, all_large=all_large)
            )
        self._warn_about_data_files()

    def _write_binary(self, external: list[Slot], packed: PackedWeights | None = None) -> None:
        shards = plan_shards(external, self.origins, self.layout, packed or {})
        self.wanted_names = list(shards)
        output = self.stage.output
        is_fetched_by_name = data_names.hub_name(output.name) in shards and hub_config_of(output)
        is_required = self.layout.data_file is not None or bool(is_fetched_by_name)
        self.stage.name_data_files(self.wanted_names, exactly=is_required)
        write_files(
            self.model,
            self.slots,
            self.stage.model,
            data_files=dict(zip(self.stage.data, shards.values())),
            packed=packed,
            progress=self.progress,
        )

    def _warn_about_data_files(self) -> None:
        files, limit = self.stage.data, self.layout.shard_bytes
        if not files:
            if self.layout.wants_data_file:
                self._warn("no weight is large enough for a data file, so none is written")
            return
        if [file.name for file in files] != self.wanted_names:
            self._warn(
                f"another file or model has the name {self.wanted_names[0]}, so the weights are in "
                f"{files[0].name}; for a loader that expects the first, write to another folder"
            )
        largest = max(file.stat().st_size for file in files)
        if limit is not None and largest > limit:
            self._warn(f"a tensor is never split, so one shard takes {show_bytes(largest)}")

    def _write_prepacked(self) -> None:
        """Write once for ONNX Runtime to load and pack, and again with what it has packed."""
        stage = self.stage
        external = placement.external_slots(self.model, self.slots, all_large=True)
        self._write_binary(external)
        packed = pack_weights(stage.model, stage.scratch("packed"), self.layout.libraries())
        if not any(slot.name in packed for slot in external):
            self._warn("ONNX Runtime packs none of this model's large weights, so none are stored")
            return
        self._write_binary(external, packed)
        self.packed_for = runtime.describe_build()

    def _write_single_file(self) -> None:
        self._write_binary(external=[])
        if placement.wants_mapping(self.model, self.slots):
            self._warn(
                "in a single file the weights are copied at load and cannot be mapped, which saves "
                "little or no memory; drop --single-file to put them in external data"
            )

    def _write_ort(self) -> None:
        size = sum(slot.tensor.nbytes for slot in self.slots)
        if size > placement.PROTOBUF_LIMIT:
            raise InputError(
                f"the .ort format holds 2 GiB and the weights take {show_bytes(size)}; "
                "write a .onnx file"
            )
        self._write_binary(external=[])
        as_onnx = self.stage.model.rename(self.stage.scratch("onnx"))
        convert_to_ort(as_onnx, self.stage.model, self.layout.libraries())
        if self.layout.prepacked:
            self._warn("the .ort format has no place for packed weights, so they are only pre-cast")

    def _write_text(self) -> None:
        self._write_binary(external=[])
        proto = onnx.ModelProto.FromString(self.stage.model.read_bytes())
        self.stage.model.write_bytes(onnx.printer.to_text(proto).encode())
        self._warn("ONNX text is for reading: it drops the doc strings and metadata inside graphs")

    def _warn(self, message: str) -> None:
        emit(Remark("save", self.stage.output.name, applied=False, message=message, warning=True))


def _input_data_files(sources: list[ModelFiles], output: Path) -> tuple[list[Path], list[Path]]:
    """Those that must stay as they are, and those of an input that the output replaces."""
    keep: list[Path] = []
    replaced: list[Path] = []
    for origin in sources:
        if is_one_of(output, origin.data_files):
            raise InputError(f"cannot write {output}: it is the input's data file; pick a new name")
        if not is_one_of(origin.folder, [output.parent]):
            keep += origin.data_files  # in the output's own folder, the stage finds the input
        elif origin.name == output.name:
            replaced += origin.data_files
    return keep, replaced


def _check_weights_are_attached(model: ir.Model) -> None:
    for graph in all_graphs(model):
        for value in graph.initializers.values():
            if value.const_value is None and not value.is_graph_input():
                raise InputError(f"initializer {value.name} has no data; attach it before saving")


def _detach(slots: list[Slot], obsolete: list[Path]) -> None:
    """Swap onnx-ir's tensors in files that are about to go for ours, which outlive their file."""
    obsolete_paths = {os.path.realpath(path) for path in obsolete}

    def loses_its_file(tensor: ir.TensorProtocol) -> bool:
        if not isinstance(tensor, ir.ExternalTensor):
            return False
        return os.path.realpath(tensor.path) in obsolete_paths

    for slot in slots:
        tensor = slot.tensor
        if isinstance(tensor, WidenedTensor) and loses_its_file(tensor.narrow):
            tensor.narrow = streamed(tensor.narrow)
        elif loses_its_file(tensor):
            slot.put(streamed(tensor))
