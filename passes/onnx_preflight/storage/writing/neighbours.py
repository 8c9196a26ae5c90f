"""Which data files the models in a folder use."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from onnx_preflight.errors import InputError
from onnx_preflight.storage.protos import Tokens, external_entries, tensors_in
from onnx_preflight.storage.reading import may_be_model, parse

MAX_LINKS = 64  # more than a system follows
_QUICK_TO_READ = 1 << 24  # bytes
_protected_links: ContextVar[tuple[Path, ...]] = ContextVar("protected_links", default=())
_known_users: ContextVar[dict[Path, list[Path]] | None] = ContextVar("known_users", default=None)


@contextmanager
def protecting(folder: Path) -> Iterator[None]:
    """In the block, no file is replaced that a model or a link anywhere under this folder needs."""
    files = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    # A model can name only files below itself, and those above an output are looked at anyway.
    token = _protected_links.set(tuple(file for file in files if file.is_symlink()))
    try:
        yield
    finally:
        _protected_links.reset(token)


@contextmanager
def searching_once() -> Iterator[Callable[[], None]]:
    """In the block, each folder is searched once for links and for models with data files.

    Gives a function, to call after adding such a file.
    """
    known: dict[Path, list[Path]] = {}
    token = _known_users.set(known)
    try:
        yield known.clear
    finally:
        _known_users.reset(token)


def _users_in(folder: Path) -> list[Path]:
    """The files of a folder that may need other files."""
    known = _known_users.get()
    if known is None:
        return _files_in(folder)
    if folder not in known:
        known[folder] = [p for p in _files_in(folder) if os.path.islink(p) or data_files_of(p)]
    return known[folder]


def _files_in(folder: Path) -> list[Path]:
    """All but its folders and the links to folders."""
    _, _, names = next(os.walk(folder), (folder, [], []))
    return [folder / name for name in names]


def data_files_of(path: Path) -> set[str]:
    """The data locations that a file names, if it is a model."""
    try:
        if not path.is_file() or not may_be_model(path):
            return set()
        # Every external tensor has this key, and a search is much quicker than a parse.
        if path.stat().st_size < _QUICK_TO_READ and b"location" not in path.read_bytes():
            return set()
        model = parse(path, Tokens())
    except (InputError, OSError):
        return set()
    locations = set()
    for tensor in tensors_in(model):
        if tensor.external_data:
            location = external_entries(tensor).get("location", "")
            text = os.fsdecode(location).replace("\0", "")  # it is bytes if it is not UTF-8
            locations.add(os.path.normpath(text))
    return locations


def used_by_others(names: set[str], output: Path) -> set[str]:
    """Those of the files beside `output` that a link or another model, there or above, needs."""
    if not names:
        return set()
    own_names, own_folder = {output.name, *names}, output.parent.resolve()
    neighbours = set(_protected_links.get())
    for folder in {own_folder, *own_folder.parents, *output.absolute().parents}:
        neighbours.update(_users_in(folder))
    needed: list[Path] = []
    for neighbour in neighbours:
        if neighbour.name in own_names and neighbour.parent.resolve() == own_folder:
            continue
        if os.path.islink(neighbour):
            needed.append(neighbour)
            if on_the_way_to([neighbour], {output.name}, output.parent):
                continue  # another name for the output, which changes with it
        needed += [neighbour.parent / location for location in data_files_of(neighbour)]
    return on_the_way_to(needed, names, output.parent)


def on_the_way_to(paths: Iterable[Path], names: set[str], folder: Path) -> set[str]:
    """Those of a folder's files that cannot be replaced without changing what `paths` read."""
    last_parts = {os.path.basename(name).casefold() for name in names}
    hops = (hop for path in paths for hop in _hops(path))
    entries = {_entry(hop) for hop in hops if hop.name.casefold() in last_parts}
    return {name for name in names if entries and _entry(folder / name) in entries}


def _hops(path: Path) -> list[Path]:
    """A path, and each link and file that it leads to."""
    hops = [path]
    while os.path.islink(path) and len(hops) < MAX_LINKS:
        path = path.parent / os.readlink(path)
        hops.append(path)
    return hops


def _entry(path: Path) -> str:
    """The same text for each spelling of a name. Case is ignored, as the file system may."""
    return os.path.join(os.path.realpath(path.parent), path.name).casefold()
