"""Where onnxruntime-web and the programs that run it are, and how to start each."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

RUNNER = Path(__file__).parent / "drivers" / "onnxruntime_web" / "runner.mjs"

_CHROMIUM_FLAGS = (
    "--headless",
    "--disable-quic",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",  # it has no business elsewhere
    # WebGPU in software, which every machine has and which gives the same results on each.
    "--enable-unsafe-webgpu",
    "--use-webgpu-adapter=swiftshader",
    "--enable-unsafe-swiftshader",
    "--disable-gpu-watchdog",  # software is slow, and the worker has a time limit of its own
)


def find_package() -> Path | None:
    """The onnxruntime-web that a script in the working directory would import."""
    here = Path.cwd()
    places = (folder / "node_modules" / "onnxruntime-web" for folder in (here, *here.parents))
    return next((place for place in places if (place / "dist").is_dir()), None)


@dataclass(frozen=True)
class Host:
    """A program that can run `runner.mjs`.

    Attributes:
        programs: The names that it goes by on PATH.
        arguments: Its command line, from the `file:` URI of a private folder that leads to the
            server, the package and an empty folder.
    """

    title: str
    programs: tuple[str, ...]
    arguments: Callable[[str, Path, Path], list[str]]
    has_page: bool = False

    def find(self) -> str | None:
        return next(filter(None, map(shutil.which, self.programs)), None)

    def missing(self) -> str | None:
        """What to install, or None if all is there."""
        steps = []
        if find_package() is None:
            steps.append("run `npm install onnxruntime-web` in this folder or one above it")
        if self.find() is None:
            steps.append(f"install {self.title}, so that `{self.programs[0]}` is on PATH")
        return ", and ".join(steps) or None


def _node_arguments(address: str, package: Path, folder: Path) -> list[str]:
    return [str(RUNNER), address, (package / "dist" / "ort.node.min.mjs").as_uri()]


def _chromium_arguments(address: str, package: Path, folder: Path) -> list[str]:
    flags = [*_CHROMIUM_FLAGS, f"--user-data-dir={folder / 'profile'}"]
    if sys.platform != "win32" and os.geteuid() == 0:
        flags.append("--no-sandbox")  # Chromium refuses to start its sandbox as root
    return [*flags, f"{address}page.html"]


NODE = Host("Node.js", ("node",), _node_arguments)
CHROMIUM = Host(
    "Chromium",
    ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable", "chrome"),
    _chromium_arguments,
    has_page=True,
)
