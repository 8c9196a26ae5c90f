"""The configs in which other loaders keep facts about a model's data files.

- Optimum and Transformers.js fetch `model.onnx_data`, whatever the model calls its data file.
- Transformers.js fetches only as many data files as `config.json` counts.
- onnxruntime-genai overrides weights with the bytes at the offsets in `genai_config.json`.
"""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from onnx_preflight.errors import InputError
from onnx_preflight.storage.reading import load, origins
from onnx_preflight.storage.tensors import FileTensor, same_bytes

HUB_CONFIG = "config.json"
GENAI_CONFIG = "genai_config.json"

Config = dict[str, Any]

_JS_SECTION = "transformers.js_config"
_JS_COUNT = "use_external_data_format"
_JS_FOLDER = "onnx"
_SHARED = "shared_initializers"


def read_config(path: Path) -> Config:
    """A JSON object. It is empty if the file is missing, or is one that no loader could read."""
    with suppress(OSError, ValueError, RecursionError):
        if path.is_file() and isinstance(config := json.loads(path.read_bytes()), dict):
            return config
    return {}


def config_bytes(config: Config) -> bytes:
    return json.dumps(config, indent=2).encode() + b"\n"


def hub_config_of(model: Path) -> Path | None:
    """The config.json with which Optimum or Transformers.js would load this model."""
    if model.suffix != ".onnx":
        return None
    folder = Path(os.path.abspath(model.parent))
    places = [folder.parent, folder] if folder.name == _JS_FOLDER else [folder]
    configs = (place / HUB_CONFIG for place in places)
    return next((c for c in configs if read_config(c).keys() & {"model_type", _JS_SECTION}), None)


def with_count(path: Path, model: Path, data_files: Sequence[str]) -> Config:
    """The config.json at `path`, with the number of data files that Transformers.js must fetch."""
    config = read_config(path)
    is_beside = os.path.samefile(path.parent, model.parent)
    if is_beside and (
        _JS_SECTION not in config or (path.parent / _JS_FOLDER / model.name).exists()
    ):
        return config  # it is for Optimum alone, or counts for another model of this name
    fetchable = [f"{model.name}_data{f'_{n}' if n else ''}" for n in range(len(data_files))]
    count = len(data_files) if set(data_files) == set(fetchable) else 0

    if count and config.get(_JS_SECTION) is None:
        config[_JS_SECTION] = {}
    section = config.get(_JS_SECTION)
    if isinstance(section, dict):
        by_device = _objects_in(section.get("device_config"))
        for part in (section, *(device for device in by_device if _JS_COUNT in device)):
            _set_count(part, model, count)
    return config


def _set_count(section: Config, model: Path, count: int) -> None:
    counts = section.get(_JS_COUNT) or {}
    if not isinstance(counts, dict):  # one number for all the models
        if counts == count:
            return
        counts = {other.name: counts for other in sorted(model.parent.glob("*.onnx"))}
    # The key `model` counts for `model.onnx`, and also for variants such as `model_q4.onnx`.
    general = [key for key in counts if model.stem == key or model.stem.startswith(f"{key}_")]
    keys = [model.name] if model.name in counts else general
    is_certain = model.name in counts or model.stem in counts
    if all(counts[key] == count for key in keys) and (is_certain or count == 0):
        return
    section[_JS_COUNT] = counts | {model.name: count}


def genai_config_of(model: Path) -> Path | None:
    """The genai_config.json that gives offsets of weights, if it names this model."""
    for folder in Path(os.path.abspath(model)).parents:
        path = folder / GENAI_CONFIG
        sections = _sharing_sections(read_config(path))
        if any(
            os.path.abspath(model) == os.path.normpath(folder / s["filename"]) for s in sections
        ):
            return path
    return None


def without_offsets(config: Config) -> Config:
    """A genai config that is right for any layout: each model then reads its own weights."""
    for section in _sharing_sections(config):
        section[_SHARED] = []
    return config


def with_offsets(config: Config, folder: Path) -> Config:
    """A genai config whose shared weights point at where the models in `folder` now keep them.

    Equal weights of one name still get one place. A weight that is gone or inline loses its entry.
    """
    sections = _sharing_sections(config)
    weights: list[dict[str, FileTensor]] = []
    places: dict[Path, str] = {}  # each data file, as the config would name it
    for section in sections:
        weights.append({})
        with suppress(InputError):  # a model that could not be rewritten may be missing
            model = load(folder / section["filename"])
            for name, value in model.graph.initializers.items():
                if isinstance(tensor := value.const_value, FileTensor) and tensor.span.external:
                    weights[-1][name] = tensor
            for file in (file for origin in origins(model) for file in origin.data_files):
                places[file.resolve()] = Path(os.path.relpath(file, folder)).as_posix()

    for section, own in zip(sections, weights):
        entries = []
        for entry in _objects_in(section[_SHARED]):
            name, file = str(entry.get("name")), folder / str(entry.get("data_file"))
            if file.is_file() and file.resolve() not in places:
                entries.append(entry)  # no model's data file, so we have not changed it
            elif name in own:
                tensor = own[name]
                alike = (other[name] for other in weights if name in other)
                span = next(t for t in alike if t is tensor or _are_equal(t, tensor)).span
                entries.append(
                    entry
                    | {
                        "data_file": places[span.source.path],
                        "offset": str(span.offset),
                        "length": str(span.length),
                        "data_type": int(tensor.dtype),
                        "shape": list(tensor.shape.numpy()),
                    }
                )
        section[_SHARED] = entries
    return config


def without_layout(config: Config) -> Config:
    """A config less what it says of data files, which is all that we ever change in one."""
    section = config.pop(_JS_SECTION, None) or {}
    if isinstance(section, dict):
        for part in (section, *_objects_in(section.get("device_config"))):
            part.pop(_JS_COUNT, None)
    return without_offsets(config) | {_JS_SECTION: section}


def _are_equal(a: FileTensor, b: FileTensor) -> bool:
    return (a.dtype, a.shape) == (b.dtype, b.shape) and same_bytes(a.chunks(), b.chunks())


def _sharing_sections(config: Config) -> list[Config]:
    sections = _objects_in(config.get("model"))
    return [s for s in sections if s.get(_SHARED) and isinstance(s.get("filename"), str)]


def _objects_in(parent: object) -> list[Config]:
    children = list(parent.values()) if isinstance(parent, dict) else parent
    return [c for c in children if isinstance(c, dict)] if isinstance(children, list) else []
