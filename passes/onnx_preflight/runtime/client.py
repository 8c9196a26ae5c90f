"""What the rest of the package can ask of ONNX Runtime in the worker process."""

from __future__ import annotations

import contextlib
import copy
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any

import psutil

from onnx_preflight.errors import InputError
from onnx_preflight.runtime.ahead import LoadsAhead
from onnx_preflight.runtime.failures import FailureKind, RunError, plain_reason, using_scratch
from onnx_preflight.runtime.process import WorkerProcess
from onnx_preflight.runtime.settings import Mode, Settings
from onnx_preflight.runtime.wire import (
    Feed,
    Port,
    Ports,
    Reply,
    Results,
    Summary,
    Tiled,
    decode,
    encode,
)
from onnx_preflight.units import parse_bytes

_CPU = "CPUExecutionProvider"
_RUN_SECONDS = 60.0
_LOAD_SECONDS = 600.0  # a load reads all the weights
_RETRY_SECONDS = 0.05


class Runtime:
    """ONNX Runtime in a worker process, which is restarted after a crash or a limit.

    Attributes:
        scratch: A folder that lives as long as the runtime.
        ahead: Spare workers. There are none on a chosen provider, or under a chosen memory limit.
        seconds: The processor time of the latest load or run.
        peak: The most memory that the worker was seen to hold.
    """

    _starts_programs = False
    _first_imports: Sequence[Path] = ()  # folders that go ahead of our own import path

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.time_limit = settings.time_limit or _RUN_SECONDS
        if settings.memory_limit is None:
            self.memory_limit = _spare_memory()
        else:
            self.memory_limit = parse_bytes(settings.memory_limit, "--memory-limit")
        self.seconds = 0.0
        self.peak = 0
        self.seed = settings.seed % 2**23  # a float attribute can hold it, plus a node's number
        self._load_limit = settings.time_limit or _LOAD_SECONDS
        self._provider = _CPU if settings.provider is None else None
        self._worker: WorkerProcess | None = None
        self._loaded: tuple[Path, Mode] | None = None
        self._has_run = False
        # Two sessions wait beside the one in use. Together they get what the default limit leaves.
        may_overlap = settings.memory_limit is None and settings.provider is None
        share = self.memory_limit // 6 if may_overlap else 0
        self.ahead = LoadsAhead(partial(self._new_worker, huge_pages=True), share)

    def __enter__(self) -> Runtime:
        with using_scratch():
            self._folder = tempfile.TemporaryDirectory(
                prefix="onnx-preflight-", ignore_cleanup_errors=True
            )
        self.scratch = Path(self._folder.name)
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.stop_worker()
            self.ahead.close()
        finally:
            self._folder.cleanup()

    def load(self, path: Path, mode: Mode = Mode.PLAIN) -> Ports:
        """Open a new session in place of the last."""
        self._loaded = None
        described = self._take_over(path, mode) or self._ask(
            "load", self._load_arguments(path, mode), self._load_limit
        )
        self._loaded, self._has_run = (path, mode), False
        return Ports(**{kind: [Port(*port) for port in ports] for kind, ports in described.items()})

    def load_ahead(self, path: Path, mode: Mode) -> None:
        """Have a spare worker open the session that a later `load` will take."""
        self.ahead.open((path, mode), self._load_arguments(path, mode), self._load_limit)

    def open(self, path: Path, mode: Mode = Mode.PLAIN, *, unused: bool = False) -> None:
        """Load a model unless its session is the open one and, with `unused`, has not yet run."""
        if self._loaded != (path, mode) or (unused and self._has_run):
            self.load(path, mode)

    def run(self, feed: Mapping[str, Any], time_limit: float | None = None) -> Feed:
        return dict(self.results(feed, time_limit))

    def results(self, feed: Mapping[str, Any], time_limit: float | None = None) -> Results:
        """Run, and fetch the results as they are read, which must be before the next request."""
        limit = min(time_limit or self.time_limit, self.time_limit)
        self._has_run = True
        return self._fetch(*self._ask("run", (encode(feed),), limit))

    def run_region(
        self, model: bytes, feeds: Sequence[Mapping[str, Tiled]], hashed: bool
    ) -> list[list[Summary] | None]:
        """Run a small model on the CPU, beside the open session. None where it refuses a feed."""
        plain = [{name: tuple(tensor) for name, tensor in feed.items()} for feed in feeds]
        arguments = model, tuple(self.settings.libraries), plain, hashed
        runs = self._ask("run_region", arguments, self.time_limit)
        return [run and [Summary(*result) for result in run] for run in runs]

    @contextlib.contextmanager
    def beside(self, steps_on: Callable[[Runtime], Iterator[object]]) -> Iterator[None]:
        """Take steps as `in_background` does, and wait for them at the end of this block."""
        with self.in_background(steps_on) as finish:
            yield
            finish()

    @contextlib.contextmanager
    def in_background(
        self, steps_on: Callable[[Runtime], Iterator[object]]
    ) -> Iterator[Callable[[], None]]:
        """Take steps in a thread, until this block ends. Gives a function that waits for them all.

        They get a runtime of their own, which takes over spare workers and keeps to their share of
        the memory. If no worker is in use after that wait, we go on with theirs.
        """
        other, is_cancelled = copy.copy(self), Event()
        other._worker = other._loaded = None
        other.memory_limit = self.ahead.share
        steps = steps_on(other)

        def take_steps() -> None:
            for _ in steps:
                if is_cancelled.is_set():
                    return

        def finish() -> None:
            done.result()
            if self._worker is None:
                self._adopt_worker_of(other)
            other.stop_worker()

        with ThreadPoolExecutor(1) as thread:
            done = thread.submit(take_steps)
            try:
                yield finish
            finally:
                is_cancelled.set()
                while not done.done():  # it may have been about to start a worker
                    other.stop_worker()
                    wait([done], timeout=_RETRY_SECONDS)
                other.stop_worker()

    def measure(self, path: Path, feed: Mapping[str, Any]) -> tuple[int, float]:
        """Load a model and run it three times, with default options, in a new worker.

        Returns the bytes that this adds to the worker and the feed, and the fastest run's seconds.
        """
        self.stop_worker()
        self._ask("hold", (encode(feed),), self._load_limit)
        self.load(path, Mode.DEFAULT)
        peak_bytes, seconds = self._ask("measure", (), 3 * self._load_limit)
        return peak_bytes, seconds

    def node_numbers(self, path: Path) -> dict[str, int]:
        """Number a .ort file's nodes. A random op with no seed uses `seed` plus its number."""
        return dict(self._ask("node_numbers", (str(path),), _LOAD_SECONDS))

    def spec_error(self, path: Path) -> str | None:
        """The first thing that ONNX's checker and its strict inference object to."""
        error: str | None = self._ask("spec_error", (str(path),), self._load_limit)
        return error

    def start_worker(self) -> None:
        """Start it ahead of the first request, so that its imports overlap with our own work."""
        self._running_worker()

    def stop_worker(self) -> None:
        """The next request starts a new one, with nothing of earlier sessions in its memory."""
        worker = self._worker
        self._worker = self._loaded = None
        if worker is not None:
            worker.stop()

    def _adopt_worker_of(self, other: Runtime) -> None:
        self._worker, self._loaded, self._has_run = other._worker, other._loaded, other._has_run
        self.peak = max(self.peak, other.peak)
        other._worker = None

    def _fetch(self, batch: Feed, has_more: bool) -> Results:
        seconds = self.seconds
        yield from decode(batch).items()
        while has_more:
            batch, has_more = self._ask("more_results", (), _LOAD_SECONDS)
            self.seconds = seconds
            yield from decode(batch).items()

    def _running_worker(self) -> WorkerProcess:
        if self._worker is None:
            self._worker = self._new_worker()
        return self._worker

    def _new_worker(self, *, huge_pages: bool = False) -> WorkerProcess:
        return WorkerProcess(
            self.scratch,
            self._first_imports,
            starts_programs=self._starts_programs,
            huge_pages=huge_pages,
        )

    def _load_arguments(self, path: Path, mode: Mode) -> tuple[object, ...]:
        return str(path), mode.value, self._find_provider(), self.settings.libraries, self.seed

    def _take_over(self, path: Path, mode: Mode) -> Any:
        """Go on with the spare worker that loads this model, if one does, and give its result."""
        opening = self.ahead.take((path, mode))
        if opening is None:
            return None
        if self._worker is not None:
            self.ahead.dismiss(self._worker)
        self._worker = opening.worker
        try:
            return self._result(opening.worker, opening.reply.result)
        except RunError as error:
            if error.kind is FailureKind.MEMORY:  # it had only a share of the limit
                return None
            raise

    def _find_provider(self) -> str:
        if self._provider is None:
            available: list[str] = self._ask("providers", (), _LOAD_SECONDS)
            wanted = str(self.settings.provider).lower().removesuffix("executionprovider")
            found = [name for name in available if name.lower() == f"{wanted}executionprovider"]
            if not found:
                raise InputError(
                    f"this ONNX Runtime has no provider {self.settings.provider}; "
                    f"it has {', '.join(available)}"
                )
            self._provider = found[0]
        return self._provider

    def _ask(self, method: str, arguments: tuple[object, ...], time_limit: float) -> Any:
        """Call a method of `worker.Worker`."""
        worker = self._running_worker()
        worker.send(method, arguments)
        return self._result(worker, partial(worker.receive, time_limit, self.memory_limit))

    def _result(self, worker: WorkerProcess, receive: Callable[[], Reply]) -> Any:
        started = time.monotonic()
        try:
            reply = receive()
            self.seconds = reply.seconds
        except BaseException:
            self.seconds = time.monotonic() - started
            self.stop_worker()
            raise
        finally:
            self.peak = max(self.peak, worker.peak)
        if reply.error is not None:
            raise RunError(plain_reason(reply.error))
        return reply.result


def _spare_memory() -> int:
    """Three quarters of what the machine, or our container, has free."""
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return max(int(free) * 3 // 4, 2**30)
