"""The parent's side of the worker process: start it, bound it, and turn its end into an error."""

from __future__ import annotations

import contextlib
import itertools
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from onnx_preflight.runtime.failures import FailureKind, MachineError, RunError, using_scratch
from onnx_preflight.runtime.wire import Reply
from onnx_preflight.units import show_bytes

_POLL_SECONDS = 0.02
_SLOW_POLL_SECONDS = 0.5  # finding a worker's children takes a look at every process
_STALL_FACTOR = 10  # we wait this many times a limit, plus the grace, for a worker that is idle
_STALL_GRACE = 60.0
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1"}
_MALLOC = {"tcache_count": 0}  # blocks from that cache are never filled
_HUGE_PAGES = {"hugetlb": 1, "mmap_threshold": 32 << 20, "top_pad": 32 << 20}
# Never `python worker.py`: that would put this folder's modules ahead of the standard library.
_BOOT = (
    "import sys; path = sys.argv.pop(1); sys.path[:] = sys.argv[2:]; "
    "import runpy; runpy.run_path(path, run_name='__main__')"
)
_numbers = itertools.count()


class _Unpickler(pickle.Unpickler):
    """The worker of an old release has NumPy 1, whose module names NumPy 2 warns of."""

    def find_class(self, module: str, name: str) -> Any:
        if not np.__version__.startswith("1."):
            module = module.replace("numpy.core", "numpy._core")
        return super().find_class(module, name)


class WorkerProcess:
    """One process that runs `worker.py`, from its start to `stop`.

    Args:
        huge_pages: Have glibc ask for them. A large model then loads in half the time, which
            otherwise goes to page faults. The worker holds more, so do not measure with it.

    Attributes:
        peak: The most memory that it was seen to hold.
    """

    def __init__(
        self,
        scratch: Path,
        first_imports: Sequence[Path] = (),
        *,
        starts_programs: bool = False,
        huge_pages: bool = False,
    ) -> None:
        self._has_children = starts_programs or sys.platform == "win32"
        self._poll_seconds = _SLOW_POLL_SECONDS if starts_programs else _POLL_SECONDS
        self.peak = 0
        self._log = scratch / f"worker{next(_numbers)}.log"
        program = Path(__file__).with_name("worker.py")
        import_path = map(str, (*first_imports, *sys.path))
        malloc = _MALLOC | (_HUGE_PAGES if huge_pages else {})
        tunables = ":".join(f"glibc.malloc.{name}={value}" for name, value in malloc.items())
        own_environment = {**_ENVIRONMENT, "GLIBC_TUNABLES": tunables, "TMPDIR": str(scratch)}
        with using_scratch():
            log = self._log.open("wb")
        with log:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, str(program), str(scratch), *import_path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env={**os.environ, **own_environment},
                start_new_session=True,  # Ctrl-C reaches us alone, and we end the worker
            )
        assert self._process.stdin is not None
        self._requests = self._process.stdin
        self._replies: queue.SimpleQueue[Reply | None] = queue.SimpleQueue()
        threading.Thread(target=self._read_replies, daemon=True).start()

    def send(self, method: str, arguments: tuple[object, ...]) -> None:
        with contextlib.suppress(OSError):  # a dead worker shows as the end of its replies
            pickle.dump((method, arguments), self._requests, protocol=5)
            self._requests.flush()

    def receive(self, time_limit: float, memory_limit: int) -> Reply:
        """Wait for the reply. After an error the process is of no more use.

        The limit is on the worker's processor time, which a busy or suspended machine does not use.
        """
        # By process, from the poll that first sees it: one that a poll misses must not bring
        # all its earlier time along at the next.
        first: dict[int, float] = {}
        used: dict[int, float] = {}
        waited = 0.0  # in polls, so that a pause of our own does not count either
        while waited < _STALL_FACTOR * time_limit + _STALL_GRACE:
            waited += self._poll_seconds
            with contextlib.suppress(queue.Empty):
                reply = self._replies.get(timeout=self._poll_seconds)
                if reply is None:
                    raise RunError(self._crash_message(), FailureKind.CRASH)
                return reply
            for pid, seconds in self._processor_seconds():
                used[pid] = seconds - first.setdefault(pid, seconds)
            if sum(used.values()) > time_limit:
                message = f"it did not finish within the time limit of {time_limit:.3g} s"
                raise RunError(message, FailureKind.TIME)
            self._check_memory(memory_limit)
        raise MachineError(
            "ONNX Runtime gave no answer and hardly used the processor, so the machine or a "
            "device has stalled; try again, or raise --time-limit"
        )

    def stop(self) -> None:
        if self._process.poll() is None:
            for member in reversed(self._family()):
                with contextlib.suppress(psutil.Error):
                    member.kill()
        if self._has_children and sys.platform != "win32":  # those that a crash has orphaned
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.wait()
        with contextlib.suppress(OSError):
            self._requests.close()

    def _read_replies(self) -> None:
        """Queue the replies, and None after the last."""
        stream = self._process.stdout
        assert stream is not None
        with stream, contextlib.suppress(Exception):  # a cut-off pickle may raise anything
            while True:
                self._replies.put(Reply(*_Unpickler(stream).load()))
        self._replies.put(None)

    def _processor_seconds(self) -> Iterator[tuple[int, float]]:
        for member in self._family():
            with contextlib.suppress(psutil.Error):
                times = member.cpu_times()
                yield member.pid, times.user + times.system

    def _check_memory(self, limit: int) -> None:
        try:
            held = sum(member.memory_info().rss for member in self._family())
        except psutil.Error:
            return
        self.peak = max(self.peak, held)
        if held > limit:
            message = f"it passed the memory limit of {show_bytes(limit)}"
            raise RunError(message, FailureKind.MEMORY)

    def _crash_message(self) -> str:
        status = self._process.wait()
        signals = {-number.value: number.name for number in signal.Signals}
        ending = signals.get(status, f"status {status}")
        message = f"ONNX Runtime crashed ({ending})"
        logged = self._log.read_text(errors="replace").strip().splitlines()
        return f"{message}: {logged[-1]}" if logged else message

    def _family(self) -> list[psutil.Process]:
        """The worker. In a Windows virtual environment it is the child of a launcher.

        A driver may start programs, such as a browser. They count against the limits too.
        """
        try:
            process = psutil.Process(self._process.pid)
            return [process, *process.children(recursive=True)] if self._has_children else [process]
        except psutil.Error:
            return []
