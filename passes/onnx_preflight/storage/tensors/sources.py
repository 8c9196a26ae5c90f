"""The files that loaded weights stay in."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from onnx_preflight.errors import InputError

CHUNK = 1 << 19  # a chunk and its cast stay in the CPU's cache

# The sources of all loaded models, so that `save` can keep them readable when it replaces a file.
_live: weakref.WeakSet[SourceFile] = weakref.WeakSet()
_live_lock = threading.Lock()  # a set must not grow while another thread lists it
_seek_lock = threading.Lock()  # a held file has one position for all threads


class SourceFile:
    """A file as it was at load. It is opened for each read: a model may have thousands."""

    def __init__(self, path: Path) -> None:
        self.path = Path(os.path.realpath(path))
        status = self.path.stat()
        self.size = status.st_size
        self._version = _version_of(status)
        self._held: IO[bytes] | None = None
        with _live_lock:
            _live.add(self)

    def read(self, offset: int, length: int) -> bytes:
        return self.read_each([offset], length)

    def read_each(self, offsets: Iterable[int], length: int) -> bytes:
        """So many bytes from each offset, one after the other."""
        pieces = []
        try:
            with self._open() if self._held is None else _borrowed(self._held) as file:
                for offset in offsets:
                    file.seek(offset)
                    pieces.append(file.read(length))
        except OSError as error:
            raise InputError(
                f"cannot read weights from {self.path}: {error.strerror}; "
                "keep a model's files in place until it is saved"
            ) from None
        if any(len(piece) != length for piece in pieces):
            raise InputError(f"{self.path} is too short for the weights it should hold")
        return b"".join(pieces)

    def hold(self) -> None:
        """Keep the content readable although the file is about to be replaced or deleted."""
        if self._held is not None:
            return
        try:
            file = self._open()
        except (InputError, FileNotFoundError):
            return  # already gone: a read will say so
        if sys.platform == "win32":  # where an open file cannot be replaced
            with file:
                self._held = tempfile.TemporaryFile()  # noqa: SIM115
                shutil.copyfileobj(file, self._held)
        else:
            self._held = file
        weakref.finalize(self, self._held.close)

    def _open(self) -> IO[bytes]:
        file = self.path.open("rb")
        if _version_of(os.fstat(file.fileno())) != self._version:
            file.close()
            raise InputError(f"{self.path} has changed since the model was loaded; load it again")
        return file

    def __deepcopy__(self, memo: object) -> SourceFile:
        return self  # a copy of a model reads the same file, and must be held with it


@contextmanager
def _borrowed(held: IO[bytes]) -> Iterator[IO[bytes]]:
    with _seek_lock:
        yield held


def _version_of(status: os.stat_result) -> tuple[int, int]:
    """What tells a file from an earlier one at the same path."""
    return status.st_size, status.st_mtime_ns


def hold_sources(path: Path) -> None:
    """Let every loaded model outlive this file."""
    real = Path(os.path.realpath(path))
    with _live_lock:
        sources = list(_live)
    for source in sources:
        if source.path == real:
            source.hold()


@dataclass(frozen=True)
class ByteRange:
    """Bytes in a file. `external` says that the file is a data file and not the model itself."""

    source: SourceFile
    offset: int
    length: int
    external: bool = False

    def read(self) -> bytes:
        return self.source.read(self.offset, self.length)

    def chunks(self) -> Iterator[bytes]:
        for start in range(0, self.length, CHUNK):
            yield self.source.read(self.offset + start, min(CHUNK, self.length - start))
