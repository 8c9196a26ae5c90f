"""The files that users keep samples in. Nothing here unpickles."""

from __future__ import annotations

import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from onnx_preflight import storage
from onnx_preflight.errors import InputError
from onnx_preflight.graph import callable_inputs
from onnx_preflight.runtime import Feed
from onnx_preflight.verification.inputs.fitting import describe_inputs, is_sequence

UNNAMED = "arr_0"  # what np.savez calls an array without a name

_ELEMENT = re.compile(r"(.*)\[(\d*)\]", re.DOTALL)  # `name[2]`; `name[]` is an empty sequence


def save_feed(feed: Feed, path: str | os.PathLike[str]) -> None:
    """Write a .npz file that `read_samples` turns back into the same feed."""
    arrays = {}
    for name, value in feed.items():
        if isinstance(value, list):
            elements = {f"{name}[{index}]": element for index, element in enumerate(value)}
            arrays.update(elements or {f"{name}[]": np.zeros(0)})
        elif value is not None:
            arrays[name] = value
    with storage.ARRAYS.writing(path) as new, zipfile.ZipFile(new, "w") as archive:
        for name, array in arrays.items():  # np.savez reserves some names
            if array.dtype.isbuiltin == 2:  # bf16 and the like
                array = array.view(f"V{array.itemsize}")
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, array.astype(str) if array.dtype == object else array, False)


def sample_paths(path: Path, required: Sequence[str]) -> list[Path]:
    """The files or folders at a path that each hold one sample, for these inputs."""
    if not os.path.exists(path):
        raise InputError(f"the inputs {path} do not exist")
    if not path.is_dir() or any(path.glob("input_*.pb")):
        return [path]
    data_sets = [child for child in path.glob("test_data_set_*") if child.is_dir()]
    if found := _files(path, ".npz") + data_sets:
        return _in_order(found)
    if not (arrays := _files(path, ".npy")):
        raise InputError(
            f"the folder {path} holds no .npz or .npy file and no test_data_set_* folder"
        )
    return [path] if len(required) > 1 else _in_order(arrays)


def _files(folder: Path, suffix: str) -> list[Path]:
    files = (child for child in folder.iterdir() if child.suffix.lower() == suffix)
    return [file for file in files if not file.name.startswith("._")]  # macOS's metadata


def _in_order(paths: list[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: (len(path.name), path.name))


def read_arrays(path: Path, model: ir.Model) -> dict[str, Any]:
    """One sample's arrays by name. Among several, one that is no input is None, and not read."""
    try:
        if not path.is_dir():
            return _read_file(path, model)
        if any(path.glob("input_*.pb")):
            return dict(_read_protos(path, model))
        names = {value.name for value in model.graph.inputs}
        files = _files(path, ".npy")
        return {f.stem: np.load(f, allow_pickle=False) if f.stem in names else None for f in files}
    except InputError:
        raise
    except (
        *(OSError, EOFError, ValueError, TypeError, KeyError, MemoryError),
        *(DecodeError, zipfile.BadZipFile, zlib.error),
    ) as error:
        if "allow_pickle" in str(error):
            raise InputError(
                f"{path} holds Python objects, which are never unpickled; save plain arrays, "
                "one file for each sample, with text as dtype str"
            ) from None
        raise InputError(f"cannot read the inputs {path}: {error}") from None


def _read_file(path: Path, model: ir.Model) -> dict[str, Any]:
    with path.open("rb") as file:
        start = file.read(6)
        file.seek(0)
        if start == np.lib.format.MAGIC_PREFIX:
            return {UNNAMED: np.load(file, allow_pickle=False)}
        if not start.startswith(b"PK"):
            raise InputError(
                f"{path} is not a .npz or .npy file; write one with np.savez(path, name=array)"
            )
        with np.load(file, allow_pickle=False) as archive:
            if not all(name.endswith(".npy") for name in archive.zip.namelist()):
                raise InputError(
                    f"{path} is an archive of something other than arrays, as torch.save writes; "
                    "write a sample with np.savez(path, name=array)"
                )
            return _read_archive(archive, model)


def _read_archive(archive: np.lib.npyio.NpzFile, model: ir.Model) -> dict[str, Any]:
    names = {value.name for value in model.graph.inputs}
    sequences = {value.name for value in model.graph.inputs if is_sequence(value)}
    found: dict[str, Any] = {}
    for key in sorted(archive.files, key=lambda key: (len(key), key)):
        match = _ELEMENT.fullmatch(key)
        if match and match[1] in sequences:
            found.setdefault(match[1], []).extend([archive[key]] if match[2] else [])
        else:
            found[key] = archive[key] if key in names or len(archive.files) == 1 else None
    return found


def _read_protos(folder: Path, model: ir.Model) -> Iterator[tuple[str, Any]]:
    """An ONNX test data set. A file without a name belongs to the input at its position."""
    ports = sorted(callable_inputs(model), key=lambda value: value.is_initializer())
    files = _in_order(list(folder.glob("input_*.pb")))
    if len(files) > len(ports):
        raise InputError(f"{folder} has {len(files)} inputs; {describe_inputs(model)}")
    for file, port in zip(files, ports):
        data, helper = file.read_bytes(), onnx.numpy_helper
        if isinstance(port.type, ir.OptionalType):
            optional = onnx.OptionalProto.FromString(data)
            yield optional.name or str(port.name), helper.to_optional(optional)
        elif is_sequence(port):
            sequence = onnx.SequenceProto.FromString(data)
            yield sequence.name or str(port.name), helper.to_list(sequence)
        else:
            tensor = onnx.TensorProto.FromString(data)
            yield tensor.name or str(port.name), helper.to_array(tensor, str(folder))
