"""Where the user keeps other releases of ONNX Runtime."""

from __future__ import annotations

import functools
import importlib.metadata
import os
import sys
from pathlib import Path

from onnx_preflight.targets.releases.table import RELEASES, Release

PATH_VARIABLE = "ONNX_PREFLIGHT_ORT_PATH"
_FIRST_WITH_NUMPY_2 = 19


def find_release(name: str) -> Path | None:
    """The folder from which a release, such as `1.20`, can be imported."""
    listed = filter(None, os.environ.get(PATH_VARIABLE, "").split(os.pathsep))
    for folder in (*listed, str(_own_folder(name)), *filter(None, sys.path)):
        if _release_in(Path(folder)) == name:
            return Path(folder).absolute()
    return None


@functools.cache
def installed_release() -> Release | None:
    """The release that this Python imports, unless it is newer than the table."""
    names = (_release_in(Path(folder)) for folder in sys.path if folder)
    return RELEASES.get(next(filter(None, names), ""))


def install_arguments(name: str) -> list[str]:
    """What `pip install` needs to put a release where `find_release` looks."""
    numpy = ["numpy<2"] if int(name.partition(".")[2]) < _FIRST_WITH_NUMPY_2 else []
    return ["--no-deps", "--target", str(_own_folder(name)), f"onnxruntime=={name}.*", *numpy]


def _own_folder(name: str) -> Path:
    return Path(os.path.expanduser(f"~/.cache/onnx-preflight/ort-{name}"))


def _release_in(folder: Path) -> str | None:
    """Any build counts, such as onnxruntime-gpu."""
    if not os.path.isdir(folder / "onnxruntime"):
        return None
    for record in folder.glob("onnxruntime*.dist-info"):
        build = importlib.metadata.Distribution.at(record)
        if any(file.as_posix() == "onnxruntime/__init__.py" for file in build.files or ()):
            return ".".join(build.version.split(".")[:2])
    return None
