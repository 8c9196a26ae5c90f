"""Another runtime in the worker process, through a driver."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnx_preflight.runtime.client import Runtime
from onnx_preflight.runtime.failures import FailureKind, MachineError, RunError
from onnx_preflight.runtime.settings import Mode, Settings
from onnx_preflight.runtime.wire import Feed


class DrivenRuntime(Runtime):
    """A worker whose models are loaded by a driver: a Python file, as `targets.Target` explains."""

    _starts_programs = True

    def __init__(self, settings: Settings, driver: Path) -> None:
        super().__init__(settings)
        self._driver = driver

    def drive(self, path: Path, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        """Load a model with these ports in place of the last."""
        try:
            self._ask("start_driver", (str(self._driver),), self._load_limit)
        except RunError as error:
            raise MachineError(f"it did not start: {error}") from None
        arguments = (str(self._driver), str(path), list(inputs), list(outputs))
        self._ask("load_driven", arguments, self._load_limit)

    def run(self, feed: Mapping[str, Any], time_limit: float | None = None) -> Feed:
        return dict(self._ask("run_driven", (dict(feed),), time_limit or self.time_limit))

    def _ask(self, method: str, arguments: tuple[object, ...], time_limit: float) -> Any:
        try:
            return super()._ask(method, arguments, time_limit)
        except RunError as error:
            if error.kind is not FailureKind.CRASH:
                raise
            raise RunError(str(error).replace("ONNX Runtime", "it", 1), error.kind) from None


class ReleaseRuntime(DrivenRuntime):
    """A worker that imports another release of ONNX Runtime from a folder. It needs no driver."""

    _starts_programs = False

    def __init__(self, settings: Settings, folder: Path) -> None:
        Runtime.__init__(self, replace(settings, provider=None))
        self._first_imports = [folder]

    def drive(self, path: Path, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        try:
            self._ask("providers", (), self._load_limit)
        except RunError as error:
            raise MachineError(f"it did not start: {error}") from None
        self.load(path, Mode.OPTIMIZED)

    def run(self, feed: Mapping[str, Any], time_limit: float | None = None) -> Feed:
        return Runtime.run(self, feed, time_limit)
