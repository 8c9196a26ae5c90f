"""Replacing a model and its data file so that a crash leaves all of the old or all of the new.

A data file is named after its content. So the new one can be put beside the old one, and the
single rename of the model file is the moment at which one model becomes the other.
"""

from __future__ import annotations

import filecmp
import os
import re
import stat
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from onnx_preflight.storage.tensors import hold_sources
from onnx_preflight.storage.writing.destinations import check_replaceable, is_one_of, write_errors
from onnx_preflight.storage.writing.locks import exclusive_folder
from onnx_preflight.storage.writing.neighbours import data_files_of, used_by_others

_CHECKSUM_SUFFIX = re.compile(r"\.[0-9a-f]{8}\.data")
_MAX_STEM = 255 - len(".01234567.data")  # bytes; file systems allow names of 255
_READ_ONLY_BLOCKS = sys.platform == "win32"


class Stage:
    """A hidden folder beside the output, in which the new files are made and verified.

    Attributes:
        output: Where the model file is published.
        model: Where the new model file is to be written.
        data: The new data file, once `adopt_data` has named one.
    """

    def __init__(self, output: Path, folder: Path, keep: Sequence[Path]) -> None:
        self.output = output
        self._stem = _shortened(output.name)
        self._keep = keep
        self.model = folder / output.name
        self.data: Path | None = None
        # Once the model file is replaced, nothing else names the old one's data files. So they
        # are noted first, for the next run to delete if this one is killed in between.
        self._retired_note = self.scratch("retired")
        self._retired = _read_names(self._retired_note)
        self._delete_leftovers()

    @property
    def files(self) -> list[Path]:
        """The new model file, then its data file if it has one."""
        return [self.model] if self.data is None else [self.model, self.data]

    def scratch(self, suffix: str) -> Path:
        """A path in the stage for a file on the way."""
        return self.model.with_name(f"{self._stem}.{suffix}")

    def destination(self, staged: Path) -> Path:
        """Where a staged file is published."""
        return self.output.with_name(staged.name)

    def adopt_data(self, file: Path, checksum: int) -> str:
        """Give a finished data file its name, and return that."""
        while True:
            self.data = self.scratch(f"{checksum:08x}.data")
            if not self._would_harm_another_model(file, self.destination(self.data)):
                return file.rename(self.data).name
            checksum = (checksum + 1) % 2**32

    def obsolete_files(self) -> list[Path]:
        """The data files that `publish` will delete.

        Only files named after the output count: any other may serve a model that we cannot see.
        Of those, a name with a checksum is ours. Any other must be one that the old model used.
        """
        candidates = self._named_after_output()
        obsolete = {name for name in candidates if self._has_checksum_name(name)}
        if others := candidates - obsolete:
            obsolete |= others & (data_files_of(self.output) | self._retired)
        obsolete -= self._still_needed(obsolete)
        return [self.output.with_name(name) for name in sorted(obsolete)]

    def publish(self, obsolete: list[Path]) -> None:
        """Put the new files in place and delete the obsolete ones, or else change nothing."""
        for path in (*obsolete, *map(self.destination, self.files)):
            hold_sources(path)
        _write_names(self._retired_note, [path.name for path in obsolete])
        for file in self.files:
            self._make_ready(file)

        added = []
        if self.data is not None and not self.destination(self.data).exists():
            added.append(self.destination(self.data))
        try:
            with _replaceable([self.destination(file) for file in self.files]):
                for file in reversed(self.files):  # the model file last
                    os.replace(file, self.destination(file))
                    _sync_folder(self.output.parent)
        finally:
            # Ask the disk: an interrupt may have come just after the rename.
            published = not self.model.exists()
            _delete(obsolete if published else added)

    def _delete_leftovers(self) -> None:
        """Delete what a killed run has staged."""
        for path in self.model.parent.iterdir():
            if self._is_named_after_output(path.name) and path != self._retired_note:
                with _replaceable([path]):
                    path.unlink()

    def _still_needed(self, names: set[str]) -> set[str]:
        """Those of the files beside the output that the input or another model uses."""
        kept = {name for name in names if is_one_of(self.output.with_name(name), self._keep)}
        return kept | used_by_others(names - kept, self.output)

    def _is_named_after_output(self, name: str) -> bool:
        return name.startswith((self.output.name, self._stem))

    def _would_harm_another_model(self, file: Path, destination: Path) -> bool:
        if not destination.exists() or not self._still_needed({destination.name}):
            return False
        return not filecmp.cmp(destination, file, shallow=False)

    def _named_after_output(self) -> set[str]:
        """Files such as `model.onnx_data` and `model.data`, apart from those being published."""
        names = {
            name
            for name in os.listdir(self.output.parent)
            if self._is_named_after_output(name) or name == f"{self.output.stem}.data"
        }
        return names - {file.name for file in self.files}

    def _has_checksum_name(self, name: str) -> bool:
        return _CHECKSUM_SUFFIX.fullmatch(name.removeprefix(self._stem)) is not None

    def _make_ready(self, file: Path) -> None:
        """Sync a new file, and give it the old model's mode, so that a private one stays so."""
        with file.open("r+b") as opened:
            os.fsync(opened.fileno())
        if self.output.is_file() and not self.output.is_symlink():
            mode = self.output.stat().st_mode
            # On Windows a read-only file could not be cleared from the stage after a failure.
            _set_mode(file, mode | stat.S_IWUSR if _READ_ONLY_BLOCKS else mode)


@contextmanager
def staging(output: Path, keep: Sequence[Path] = ()) -> Iterator[Stage]:
    """A stage for `output`. Whatever is not published is gone afterwards, new folders included.

    Args:
        keep: Data files that are neither deleted nor changed, although named after the output.
    """
    with ExitStack() as cleanup:
        with write_errors(output):
            check_replaceable(output)
            missing = [parent for parent in output.parents if not parent.exists()]
            for parent in reversed(missing):
                parent.mkdir(exist_ok=True)
                cleanup.callback(_remove_if_empty, parent)
            folder = output.with_name(f".{_shortened(output.name)}.staging")
            cleanup.enter_context(exclusive_folder(folder))
            stage = Stage(output, folder, keep)
        yield stage


def _shortened(name: str) -> str:
    """A name with room for our suffixes. A long one is cut, and stays distinct by a checksum."""
    encoded = os.fsencode(name)
    if len(encoded) <= _MAX_STEM:
        return name
    mark = f"~{zlib.crc32(encoded):08x}"
    return encoded[: _MAX_STEM - len(mark)].decode(errors="ignore") + mark


@contextmanager
def _replaceable(paths: list[Path]) -> Iterator[None]:
    """Lift the read-only flag for the block, where it forbids replacing and deleting a file."""
    with ExitStack() as restore:
        for path in paths if _READ_ONLY_BLOCKS else ():
            with suppress(FileNotFoundError):
                mode = path.lstat().st_mode
                if stat.S_ISREG(mode) and not mode & stat.S_IWUSR:
                    path.chmod(mode | stat.S_IWUSR)
                    restore.callback(_set_mode, path, mode)
        yield


def _set_mode(path: Path, mode: int) -> None:
    with suppress(OSError):  # it is gone, or the file system has no modes
        path.chmod(stat.S_IMODE(mode))


def _read_names(note: Path) -> set[str]:
    if not note.exists():
        return set()
    return {os.fsdecode(name) for name in note.read_bytes().split(b"\0")}


def _write_names(note: Path, names: list[str]) -> None:
    note.write_bytes(b"\0".join(os.fsencode(name) for name in names))


def _delete(paths: list[Path]) -> None:
    for path in paths:
        # On Windows a reader may have it open; the next run tries again.
        with suppress(OSError), _replaceable([path]):
            path.unlink()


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
