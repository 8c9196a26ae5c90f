"""Which data files the models in a folder use."""

from __future__ import annotations

import os
from pathlib import Path

from onnx_preflight.errors import InputError
from onnx_preflight.storage import formats, wire
from onnx_preflight.storage.locations import external_entries
from onnx_preflight.storage.validation import tensors_in

_QUICK_TO_READ = 1 << 24  # bytes


def data_files_of(path: Path) -> set[str]:
    """The data locations that a file names, if it is a model."""
    try:
        if not path.is_file() or not formats.may_be_model(path):
            return set()
        if path.stat().st_size < _QUICK_TO_READ and b"location" not in path.read_bytes():
            return set()
        model = formats.parse(path, wire.Tokens())
    except (InputError, OSError):
        return set()
    external = (tensor for tensor in tensors_in(model) if tensor.external_data)
    return {os.path.normpath(str(external_entries(t).get("location", ""))) for t in external}


def used_by_others(names: set[str], output: Path) -> set[str]:
    """Those of the files beside `output` that a model other than `output` needs."""
    if not names:
        return set()
    used: set[str] = set()
    for path in output.parent.iterdir():
        if path.name == output.name or path.name in names:
            continue
        if path.is_symlink():
            used.add(os.path.realpath(path))
            if os.path.realpath(path) == os.path.join(os.path.realpath(path.parent), output.name):
                continue  # another name for the output, which changes with it
        for location in data_files_of(path):
            used.add(os.path.realpath(output.parent / location.replace("\0", "")))
    # Case is ignored, as the file system may ignore it.
    used = {path.casefold() for path in used}
    return {name for name in names if os.path.realpath(output.with_name(name)).casefold() in used}
