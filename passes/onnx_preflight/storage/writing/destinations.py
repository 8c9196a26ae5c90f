"""Paths that must not be written to."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from onnx_preflight.errors import InputError
from onnx_preflight.storage.reading import TEXT_SUFFIXES, starts_like_a_model
from onnx_preflight.storage.writing.neighbours import MAX_LINKS, used_by_others

MODEL_SUFFIXES = (".onnx", ".ort", *TEXT_SUFFIXES)
_SAMPLE_PATTERNS = ("*.npz", "*.npy", "input_*.pb", "*/input_*.pb")
_OUTPUT_STREAMS = (1, 2)


def check_replaceable(output: Path) -> None:
    """Refuse a path at which a new file would destroy something other than an older output."""
    if output.is_dir() or output.name in ("", ".."):
        raise InputError(f"cannot write {output}: it is a folder; give a file name")
    if _is_stream(output):
        raise InputError(
            f"cannot write {output}: it is a standard stream or another open descriptor; "
            "give a file name of its own"
        )
    if not output.exists():
        return
    if not output.is_file():
        raise InputError(f"cannot write {output}: it is a pipe or a device; give a file name")
    if not starts_like_a_model(output) and used_by_others({output.name}, output):
        raise InputError(f"cannot write {output}: it is another model's data file; pick a new name")


def check_holds_no_other_file(output: Path) -> None:
    """Refuse to put a model in the place of a config or a checkpoint, which a typo may name."""
    if output.suffix.lower() in MODEL_SUFFIXES or not output.is_file():
        return
    if output.stat().st_size and not starts_like_a_model(output):
        raise InputError(f"cannot write {output}: it exists and is not a model; pick a new name")


def check_not_a_sample(path: str | os.PathLike[str], inputs: object) -> None:
    """Refuse a path that is one of the sample files in `inputs`, or in a folder among them."""
    if not os.path.exists(path):
        return
    entries = inputs if isinstance(inputs, list | tuple) else [inputs]
    samples = [Path(entry) for entry in entries if isinstance(entry, str | os.PathLike)]
    for folder in [sample for sample in samples if os.path.isdir(sample)]:
        samples += [file for pattern in _SAMPLE_PATTERNS for file in folder.glob(pattern)]
    if is_one_of(path, samples):
        raise InputError(f"cannot write {path}: it is one of the samples; pick a new name")


def is_one_of(path: str | os.PathLike[str], files: Iterable[str | os.PathLike[str]]) -> bool:
    """Whether a path is any name of one of these files. One that is missing matches nothing."""
    for file in files:
        with suppress(OSError):
            if os.path.samefile(path, file):
                return True
    return False


@contextmanager
def write_errors(output: Path) -> Iterator[None]:
    """Turn the system's errors into one message about the output."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"cannot write {output}: {error.strerror or error}; nothing was changed, "
            "so make room or pick another path"
        ) from None


def _is_stream(path: Path) -> bool:
    """A stream that is redirected to a file looks like that file, and a closed one like none."""
    for descriptor in _OUTPUT_STREAMS:
        with suppress(OSError):
            if path.is_file() and os.path.samestat(path.stat(), os.fstat(descriptor)):
                return True
    for _ in range(MAX_LINKS):
        folder = Path(os.path.realpath(path.parent))
        if folder == Path("/dev/fd") or (folder.is_relative_to("/proc") and folder.name == "fd"):
            return True
        if not path.is_symlink():
            break
        path = folder / os.readlink(path)
    return False
