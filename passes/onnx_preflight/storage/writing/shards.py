"""Which data file each external tensor goes to, and the name that the file should have."""

from __future__ import annotations

import os
from collections.abc import Hashable, Sequence
from pathlib import Path

import onnx_ir as ir

from onnx_preflight.storage.loader_configs import hub_config_of
from onnx_preflight.storage.reading import ModelFiles
from onnx_preflight.storage.tensors import FileTensor, Slot, WidenedTensor
from onnx_preflight.storage.writing import data_names
from onnx_preflight.storage.writing.data_file import PackedWeights, storage_key
from onnx_preflight.storage.writing.layout import OutputLayout
from onnx_preflight.storage.writing.placement import PAGE

_Group = list[Slot]  # the slots that share one stored tensor


def plan_shards(
    slots: Sequence[Slot],
    origins: Sequence[ModelFiles],
    layout: OutputLayout,
    packed: PackedWeights,
) -> dict[str, list[Slot]]:
    """The slots of each data file, by its name. The input's shards stay, unless a size is given."""
    by_key: dict[Hashable, _Group] = {}
    for slot in slots:
        by_key.setdefault(storage_key(slot.tensor), []).append(slot)
    groups = list(by_key.values())

    output = Path(layout.path).name
    files = _input_shards(origins)
    source = next((origin.name for origin in origins if origin.name), None)
    names = data_names.inherited_names([file.name for file in files], source, output)
    if _is_file_per_tensor(files, groups):
        files, names = [], []
    comes_from_hub = any(hub_config_of(o.folder / o.name) for o in origins if o.name)
    goes_to_hub = hub_config_of(Path(layout.path)) is not None
    if goes_to_hub and not comes_from_hub:
        names = []  # the input's names were not made for the loader that will fetch them
    default = data_names.hub_name if comes_from_hub or goes_to_hub else data_names.default_name

    if layout.shard_bytes is None:
        shards = _as_they_came(groups, files)
    else:
        shards = _by_size(groups, layout.shard_bytes, packed)

    if layout.data_name is not None:
        names = data_names.shard_names(layout.data_name, len(shards))
    elif len(names) != len(shards):
        is_series = bool(names) and names == data_names.shard_names(names[0], len(names))
        first = names[0] if is_series else default(output)
        names = data_names.shard_names(first, len(shards))
    return {name: [slot for group in shard for slot in group] for name, shard in zip(names, shards)}


def _input_shards(origins: Sequence[ModelFiles]) -> list[Path]:
    files = {os.path.normpath(file) for origin in origins for file in origin.data_files}
    return [Path(file) for file in sorted(files, key=data_names.in_shard_order)]


def _is_file_per_tensor(files: Sequence[Path], groups: Sequence[_Group]) -> bool:
    """Whether files are named after their tensors, as PyTorch's are. Those are no shards."""
    names = {slot.name for group in groups for slot in group}
    names |= {_stored(group[0].tensor).name for group in groups}
    return any(file.name in names for file in files)


def _as_they_came(groups: Sequence[_Group], files: Sequence[Path]) -> list[list[_Group]]:
    """Each tensor in the shard that it was read from, and a new one in the last."""
    index_of = {os.path.realpath(file): index for index, file in enumerate(files)}
    shards: list[list[_Group]] = [[] for _ in range(max(len(files), 1))]
    for group in groups:
        shards[index_of.get(_file_of(group[0].tensor), -1)].append(group)
    # A loader fetches a fixed number of shards, so an empty one gets a tensor from the fullest.
    for shard in shards:
        if not shard and len(fullest := max(shards, key=len)) > 1:
            shard.append(fullest.pop())
    return [shard for shard in shards if shard]


def _by_size(groups: Sequence[_Group], limit: int, packed: PackedWeights) -> list[list[_Group]]:
    shards: list[list[_Group]] = []
    used = 0
    for group in groups:
        forms = [form for slot in group for form in packed.get(slot.name, ())]
        lengths = [group[0].tensor.nbytes, *(b.length for form in forms for b in form.buffers)]
        size = sum(length + -length % PAGE for length in lengths)
        if not shards or used + size > limit:
            shards.append([])
            used = 0
        shards[-1].append(group)
        used += size
    return shards


def _stored(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return tensor.narrow if isinstance(tensor, WidenedTensor) else tensor


def _file_of(tensor: ir.TensorProtocol) -> str:
    stored = _stored(tensor)
    if isinstance(stored, FileTensor):
        return os.fspath(stored.span.source.path)
    return os.path.realpath(stored.path) if isinstance(stored, ir.ExternalTensor) else ""
