"""Replacing a model and its data file so that a crash leaves all of the old or all of the new.

A data file is named after its content. So the new one can be put beside the old one, and the
single rename of the model file is the moment at which one model becomes the other.
"""

from __future__ import annotations

import filecmp
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from onnx_preflight.errors import InputError
from onnx_preflight.storage.formats import starts_like_a_model
from onnx_preflight.storage.locking import exclusive_folder
from onnx_preflight.storage.neighbours import data_files_of, used_by_others
from onnx_preflight.storage.sources import hold_sources


class Stage:
    """A hidden folder beside the output, in which the new files are made and verified.

    Attributes:
        model: Where the new model file is to be written.
        data: The new data file, once `adopt_data` has named one.
    """

    def __init__(self, output: Path, folder: Path) -> None:
        self.output, self.model = output, folder / output.name
        self.data: Path | None = None
        # The old model's data files, noted in case we are killed before we have deleted them.
        self._note = self.scratch("retired")
        self._retired = set(self._note.read_bytes().split(b"\0")) if self._note.exists() else set()
        self.clear()

    def scratch(self, suffix: str) -> Path:
        return self.model.with_name(f"{self.model.name}.{suffix}")

    def clear(self) -> None:
        """Delete what has been staged, by this run or by a killed one."""
        self.data = None
        for path in self.model.parent.iterdir():
            if path.name.startswith(self.model.name) and path != self._note:
                path.unlink()

    def adopt_data(self, file: Path, checksum: int) -> str:
        """Give a finished data file its name."""
        while True:
            self.data = self.scratch(f"{checksum:08x}.data")
            taken = self.output.with_name(self.data.name)
            shared = taken.exists() and used_by_others({taken.name}, self.output)
            if not shared or filecmp.cmp(taken, file, shallow=False):
                return file.rename(self.data).name
            checksum = (checksum + 1) % 2**32

    def obsolete_files(self) -> list[Path]:
        """The data files that `publish` will delete."""
        name, folder = self.output.name, self.output.parent
        # Only files named after the output: any other may serve a model that we cannot see.
        kin = {
            e for e in os.listdir(folder) if e.startswith(name) or e == f"{self.output.stem}.data"
        }
        kin -= {name, self.data.name if self.data else ""}
        names = {e for e in kin if re.fullmatch(r"\.[0-9a-f]{8}\.data", e.removeprefix(name))}
        if kin - names:
            names |= kin & {*data_files_of(self.output), *map(os.fsdecode, self._retired)}
        return [folder / entry for entry in sorted(names - used_by_others(names, self.output))]

    def publish(self, obsolete: list[Path]) -> None:
        moves = [(new, self.output.with_name(new.name)) for new in (self.data, self.model) if new]
        for path in (*obsolete, *(target for _, target in moves)):
            hold_sources(path)
        self._note.write_bytes(b"\0".join(os.fsencode(path.name) for path in obsolete))
        for new, _ in moves:
            with new.open("r+b") as file:
                os.fsync(file.fileno())
            if self.output.is_file() and not self.output.is_symlink():
                with suppress(OSError):  # a private model stays private
                    shutil.copymode(self.output, new)
        added = [target for _, target in moves[:-1] if not target.exists()]
        try:
            for new, target in moves:
                os.replace(new, target)
                _sync_folder(target.parent)
        finally:
            for path in added if self.model.exists() else obsolete:
                with suppress(OSError):  # on Windows a reader may have it open; the next run tries
                    path.unlink()


@contextmanager
def staging(output: Path) -> Iterator[Stage]:
    """A stage for `output`. Whatever is not published is gone afterwards, new folders included."""
    with ExitStack() as cleanup:
        with write_errors(output):
            check_output(output)
            for folder in reversed([folder for folder in output.parents if not folder.exists()]):
                folder.mkdir(exist_ok=True)
                cleanup.callback(_remove_if_empty, folder)
            folder = output.with_name(f".{output.name}.staging")
            cleanup.enter_context(exclusive_folder(folder))
            stage = Stage(output, folder)
        yield stage


def check_output(output: Path) -> None:
    """Refuse a path that must not be replaced by a model."""
    if output.is_dir() or output.name in ("", ".."):
        raise InputError(f"cannot write {output}: it is a folder; give a file name")
    if not output.exists():
        return
    if not output.is_file():
        raise InputError(f"cannot write {output}: it is a pipe or a device; give a file name")
    if not starts_like_a_model(output) and used_by_others({output.name}, output):
        raise InputError(f"cannot write {output}: it is another model's data file; pick a new name")


@contextmanager
def write_errors(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"cannot write {output}: {error.strerror or error}; nothing was changed, "
            "so make room or pick another path"
        ) from None


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # Windows cannot open a folder, and some file systems cannot sync one
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
