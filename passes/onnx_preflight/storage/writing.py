"""From an ir.Model to files: stage them, let the caller look, publish them."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx.printer
import onnx_ir as ir

from onnx_preflight.errors import InputError
from onnx_preflight.graph import all_graphs
from onnx_preflight.remarks import Remark, emit
from onnx_preflight.storage import layout, runtime
from onnx_preflight.storage.formats import TEXT_SUFFIXES
from onnx_preflight.storage.publishing import Stage, staging, write_errors
from onnx_preflight.storage.serializing import Progress, write_files
from onnx_preflight.storage.slots import Slot, tensor_slots
from onnx_preflight.storage.tensors import WidenedTensor, streamed
from onnx_preflight.units import show_bytes


def save(
    model: ir.Model,
    path: str | os.PathLike[str],
    *,
    single_file: bool = False,
    prepacked: bool = False,
    progress: Progress | None = None,
) -> list[Path]:
    """Write a model, whole or not at all. The model stays usable, even if it came from `path`.

    Args:
        model: Any model. Its weights are streamed, and go inline or external as they came,
            unless a weights pass or the 2 GiB limit calls for external data.
        path: `.ort` gives ONNX Runtime's format, `.onnxtxt` text, and anything else binary ONNX.
        single_file: Keep every weight inline.
        prepacked: Also store the weights as this machine's ONNX Runtime packs them.
        progress: Called with the bytes written so far, and their total.

    Returns:
        The model file, then its data file if it has one.

    Raises:
        InputError: The model or the path cannot be written. The old files are untouched.
    """
    with staged(
        model, path, single_file=single_file, prepacked=prepacked, progress=progress
    ) as new:
        return new.publish()


class Staged:
    """A model that is written but not yet in place.

    Attributes:
        path: The new model file, with its data file beside it.
        size: The bytes of both.
        packed_for: What its packed weights are tied to, if it has any.
    """

    def __init__(self, stage: Stage, slots: list[Slot], packed: bool) -> None:
        self._stage, self._slots = stage, slots
        self.path = stage.model
        self.size = sum(new.stat().st_size for new in (stage.model, stage.data) if new)
        self.packed_for = runtime.describe() if packed else None

    def publish(self) -> list[Path]:
        """Put the files in place, and return their paths."""
        stage = self._stage
        with write_errors(stage.output):
            obsolete = stage.obsolete_files()
            _detach(self._slots, obsolete)
            stage.publish(obsolete)
        return [stage.output.with_name(new.name) for new in (stage.model, stage.data) if new]


@contextmanager
def staged(
    model: ir.Model,
    path: str | os.PathLike[str],
    *,
    single_file: bool = False,
    prepacked: bool = False,
    progress: Progress | None = None,
) -> Iterator[Staged]:
    """Write as `save` does, but change nothing at `path` until the block calls `publish`."""
    output = output_path(path, single_file=single_file, prepacked=prepacked)
    suffix = output.suffix.lower()
    _check_weights_are_attached(model)
    slots = [slot for slot in tensor_slots(model) if slot.tensor.dtype != ir.DataType.STRING]
    with staging(output) as stage:
        with write_errors(output):
            packed = False
            if suffix == ".ort":
                _write_ort(model, slots, stage, progress, prepacked)
            elif suffix in TEXT_SUFFIXES:
                _write_text(model, slots, stage)
            elif single_file:
                _write_single_file(model, slots, stage, progress)
            else:
                packed = _write_binary(model, slots, stage, progress, prepacked)
        yield Staged(stage, slots, packed)


def output_path(path: str | os.PathLike[str], *, single_file: bool, prepacked: bool) -> Path:
    """The path, if it goes with these options."""
    output = Path(path)
    if os.fspath(path).endswith(("/", os.sep)):
        raise InputError(f"cannot write {os.fspath(path)}: it is a folder; give a file name")
    if prepacked and (single_file or output.suffix.lower() in TEXT_SUFFIXES):
        raise InputError(
            "packed weights need a data file; write a .onnx file without --single-file, "
            "or use --weights precast"
        )
    return output


def _write_binary(
    model: ir.Model, slots: list[Slot], stage: Stage, progress: Progress | None, prepacked: bool
) -> bool:
    external = layout.external_slots(model, slots, everything=prepacked)
    write_files(model, slots, external, stage, progress)
    if not prepacked:
        return False
    packed = runtime.pack_weights(stage.model, stage.scratch("packed"))
    if not any(slot.name in packed for slot in external):
        _warn(stage, "ONNX Runtime packs none of this model's large weights, so none are stored")
        return False
    if stage.data:
        stage.data.unlink()
    write_files(model, slots, external, stage, progress, packed)
    return True


def _write_single_file(
    model: ir.Model, slots: list[Slot], stage: Stage, progress: Progress | None
) -> None:
    write_files(model, slots, [], stage, progress)
    if layout.wants_mapping(model, slots):
        _warn(
            stage,
            "in a single file the weights are copied at load and cannot be mapped, which saves "
            "little or no memory; drop --single-file to put them in external data",
        )


def _write_ort(
    model: ir.Model, slots: list[Slot], stage: Stage, progress: Progress | None, prepacked: bool
) -> None:
    size = sum(slot.tensor.nbytes for slot in slots)
    if size > layout.PROTOBUF_LIMIT:
        raise InputError(
            f"the .ort format holds 2 GiB and the weights take {show_bytes(size)}; "
            "write a .onnx file"
        )
    write_files(model, slots, [], stage, progress)
    runtime.convert_to_ort(stage.model.rename(stage.scratch("onnx")), stage.model)
    if prepacked:
        _warn(stage, "the .ort format has no place for packed weights, so they are only pre-cast")


def _write_text(model: ir.Model, slots: list[Slot], stage: Stage) -> None:
    write_files(model, slots, [], stage)
    text = onnx.printer.to_text(onnx.ModelProto.FromString(stage.model.read_bytes()))
    stage.model.write_bytes(text.encode())
    _warn(stage, "ONNX text is for reading: it drops the doc strings and metadata inside graphs")


def _check_weights_are_attached(model: ir.Model) -> None:
    for graph in all_graphs(model):
        for value in graph.initializers.values():
            if value.const_value is None and not value.is_graph_input():
                raise InputError(f"initializer {value.name} has no data; attach it before saving")


def _detach(slots: list[Slot], obsolete: list[Path]) -> None:
    """Swap onnx-ir's tensors in files that are about to go for ours, which outlive their file."""
    going = set(map(os.path.realpath, obsolete))
    for slot in slots if going else ():
        held = slot.tensor.narrow if isinstance(slot.tensor, WidenedTensor) else slot.tensor
        if isinstance(held, ir.ExternalTensor) and os.path.realpath(held.path) in going:
            if isinstance(slot.tensor, WidenedTensor):
                slot.tensor.narrow = streamed(held)
            else:
                slot.put(streamed(held))


def _warn(stage: Stage, message: str) -> None:
    emit(Remark("save", stage.output.name, applied=False, message=message, warning=True))
