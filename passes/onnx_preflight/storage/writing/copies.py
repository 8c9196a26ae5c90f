"""Copies of the files that travel with a model, and the configs among them that must follow it.

A rerun may replace its own earlier copy and no other file. To tell them apart without a list that
would ship with the folder, the fraction of a second in a copy's modification time is set to a
checksum of its name and size. Any later edit undoes that mark.
"""

from __future__ import annotations

import copy
import filecmp
import os
import shutil
import stat
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from onnx_preflight.errors import InputError
from onnx_preflight.storage import loader_configs
from onnx_preflight.storage.access import PRIVATE_FILE, Access, set_mode
from onnx_preflight.storage.writing.destinations import write_errors
from onnx_preflight.storage.writing.neighbours import data_files_of
from onnx_preflight.storage.writing.stage import staging

_SECOND = 10**9  # nanoseconds
_TICK = 100  # nanoseconds, which is as fine as NTFS goes


def may_copy(source: Path, path: Path) -> bool:
    """Whether a copy to `path` would lose nothing."""
    if not os.path.lexists(path) or is_marked(path) or _are_equal(source, path):
        return True
    if path.name not in (loader_configs.HUB_CONFIG, loader_configs.GENAI_CONFIG):
        return False
    # A checkout or `cp -r` loses the mark, and these copies never equal their source.
    old, new = map(loader_configs.read_config, (path, source))
    return bool(old) and loader_configs.without_layout(old) == loader_configs.without_layout(new)


def copy_file(source: Path, path: Path) -> None:
    """Replace `path` whole by a file with the content of `source`, which may be a link.

    A genai config gets the offsets of the models beside `path`, so copy it after all else.
    """
    if not os.access(source, os.R_OK):
        raise InputError(f"cannot copy {source}: it may not be read")
    with write_errors(path):
        access = Access.of([source])
        # An equal file stays where it is, since a copied model may already use it as its data.
        is_genai = path.name == loader_configs.GENAI_CONFIG
        if not is_genai and not path.is_symlink() and _are_equal(source, path):
            set_mode(path, path.stat().st_mode, within=access)
            if not path.samefile(source):
                mark(path)
            return
        with staging(path) as stage:
            stage.model.touch(PRIVATE_FILE)
            shutil.copyfile(source, stage.model)
            if is_genai:
                config = loader_configs.read_config(source)
                moved = loader_configs.with_offsets(copy.deepcopy(config), path.parent)
                if moved != config:
                    stage.model.write_bytes(loader_configs.config_bytes(moved))
            mark(stage.model)
            stage.publish(obsolete=[], sources=access)
        if executable := source.stat().st_mode & 0o111:
            set_mode(path, path.stat().st_mode | executable, within=access)


def make_folder(source: Path, path: Path) -> None:
    """Make a folder that is open to no more users than `source`."""
    with write_errors(path):
        path.mkdir(source.stat().st_mode & 0o777 | stat.S_IRWXU, parents=True)
        set_mode(path, path.stat().st_mode, within=Access.of([source]))


@contextmanager
def configs_following(model: Path) -> Iterator[list[Path]]:
    """Bring the loaders' configs in step with a model that the block replaces.

    Gives a list, which afterwards holds the configs that have changed.
    """
    changed: list[Path] = []
    with ExitStack() as afterwards:
        if genai := loader_configs.genai_config_of(model):
            before = loader_configs.read_config(genai)
            afterwards.callback(_restore_offsets, genai, genai.read_bytes(), before, changed)
            # If we are killed in the block, no offset is left that points at other bytes.
            _update(genai, loader_configs.without_offsets(loader_configs.read_config(genai)))
        yield changed
    changed += update_count(model)


def update_count(model: Path) -> list[Path]:
    """Have Transformers.js fetch the data files of a model. Returns the config, if it changed."""
    hub = loader_configs.hub_config_of(model)
    if hub and _update(hub, loader_configs.with_count(hub, model, sorted(data_files_of(model)))):
        return [hub]
    return []


def _restore_offsets(
    path: Path, content: bytes, before: loader_configs.Config, changed: list[Path]
) -> None:
    after = loader_configs.with_offsets(copy.deepcopy(before), path.parent)
    _replace(path, content if after == before else loader_configs.config_bytes(after))
    if after != before:
        changed.append(path)


def _update(path: Path, config: loader_configs.Config) -> bool:
    if config == loader_configs.read_config(path):
        return False
    _replace(path, loader_configs.config_bytes(config))
    return True


def _replace(path: Path, content: bytes) -> None:
    with staging(path) as stage, write_errors(path):
        stage.model.write_bytes(content)
        if is_marked(path):
            mark(stage.model)
        stage.publish(obsolete=[], sources=Access.of([path]))


def _are_equal(source: Path, path: Path) -> bool:
    with suppress(OSError):
        return path.is_file() and filecmp.cmp(source, path, shallow=False)
    return False


def mark(path: Path) -> None:
    """Mark a file as one that a rerun may replace."""
    status = path.stat()
    second = status.st_mtime_ns // _SECOND * _SECOND
    with suppress(OSError):
        os.utime(path, ns=(status.st_atime_ns, second + _fraction_for(path)))


def is_marked(path: Path) -> bool:
    """Whether a file is unchanged since `mark`."""
    return path.is_file() and path.lstat().st_mtime_ns % _SECOND == _fraction_for(path)


def _fraction_for(path: Path) -> int:
    checksum = zlib.crc32(os.fsencode(f"{path.name} {path.lstat().st_size}"))
    return (1 + checksum % (_SECOND // _TICK - 1)) * _TICK
