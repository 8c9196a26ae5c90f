"""Where a model may keep its external data, and whether the data is there."""

from __future__ import annotations

import os
import posixpath
import stat
from pathlib import Path, PureWindowsPath

import onnx

from onnx_preflight.errors import InputError
from onnx_preflight.storage.sources import Source, Span

_WAY_OUT = "data files must lie in the model's folder"


def check_relative(location: str, tensor: str) -> None:
    """Refuse a location that leaves the model's folder on any system."""
    if not location or "\0" in location:
        raise InputError(f"tensor {tensor} is external but names no data file; export it again")
    if PureWindowsPath(location).anchor:
        raise InputError(f"the data location {location} of tensor {tensor} is absolute; {_WAY_OUT}")
    if posixpath.normpath(location.replace("\\", "/")).split("/")[0] == "..":
        raise InputError(
            f"the data location {location} of tensor {tensor} climbs out of the folder; {_WAY_OUT}"
        )


def external_entries(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


class DataFiles:
    """The data files of one model file."""

    def __init__(self, model: Path) -> None:
        self._model = model
        self.opened: dict[str, Source] = {}

    def span(self, tensor: onnx.TensorProto, nbytes: int) -> Span:
        """Where an external tensor's bytes are. With no stated length, that is `nbytes` of them."""
        entries = external_entries(tensor)
        location = entries.get("location", "")
        if location not in self.opened:
            check_relative(location, tensor.name)
            self.opened[location] = self._open(location)
        source = self.opened[location]
        numbers = [entries.get(key) or "0" for key in ("offset", "length")]
        if not all(text.isdecimal() and len(text) < 20 for text in numbers):
            raise InputError(
                f"tensor {tensor.name} has an invalid offset or length in {location}; "
                "export the model again"
            )
        offset, length = int(numbers[0]), int(numbers[1]) or nbytes
        if offset + length > source.size:
            raise InputError(
                f"the data file {location} is too short: tensor {tensor.name} ends at byte "
                f"{offset + length:,} of {source.size:,}; {_way_to_refill(source)}"
            )
        return Span(source, offset, length, external=True)

    def _open(self, location: str) -> Source:
        path = self._model.parent / location
        try:
            if not stat.S_ISREG(path.stat().st_mode):
                raise InputError(f"the data location {location} is not a file")
            if not self._belongs(path):
                raise InputError(
                    f"the data file {location} is a link that leads outside the folder; {_WAY_OUT}"
                )
            source = Source(path)
            source.read(0, 0)
        except FileNotFoundError:
            raise InputError(
                f"the data file {location} is missing; put it in the model's folder"
            ) from None
        except OSError as error:
            raise InputError(f"cannot read the data file {location}: {error.strerror}") from None
        return source

    def _belongs(self, path: Path) -> bool:
        # The Hugging Face cache links a model and its data into one folder of blobs.
        homes = (self._model.parent.resolve(), self._model.resolve().parent)
        if any(path.resolve().is_relative_to(home) for home in homes):
            return True
        linked = path.is_symlink() and self._model.is_symlink()
        return linked and _linked_folder(path) == _linked_folder(self._model)


def _linked_folder(link: Path) -> Path:
    return (link.parent / os.readlink(link)).parent.resolve()


def _way_to_refill(source: Source) -> str:
    if source.read(0, min(source.size, 24)).startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, so run `git lfs pull`"
    return "download or copy it again"
