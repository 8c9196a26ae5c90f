"""Inputs for one run, and the files that users keep them in. Nothing here unpickles."""

from __future__ import annotations

import os
import re
import zipfile
import zlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from onnx_preflight import storage
from onnx_preflight.dims import input_axes
from onnx_preflight.errors import InputError
from onnx_preflight.graph import callable_inputs
from onnx_preflight.runtime import Feed

_One = str | os.PathLike[str] | Mapping[str, Any]
Inputs = _One | Iterable[_One] | None

_ELEMENT = re.compile(r"(.*)\[(\d*)\]", re.DOTALL)  # `name[2]`; `name[]` is an empty sequence


@dataclass(frozen=True, eq=False)
class Sample:
    """One input to both models. `feed` makes or reads it anew, so that none stays in memory."""

    dims: dict[str, int]
    feed: Callable[[], Feed]
    origin: str | None = None  # set for the user's own
    resized: Callable[[dict[str, int]], Sample] | None = None  # set for generated ones
    cost: float = 0.0  # the seconds that the original takes on it, as estimated without a clock

    def agrees_with(self, sizes: Mapping[str, int]) -> bool:
        """Whether those of these dims that the sample has are of these sizes."""
        return all(self.dims.get(name, size) == size for name, size in sizes.items())


def is_sequence(value: ir.Value) -> bool:
    kind = value.type.elem_type if isinstance(value.type, ir.OptionalType) else value.type
    return isinstance(kind, ir.SequenceType)


def read_samples(inputs: Inputs, model: ir.Model, optional: Container[str] = ()) -> list[Sample]:
    """The user's samples, each checked against the model's inputs. They may lack `optional`."""
    given = [inputs] if isinstance(inputs, str | os.PathLike | Mapping) else inputs or ()
    readers: list[tuple[str, Callable[[], Mapping[str, Any]]]] = []
    for index, entry in enumerate(given):
        if isinstance(entry, Mapping):
            readers.append((f"inputs[{index}]", partial(dict, entry)))
        elif isinstance(entry, str | os.PathLike):
            readers += [(str(p), partial(_read, p, model)) for p in _sample_paths(Path(entry))]
        else:
            raise InputError("inputs must be paths, or dicts from input names to arrays")
    feeds = [(origin, partial(_checked, origin, read, model, optional)) for origin, read in readers]
    return [Sample(_sizes(feed(), model), feed, origin) for origin, feed in feeds]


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


def _sample_paths(path: Path) -> list[Path]:
    if not os.path.exists(path):
        raise InputError(f"the inputs {path} do not exist")
    if not path.is_dir() or any(path.glob("input_*.pb")):
        return [path]
    found = [
        child
        for child in path.iterdir()
        if (child.suffix.lower() == ".npz" and not child.name.startswith("._"))
        or (child.is_dir() and child.name.startswith("test_data_set_"))
    ]
    if not found:
        raise InputError(f"the folder {path} holds no .npz file and no test_data_set_* folder")
    return sorted(found, key=lambda child: (len(child.name), child.name))


def _read(path: Path, model: ir.Model) -> dict[str, Any]:
    try:
        return dict(_read_protos(path, model)) if path.is_dir() else _read_npz(path, model)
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


def _read_npz(path: Path, model: ir.Model) -> dict[str, Any]:
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            raise InputError(
                f"{path} is not a .npz file; write one with np.savez(path, name=array)"
            )
        file.seek(0)
        with np.load(file, allow_pickle=False) as archive:
            arrays = {key: archive[key] for key in archive.files}
    sequences = {value.name for value in model.graph.inputs if is_sequence(value)}
    found: dict[str, Any] = {}
    for key in sorted(arrays, key=lambda key: (len(key), key)):
        match = _ELEMENT.fullmatch(key)
        if match and match[1] in sequences:
            found.setdefault(match[1], []).extend([arrays[key]] if match[2] else [])
        else:
            found[key] = arrays[key]
    return found


def _read_protos(folder: Path, model: ir.Model) -> Iterator[tuple[str, Any]]:
    """An ONNX test data set. A file without a name belongs to the input at its position."""
    ports = sorted(callable_inputs(model), key=lambda value: value.is_initializer())
    files = sorted(folder.glob("input_*.pb"), key=lambda file: (len(file.name), file.name))
    if len(files) > len(ports):
        raise InputError(f"{folder} has {len(files)} inputs; {_expected(model)}")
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


def _checked(
    origin: str, read: Callable[[], Mapping[str, Any]], model: ir.Model, optional: Container[str]
) -> Feed:
    ports, given = {str(value.name): value for value in callable_inputs(model)}, read()
    for name in given:
        if name not in ports:
            raise InputError(f"{origin} has {name}, which is not an input; {_expected(model)}")
    feed: Feed = {}
    for name, port in ports.items():
        value = given.get(name)
        if value is not None and is_sequence(port):
            if isinstance(value, np.ndarray) and value.ndim == 0:
                raise InputError(f"{origin}: {name} is a scalar; expected {_describe(port)}")
            feed[name] = [_array(origin, element, port) for element in value]
        elif value is not None:
            feed[name] = _array(origin, value, port)
        elif isinstance(port.type, ir.OptionalType):
            feed[name] = None
        elif not port.is_initializer() and name not in optional:
            raise InputError(f"{origin} lacks the input {name}; {_expected(model)}")
    return feed


def _array(origin: str, given: Any, port: ir.Value) -> NDArray[Any]:
    wanted = port.dtype.numpy() if port.dtype else None
    try:
        array = np.asarray(given, order="C")
    except ValueError:
        raise InputError(f"{origin}: {port.name} is ragged; expected {_describe(port)}") from None
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if wanted is not None and array.dtype != wanted:
        if array.dtype.kind in "US" and wanted.kind == "O":
            array = (np.char.decode(array) if array.dtype.kind == "S" else array).astype(object)
        elif wanted.isbuiltin == 2 and array.dtype == f"V{wanted.itemsize}":
            array = array.view(wanted)  # what np.savez makes of bf16
        elif (wanted.isbuiltin == 2 and array.dtype == np.float32) or (
            not hasattr(given, "dtype") and np.can_cast(array.dtype, wanted, "same_kind")
        ):
            array = array.astype(wanted)
    axes = input_axes(port)
    fits = not axes or (  # the runtime takes any shape where a scalar is declared
        len(axes) == array.ndim
        and all(isinstance(axis, str) or axis == size for axis, size in zip(axes, array.shape))
    )
    if not fits or (wanted is not None and array.dtype != wanted):
        rank = f" (rank {array.ndim}, not {len(axes)})" if axes and len(axes) != array.ndim else ""
        raise InputError(
            f"{origin}: {port.name} is {array.dtype}{list(array.shape)}{rank}; "
            f"expected {_describe(port)}"
        )
    return array


def _describe(port: ir.Value) -> str:
    axes = input_axes(port)
    dtype = "string" if port.dtype == ir.DataType.STRING else port.dtype and port.dtype.numpy()
    text = f"{dtype}" + ("" if axes is None else f"[{', '.join(map(str, axes))}]")
    return f"a sequence of {text}" if is_sequence(port) else text


def _expected(model: ir.Model) -> str:
    ports = [value for value in callable_inputs(model) if not value.is_initializer()]
    return "expected " + (", ".join(f"{v.name}: {_describe(v)}" for v in ports) or "no inputs")


def _sizes(feed: Feed, model: ir.Model) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for port in model.graph.inputs:
        if isinstance(array := feed.get(str(port.name)), np.ndarray):
            for axis, size in zip(input_axes(port) or (), array.shape):
                if isinstance(axis, str):
                    sizes.setdefault(axis, size)
    return sizes
