"""Where the user keeps other releases of ONNX Runtime."""

from __future__ import annotations

import importlib.metadata
import os
import sys
from pathlib import Path

PATH_VARIABLE = "ONNX_PREFLIGHT_ORT_PATH"
_FIRST_WITH_NUMPY_2 = 19


def find_release(name: str) -> Path | None:
    """The folder from which a release, such as `1.20`, can be imported."""
    listed = filter(None, os.environ.get(PATH_VARIABLE, "").split(os.pathsep))
    for folder in (*listed, str(_own_folder(name)), *filter(None, sys.path)):
        if _release_in(Path(folder)) == name:
            return Path(folder).absolute()
    return None


def installed_release() -> str | None:
    """The release that this Python imports."""
    return next(filter(None, (_release_in(Path(folder)) for folder in sys.path if folder)), None)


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
