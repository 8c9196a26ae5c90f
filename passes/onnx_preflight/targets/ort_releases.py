"""A target for each release of ONNX Runtime, such as `ort-1.20`."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from functools import partial

from onnx_preflight.errors import InputError
from onnx_preflight.runtime import DrivenRuntime, ReleaseRuntime, Settings
from onnx_preflight.targets.releases import (
    RELEASES,
    find_release,
    install_arguments,
    installed_release,
)
from onnx_preflight.targets.target import Target


class _ReleaseTarget(Target):
    def runtimes(self, settings: Settings) -> Iterator[tuple[str, DrivenRuntime]]:
        assert self.release is not None
        folder = find_release(self.release.name)
        assert folder is not None, "ask `missing` first"
        yield "CPU", ReleaseRuntime(settings, folder)

    def check_takes_saved_session(self) -> None:
        if self.release is not installed_release():
            raise InputError(
                "a .ort file and prepacked weights are written by the installed ONNX Runtime, and "
                f"may not load in {self.title}; write a .onnx file with other --weights"
            )


def _missing(name: str) -> str | None:
    advice = f"run `pip install {shlex.join(install_arguments(name))}`"
    return None if find_release(name) else advice


RELEASE_TARGETS: dict[str, Target] = {
    f"ort-{name}": _ReleaseTarget(
        name=f"ort-{name}",
        title=f"ONNX Runtime {name}",
        hazards=(),
        backends={},
        missing=partial(_missing, name),
        release=release,
        static_shapes=False,
        runs_loops=True,
    )
    for name, release in RELEASES.items()
}
