"""Where a model may keep its external data, and whether the data is there."""

from __future__ import annotations

import os
import stat
from pathlib import Path

import onnx

from onnx_preflight.errors import InputError
from onnx_preflight.storage.protos import EXPORT_AGAIN, check_location, external_entries
from onnx_preflight.storage.tensors import ByteRange, SourceFile

_GIT_LFS_POINTER = b"version https://git-lfs"
_MAX_DIGITS = 19  # of an int64


class DataFiles:
    """The data files of one model file."""

    def __init__(self, model: Path) -> None:
        self._model = model
        self._by_location: dict[str, SourceFile] = {}

    @property
    def total_size(self) -> int:
        """The bytes of the files seen so far. A file with several names counts once."""
        sizes = {source.path: source.size for source in self._by_location.values()}
        return sum(sizes.values())

    @property
    def locations(self) -> list[str]:
        """The files seen so far, as the model names them."""
        return list(self._by_location)

    @property
    def paths(self) -> list[Path]:
        """The files seen so far, as the model reaches them."""
        return [self._model.absolute().parent / location for location in self._by_location]

    def span(self, tensor: onnx.TensorProto, nbytes: int) -> ByteRange:
        """Where an external tensor's bytes are. With no stated length, that is `nbytes` of them."""
        entries = external_entries(tensor)
        location = entries.get("location", "")
        if location not in self._by_location:
            check_location(location, tensor.name)
            self._by_location[location] = self._open(location)
        source = self._by_location[location]

        def number(key: str) -> int:
            text = entries.get(key) or "0"
            if not text.isdecimal() or len(text) > _MAX_DIGITS:
                raise InputError(
                    f"tensor {tensor.name} has an invalid offset or length in {location}; "
                    f"{EXPORT_AGAIN}"
                )
            return int(text)

        offset = number("offset")
        length = number("length") or nbytes
        if offset + length > source.size:
            raise InputError(
                f"the data file {location} is too short: tensor {tensor.name} ends at byte "
                f"{offset + length:,} of {source.size:,}; {_advice_for_short_file(source)}"
            )
        return ByteRange(source, offset, length, external=True)

    def _open(self, location: str) -> SourceFile:
        path = self._model.parent / location
        try:
            if not stat.S_ISREG(path.stat().st_mode):
                raise InputError(f"the data location {location} is not a file")
            if not self._is_beside_the_model(path):
                raise InputError(
                    f"the data file {location} is a link that leads outside the folder; "
                    "data files must lie in the model's folder"
                )
            source = SourceFile(path)
            source.read(0, 0)  # fails now, and not while saving, if we may not read it
        except FileNotFoundError:
            raise InputError(
                f"the data file {location} is missing; put it in the model's folder"
            ) from None
        except OSError as error:
            raise InputError(f"cannot read the data file {location}: {error.strerror}") from None
        return source

    def _is_beside_the_model(self, path: Path) -> bool:
        """Whether a data file, with links followed, is where the model or its target is."""
        folders = (self._model.parent.resolve(), self._model.resolve().parent)
        if any(path.resolve().is_relative_to(folder) for folder in folders):
            return True
        # The Hugging Face cache links a model and its data into one folder of blobs, and each
        # blob may be a link in turn.
        both_are_links = path.is_symlink() and self._model.is_symlink()
        return both_are_links and _linked_folder(path) == _linked_folder(self._model)


def _linked_folder(link: Path) -> Path:
    return (link.parent / os.readlink(link)).parent.resolve()


def _advice_for_short_file(source: SourceFile) -> str:
    head = source.read(0, min(source.size, len(_GIT_LFS_POINTER)))
    if head == _GIT_LFS_POINTER:
        return "it is a Git LFS pointer, so run `git lfs pull`"
    return "download or copy it again"
