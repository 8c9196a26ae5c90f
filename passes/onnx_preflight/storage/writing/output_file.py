"""A file that is written in chunks, and the progress of writing."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import IO

from onnx_preflight.storage.tensors import Chunk
from onnx_preflight.storage.writing.placement import PAGE

Progress = Callable[[int, int], None]  # bytes written, of how many

_FLUSH_EVERY = 1 << 24  # bytes


class Meter:
    """Reports progress through all the files of one model."""

    def __init__(self, progress: Progress | None, total: int) -> None:
        self._progress = progress
        self._total = total
        self._done = 0

    def advance(self, count: int) -> None:
        # The total counts weights only, and not padding or the graph.
        self._done = min(self._done + count, self._total)
        if self._progress is not None:
            self._progress(self._done, self._total)

    def finish(self) -> None:
        self.advance(self._total)


class OutputFile:
    """A file being written."""

    def __init__(self, file: IO[bytes], meter: Meter) -> None:
        self._file = file
        self._meter = meter
        self._position = 0
        self._flushed = 0

    def write(self, chunks: Iterable[Chunk]) -> None:
        for chunk in chunks:
            self._position += self._file.write(chunk)
            if self._position - self._flushed >= _FLUSH_EVERY:
                self._start_flush()

    def write_aligned(self, chunks: Iterable[Chunk]) -> int:
        """Write from the next page on, where a runtime can map it, and return that offset."""
        padding = -self._position % PAGE
        self.write([bytes(padding)])
        offset = self._position
        self.write(chunks)
        return offset

    def _start_flush(self) -> None:
        count = self._position - self._flushed
        if hasattr(os, "posix_fadvise"):  # sets the disk to work now, and not at the final sync
            os.posix_fadvise(self._file.fileno(), self._flushed, count, os.POSIX_FADV_DONTNEED)
        self._flushed = self._position
        self._meter.advance(count)
