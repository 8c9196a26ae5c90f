"""Which data files the models in a folder use."""

from __future__ import annotations

import os
from pathlib import Path

from onnx_preflight.errors import InputError
from onnx_preflight.storage.protos import Tokens, external_entries, tensors_in
from onnx_preflight.storage.reading import may_be_model, parse

_QUICK_TO_READ = 1 << 24  # bytes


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
            locations.add(os.path.normpath(str(location)))  # it is bytes if it is not UTF-8
    return locations


def used_by_others(names: set[str], output: Path) -> set[str]:
    """Those of the files beside `output` that a model other than `output` needs."""
    if not names:
        return set()
    used: set[str] = set()
    for neighbour in output.parent.iterdir():
        if neighbour.name == output.name or neighbour.name in names:
            continue
        if neighbour.is_symlink():
            used.add(_identity(neighbour))
            if _leads_to(neighbour, output):
                continue  # another name for the output, which changes with it
        for location in data_files_of(neighbour):
            used.add(_identity(output.parent / location.replace("\0", "")))
    return {name for name in names if _identity(output.with_name(name)) in used}


def _leads_to(link: Path, output: Path) -> bool:
    # The output itself is not resolved: if it is a link, it is replaced and its target stays.
    return os.path.realpath(link) == os.path.join(os.path.realpath(output.parent), output.name)


def _identity(path: Path) -> str:
    """The same text for each name of a file. Case is ignored, as the file system may ignore it."""
    return os.path.realpath(path).casefold()
