"""Files that are no model: a failing input, a chart, a tokenizer."""

from __future__ import annotations

import filecmp
import os
import re
import shutil
import stat
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from onnx_preflight.errors import InputError
from onnx_preflight.storage.writing.destinations import check_replaceable, write_errors
from onnx_preflight.storage.writing.stage import staging

_PICTURE_START = re.compile(rb"\x89PNG|%PDF|<\?xml|<svg")


@dataclass(frozen=True)
class SideFile:
    """A kind of file. One replaces only another of its kind, so a slip never costs a model."""

    description: str
    recognizes: Callable[[Path], bool]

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
            stage.publish(obsolete=[])


def copy_file(source: Path, path: Path) -> None:
    """Replace `path` whole by a file with the content of `source`, which may be a link."""
    if not os.access(source, os.R_OK):
        raise InputError(f"cannot copy {source}: it may not be read")
    with write_errors(path):
        if path.is_file() and not path.is_symlink() and filecmp.cmp(source, path, shallow=False):
            return
        with staging(path) as stage:
            shutil.copyfile(source, stage.model)
            stage.model.chmod(source.stat().st_mode & 0o777 | stat.S_IWUSR)
            stage.publish(obsolete=[])


def _holds_arrays(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return all(name.endswith(".npy") for name in archive.namelist())
    except zipfile.BadZipFile:
        return False


def _is_picture(path: Path) -> bool:
    with path.open("rb") as file:
        return _PICTURE_START.match(file.read(8)) is not None


ARRAYS = SideFile("a .npz file", _holds_arrays)
PICTURE = SideFile("a picture", _is_picture)
