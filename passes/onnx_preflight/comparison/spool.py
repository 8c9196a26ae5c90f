"""Keep results on disk until they are compared."""

from __future__ import annotations

import os
import pickle
import tempfile
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from onnx_preflight.runtime import using_scratch


class Spool:
    """A dict whose values are in a file. The file has no name, so only we can write to it."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._offsets: dict[Hashable, int] = {}
        self.size = 0

    def __setitem__(self, key: Hashable, data: object) -> None:
        with using_scratch():
            self._offsets[key] = self._file.seek(0, os.SEEK_END)
            pickle.dump(data, self._file, protocol=5)
            self._file.flush()
        self.size = self._file.tell()

    def __getitem__(self, key: Hashable) -> Any:
        self._file.seek(self._offsets[key])
        return pickle.load(self._file)


@contextmanager
def spooling(folder: Path) -> Iterator[Spool]:
    with tempfile.TemporaryFile(dir=folder) as file:
        yield Spool(file)
