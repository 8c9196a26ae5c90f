"""The parent's side of the worker process: start it, bound it, and turn its end into an error."""

from __future__ import annotations

import contextlib
import os
import pickle
import queue
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
import onnx_ir as ir
import psutil

from onnx_preflight.errors import InputError, PreflightError
from onnx_preflight.units import parse_bytes, show_bytes

Feed = dict[str, Any]  # arrays, lists of arrays (sequences), or None (an absent optional)
Libraries = Sequence[str | os.PathLike[str]] | str | os.PathLike[str] | None
Mode = Literal["plain", "optimized", "default"]

CPU = "CPUExecutionProvider"
_POLL_SECONDS = 0.02
_QUIET = {"OPENBLAS_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1"}
# Never `python worker.py`: that would put this folder's modules ahead of the standard library.
_BOOT = (
    "import sys; path = sys.argv.pop(1); sys.path[:] = sys.argv[2:]; "
    "import runpy; runpy.run_path(path, run_name='__main__')"
)


class RunError(PreflightError):
    """ONNX Runtime did not finish. `kind` is `rejected`, `crash`, `time` or `memory`."""

    exit_status = 3

    def __init__(self, message: str, kind: str = "rejected") -> None:
        super().__init__(message)
        self.kind = kind


@dataclass(frozen=True)
class Settings:
    """How to run: limits are per load or run, in seconds and bytes."""

    provider: str | None = None
    custom_ops: Libraries = None
    time_limit: float | None = None
    memory_limit: int | str | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.time_limit is not None and not self.time_limit > 0:
            raise InputError(f"--time-limit must be above 0, not {self.time_limit}")
        if self.seed < 0:
            raise InputError(f"--seed must be 0 or more, not {self.seed}")
        for library in self.libraries:
            if not os.path.isfile(library):
                raise InputError(f"the custom-op library {library} does not exist")

    @property
    def libraries(self) -> list[str]:
        given = self.custom_ops or ()
        return [
            os.path.abspath(p) for p in ([given] if isinstance(given, str | os.PathLike) else given)
        ]


class Runtime:
    """ONNX Runtime in a worker process, which is restarted after a crash or a limit.

    Attributes:
        scratch: A folder that lives as long as the runtime.
        seconds: The processor time of the latest request.
        peak: The most memory that the worker was seen to hold.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.time_limit = settings.time_limit or 60.0
        limit = settings.memory_limit
        self.memory_limit = (
            _spare_memory() if limit is None else parse_bytes(limit, "--memory-limit")
        )
        self.seconds = self._worked = 0.0
        self.peak = 0
        self.seed = settings.seed % 2**23  # a float attribute can hold it, plus a node's number
        self._provider = CPU if settings.provider is None else None
        self._process: subprocess.Popen[bytes] | None = None
        self._loaded: tuple[Path, Mode] | None = None

    def __enter__(self) -> Runtime:
        self._folder = tempfile.TemporaryDirectory(
            prefix="onnx-preflight-", ignore_cleanup_errors=True
        )
        self.scratch = Path(self._folder.name)
        try:
            self._start()  # its imports overlap with our reading of the models
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._stop()
        finally:
            self._folder.cleanup()

    @property
    def spent(self) -> float:
        """A clock of processor time, ours and the worker's, which a busy machine does not rush."""
        return self._worked + time.thread_time()

    def load(self, path: Path, mode: Mode = "plain") -> dict[str, Any]:
        """Open a new session in place of the last. Returns its inputs and outputs."""
        self._loaded = None
        settings = self.settings
        arguments = (
            str(path),
            mode,
            self._find_provider(),
            settings.libraries,
            self.seed,
        )
        # Unless the user says otherwise, a load may take longer: it reads all the weights.
        ports: dict[str, Any] = self._ask("load", arguments, settings.time_limit or 600)
        self._loaded = path, mode
        return ports

    def open(self, path: Path, mode: Mode = "plain") -> None:
        """Load a model unless its session is the open one."""
        if self._loaded != (path, mode):
            self.load(path, mode)

    def run(self, feed: Mapping[str, Any], time_limit: float | None = None) -> Feed:
        limit = min(time_limit or self.time_limit, self.time_limit)
        results = self._ask("run", ({k: _encode(v) for k, v in feed.items()},), limit)
        return {name: _decode(value) for name, value in results.items()}

    def measure(self, feed: Mapping[str, Any]) -> int:
        encoded = {name: _encode(value) for name, value in feed.items()}
        return int(self._ask("measure", (encoded,), self.settings.time_limit or 600))

    def node_numbers(self, path: Path) -> dict[str, int]:
        """Number a .ort file's nodes. A random op with no seed uses `seed` plus its number."""
        return dict(self._ask("node_numbers", (str(path),), 600))

    def restart(self) -> None:
        """Leave nothing of earlier sessions in the worker's memory."""
        self._stop()

    def _find_provider(self) -> str:
        if self._provider is None:
            available = self._ask("providers", (), 600)
            wanted = str(self.settings.provider).lower().removesuffix("executionprovider")
            found = [name for name in available if name.lower() == f"{wanted}executionprovider"]
            if not found:
                raise InputError(
                    f"this ONNX Runtime has no provider {self.settings.provider}; "
                    f"it has {', '.join(available)}"
                )
            self._provider = str(found[0])
        return self._provider

    def _start(self) -> subprocess.Popen[bytes]:
        worker = Path(__file__).with_name("worker.py")
        self._log = self.scratch / "worker.log"
        with self._log.open("wb") as log:
            self._process = process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, str(worker), str(self.scratch), *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env={**os.environ, **_QUIET, "TMPDIR": str(self.scratch)},
                start_new_session=True,  # Ctrl-C reaches us alone, and we end the worker
            )
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._reader = threading.Thread(
            target=_read_replies, args=(process.stdout, self._replies), daemon=True
        )
        self._reader.start()
        return process

    def _stop(self) -> None:
        process, self._process, self._loaded = self._process, None, None
        if process is None:
            return
        for member in reversed(_family(process.pid)) if process.poll() is None else ():
            with contextlib.suppress(psutil.Error):
                member.kill()
        process.kill()
        process.wait()
        with contextlib.suppress(OSError):
            assert process.stdin is not None
            process.stdin.close()

    def _ask(self, method: str, arguments: tuple[Any, ...], limit: float) -> Any:
        process = self._process or self._start()
        assert process.stdin is not None
        with contextlib.suppress(OSError):  # a dead worker shows as the end of its replies
            pickle.dump((method, arguments), process.stdin, protocol=5)
            process.stdin.flush()
        started = time.monotonic()
        try:
            error, result, self.seconds = self._wait(process, started + limit, limit)
        except BaseException:
            self.seconds = time.monotonic() - started
            self._stop()
            raise
        finally:
            self._worked += self.seconds
        if error is not None:
            raise RunError(_tidy(error))
        return result

    def _wait(self, process: subprocess.Popen[bytes], deadline: float, limit: float) -> Any:
        while True:
            with contextlib.suppress(queue.Empty):
                if (reply := self._replies.get(timeout=_POLL_SECONDS)) is None:
                    raise RunError(self._obituary(process), "crash")
                return reply
            if time.monotonic() > deadline:
                raise RunError(f"it did not finish within the time limit of {limit:.3g} s", "time")
            with contextlib.suppress(psutil.Error):
                held = sum(member.memory_info().rss for member in _family(process.pid))
                self.peak = max(self.peak, held)
                if held > self.memory_limit:
                    most = show_bytes(self.memory_limit)
                    raise RunError(f"it passed the memory limit of {most}", "memory")

    def _obituary(self, process: subprocess.Popen[bytes]) -> str:
        status = process.wait()
        names = {-number.value: number.name for number in signal.Signals}
        said = self._log.read_text(errors="replace").strip().splitlines()[-1:]
        return ": ".join([f"ONNX Runtime crashed ({names.get(status, f'status {status}')})", *said])


def _family(pid: int) -> list[psutil.Process]:
    """The worker. In a Windows virtual environment it is the child of a launcher."""
    try:
        process = psutil.Process(pid)
        return [process, *(process.children() if sys.platform == "win32" else ())]
    except psutil.Error:
        return []


def _read_replies(stream: IO[bytes], replies: queue.SimpleQueue[Any]) -> None:
    with stream, contextlib.suppress(Exception):
        while True:
            replies.put(pickle.load(stream))
    replies.put(None)


def _spare_memory() -> int:
    """Three quarters of what the machine, or our container, has free."""
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return max(int(free) * 3 // 4, 2**30)


def _tidy(message: str) -> str:
    """The runtime's reason without its status codes, source locations and C++ signatures."""
    for noise in (
        r"\[ONNXRuntimeError\] : \d+ : \w+ : ",
        r"Load model from .*? failed: ?",
        r"(?:[A-Za-z]:)?[\w/\\.-]+\.(?:cc|h|cpp):\d+ (?:[^()]*\((?:[^()]|\([^()]*\))*\)"
        r"(?: const)?(?: \[with [^\]]*\])?|\w+) ",
        r"Non-zero status code returned while running ",
        r" Name:''",
    ):
        message = re.sub(noise, "", message)
    return " ".join(message.replace(" Status Message:", ":").split()).replace(".:", ":").rstrip(".")


def _encode(value: Any) -> Any:
    if not isinstance(value, np.ndarray) or value.dtype.isbuiltin != 2:
        return value
    tensor = ir.Tensor(value)
    carrier = np.zeros(value.shape, np.uint16 if tensor.dtype.bitwidth == 16 else np.uint8)
    raw = np.frombuffer(tensor.tobytes(), np.uint8)
    carrier.reshape(-1).view(np.uint8)[: raw.size] = raw
    return int(tensor.dtype), carrier


def _decode(value: Any) -> Any:
    if not isinstance(value, tuple):
        return value
    dtype, carrier = ir.DataType(value[0]), value[1]
    if dtype.bitwidth >= 8:
        return carrier.view(dtype.numpy())
    packed = carrier.reshape(-1)[: -(-carrier.size * dtype.bitwidth // 8)]
    return ir.PackedTensor(packed, dtype, shape=carrier.shape).numpy()
