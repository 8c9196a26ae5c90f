"""Replacing a model and its data files so that a crash leaves all of the old or all of the new.

The rename of the model file is the moment at which one model becomes the other, so the new data
files must be in place before it. Where the old model still needs their names, it is done twice:

1. The new data files get pending names, and a model file that uses those replaces the old one.
2. They get their own names too, and the real model file replaces that one.
"""

from __future__ import annotations

import os
import shutil
import stat
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from pathlib import Path

from onnx_preflight.errors import InputError
from onnx_preflight.storage.access import PRIVATE_FILE, Access, set_mode
from onnx_preflight.storage.locks import LOCK_FILE, exclusive_folder
from onnx_preflight.storage.tensors import hold_sources
from onnx_preflight.storage.writing import data_names
from onnx_preflight.storage.writing.destinations import check_replaceable, write_errors
from onnx_preflight.storage.writing.neighbours import data_files_of, on_the_way_to, used_by_others
from onnx_preflight.storage.writing.serializer import copy_with_locations

_READ_ONLY_BLOCKS = sys.platform == "win32"


class Stage:
    """A private folder beside the output, in which the new files are made and verified.

    Attributes:
        output: Where the model file is published.
        model: Where the new model file is to be written.
        data: Where the new data files are to be written, once `name_data_files` has named them.
    """

    def __init__(
        self, output: Path, folder: Path, keep: Sequence[Path], replaced: Sequence[Path]
    ) -> None:
        self.output = output
        self._keep = keep
        self._replaced = replaced
        self.model = folder / output.name
        self.data: list[Path] = []
        # The files beside the output that a run may leave unused are noted before it moves any.
        self._note = self.scratch("note")
        self._delete_leftovers()

    @property
    def files(self) -> list[Path]:
        """The new model file, then its data files."""
        return [self.model, *self.data]

    def scratch(self, suffix: str) -> Path:
        """A path in the stage for a file on the way."""
        return self.model.with_name(f".{data_names.shortened(self.output.name)}.{suffix}")

    def destination(self, staged: Path) -> Path:
        """Where a staged file is published."""
        return self.output.with_name(staged.name)

    def name_data_files(self, wanted: list[str], *, exactly: bool) -> None:
        """Use these names. If one is taken, use others, or with `exactly` raise an InputError."""
        _delete(self.data)
        if exactly:
            self._check_free(wanted)
        choices = chain([wanted], data_names.spare_names(self.output.name, len(wanted)))
        names = next(names for names in choices if not self._taken(names))
        self.data = [self.model.with_name(name) for name in names]

    def obsolete_files(self) -> list[Path]:
        """The data files that `publish` will delete.

        A name that only we give is enough. Any other must be one that the old model used, and that
        is named after the output or its data, or is the replaced input's: the rest may serve a
        model that we cannot see.
        """
        output, folder = self.output.name, self.output.parent
        present = set(os.listdir(folder)) - {file.name for file in self.files}
        related = on_the_way_to(self._replaced, present, folder) if self._replaced else set()
        prefixes = tuple(file.name + more for file in self.data[:1] for more in ("_", ".pending"))
        for name in present:
            if data_names.is_named_after(name, output) or name.startswith(prefixes):
                related.add(name)
        obsolete = {name for name in related if data_names.is_ours(name, output)}
        if related - obsolete:
            obsolete |= related & data_files_of(self.output)
        obsolete -= self._still_needed(obsolete)
        return [folder / name for name in sorted(obsolete)]

    def publish(self, obsolete: list[Path], sources: Sequence[Access] = ()) -> None:
        """Put the new files in place and delete the obsolete ones.

        Args:
            sources: The access to the files that the new ones were made from.
        """
        self._check_free([file.name for file in self.data])  # again: verification takes a while
        destinations = [self.destination(file) for file in self.files]
        for path in (*obsolete, *destinations):
            hold_sources(path)
        for file in self.files:
            self._make_ready(file, sources)

        data = destinations[1:]
        overwrites_data = self.output.exists() and any(map(os.path.lexists, data))
        pending = {file: self._pending_path(file) for file in self.data if overwrites_data}
        _write_names(self._note, [path.name for path in (*obsolete, *data, *pending.values())])
        try:
            with _replaceable(destinations):
                if pending:
                    self._publish_pending(pending, sources)
                self._move_in(is_pending=bool(pending))
        finally:
            self._delete_unused_noted_files()

    def _publish_pending(self, pending: dict[Path, Path], sources: Sequence[Access]) -> None:
        interim = self.scratch("interim")
        locations = {file.name: path.name for file, path in pending.items()}
        copy_with_locations(self.model, interim, locations)
        self._make_ready(interim, sources)
        for file, path in pending.items():
            # A hard link would be quicker, but the onnx package refuses a file with two names.
            path.touch(PRIVATE_FILE, exist_ok=False)
            shutil.copyfile(file, path)
            self._make_ready(path, sources)
        _sync_folder(self.output.parent)
        os.replace(interim, self.output)

    def _move_in(self, *, is_pending: bool) -> None:
        try:
            for file in reversed(self.files):  # the model file last
                if self.data:  # each rename must last if the next does
                    _sync_folder(self.output.parent)
                os.replace(file, self.destination(file))
            _sync_folder(self.output.parent)
        except OSError as error:
            if not is_pending:
                raise
            raise InputError(
                f"cannot finish writing {self.output}: {error.strerror or error}; it holds the "
                "whole new model, with its data in .pending files, so run the command again"
            ) from None

    def _pending_path(self, file: Path) -> Path:
        paths = map(self.output.with_name, data_names.pending_names(file.name))
        return next(path for path in paths if not os.path.lexists(path))

    def _delete_leftovers(self) -> None:
        """Delete what a killed run has left, beside the output and in the stage."""
        self._delete_unused_noted_files()
        _delete([path for path in self.model.parent.iterdir() if path.name != LOCK_FILE])

    def _delete_unused_noted_files(self) -> None:
        """Reads the output to see which are unused: an interrupt may have followed a rename."""
        names = _read_names(self._note) - {self.output.name}
        if not names:  # listing a large folder for each file that is copied would be slow
            return
        names &= set(os.listdir(self.output.parent))
        names -= data_files_of(self.output)
        _delete([self.output.with_name(name) for name in names - self._still_needed(names)])

    def _check_free(self, names: list[str]) -> None:
        if taken := self._taken(names):
            raise InputError(
                f"cannot write {self.output.with_name(min(taken))}: it exists, and is not the data "
                f"file of {self.output.name} alone; write to another folder, or pick another "
                "name with --data-file"
            )

    def _taken(self, names: list[str]) -> set[str]:
        """Those of the names at which a new data file would destroy more than an older one."""
        paths = [self.output.with_name(name) for name in names]
        taken = {path.name for path in paths if path.is_dir() or path.name == self.output.name}
        existing = {path.name for path in paths if os.path.lexists(path)}
        unusual = {name for name in existing if not data_names.is_usual_for(name, self.output.name)}
        if unusual:
            taken |= unusual - data_files_of(self.output)
        return taken | self._still_needed(existing)

    def _still_needed(self, names: set[str]) -> set[str]:
        """Those of the files beside the output that the input or another model uses."""
        kept = on_the_way_to(self._keep, names, self.output.parent)
        return kept | used_by_others(names - kept, self.output)

    def _make_ready(self, file: Path, sources: Sequence[Access]) -> None:
        """Sync a new file, and open it to those who may read its sources and the old output."""
        with file.open("r+b") as opened:
            os.fsync(opened.fileno())
        if self.output.is_file() and not self.output.is_symlink():
            mode = self.output.stat().st_mode
            sources = [*sources, *Access.of([self.output])]
        else:
            self._note.touch()  # to learn the mode that a new file gets here
            mode = self._note.stat().st_mode
        # On Windows a read-only file could not be cleared from the stage after a failure.
        set_mode(file, mode | stat.S_IWUSR if _READ_ONLY_BLOCKS else mode, within=sources)


@contextmanager
def staging(
    output: Path, keep: Sequence[Path] = (), replaced: Sequence[Path] = ()
) -> Iterator[Stage]:
    """A stage for `output`. Whatever is not published is gone afterwards, new folders included.

    Args:
        keep: Data files that are neither deleted nor changed, although named after the output.
        replaced: The input's data files, if the output is the input.
    """
    with ExitStack() as cleanup:
        with write_errors(output):
            check_replaceable(output)
            missing = [parent for parent in output.parents if not parent.exists()]
            for parent in reversed(missing):
                parent.mkdir(exist_ok=True)
                cleanup.callback(_remove_if_empty, parent)
            folder = output.with_name(f".{data_names.shortened(output.name)}.staging")
            cleanup.enter_context(exclusive_folder(folder))
            stage = Stage(output, folder, keep, replaced)
        yield stage


@contextmanager
def _replaceable(paths: list[Path]) -> Iterator[None]:
    """Lift the read-only flag for the block, where it forbids replacing and deleting a file."""
    with ExitStack() as restore:
        for path in paths if _READ_ONLY_BLOCKS else ():
            with suppress(FileNotFoundError):
                mode = path.lstat().st_mode
                if stat.S_ISREG(mode) and not mode & stat.S_IWUSR:
                    path.chmod(mode | stat.S_IWUSR)
                    restore.callback(set_mode, path, mode)
        yield


def _read_names(note: Path) -> set[str]:
    if not note.exists():
        return set()
    *whole, _cut_short = note.read_bytes().split(b"\0")
    return {os.fsdecode(name) for name in whole}


def _write_names(note: Path, names: list[str]) -> None:
    note.write_bytes(b"".join(os.fsencode(name) + b"\0" for name in names))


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
