"""Files that are no model: a failing input, a chart, a report."""

from __future__ import annotations

import os
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from onnx_preflight.errors import InputError
from onnx_preflight.storage.access import PRIVATE_FILE, Access
from onnx_preflight.storage.writing.destinations import check_replaceable, write_errors
from onnx_preflight.storage.writing.stage import staging

_PICTURE_START = re.compile(rb"\x89PNG|%PDF|<\?xml|<svg")


@dataclass(frozen=True)
class SideFile:
    """A kind of file. One replaces only another of its kind, so a typo never costs a model."""

    description: str
    recognizes: Callable[[Path], bool]
    is_private: bool = False

    def check(self, path: str | os.PathLike[str]) -> None:
        """Raise an InputError if `writing` would refuse the path."""
        file = Path(path)
        with write_errors(file):
            check_replaceable(file)
            if file.exists() and file.stat().st_size and not self.recognizes(file):
                raise InputError(
                    f"cannot write {file}: it exists and is not {self.description}; pick a new name"
                )

    @contextmanager
    def writing(self, path: str | os.PathLike[str]) -> Iterator[Path]:
        """A path for the block to write to, which then replaces `path` whole."""
        self.check(path)
        with staging(Path(path)) as stage, write_errors(stage.output):
            yield stage.model
            stage.publish(obsolete=[], sources=[Access(PRIVATE_FILE)] if self.is_private else [])


def _holds_arrays(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return all(name.endswith(".npy") for name in archive.namelist())
    except zipfile.BadZipFile:
        return False


def _is_picture(path: Path) -> bool:
    with path.open("rb") as file:
        return _PICTURE_START.match(file.read(8)) is not None


def _is_page(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(256).lstrip().lower().startswith((b"<!doctype html", b"<html"))


ARRAYS = SideFile("a .npz file", _holds_arrays, is_private=True)  # it may repeat a private sample
PICTURE = SideFile("a picture", _is_picture)
PAGE = SideFile("an HTML page", _is_page)
