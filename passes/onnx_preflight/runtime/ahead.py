"""Sessions that other workers open while we are busy with something else."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from onnx_preflight.runtime.process import WorkerProcess
from onnx_preflight.runtime.wire import Reply

_SESSIONS = 3  # A, B, and B with optimizations
_LEAST_BYTES = 16 << 20  # a smaller model loads faster than a worker starts
_COPIES = 2  # of a model's bytes, at the peak of a load
_SLACK_BYTES = 256 << 20


class Opening(NamedTuple):
    """A worker that was asked to load a model, and its reply."""

    worker: WorkerProcess
    reply: Future[Reply]


class LoadsAhead:
    """Spare workers, each of which opens one session. A thread holds each to its limits.

    Args:
        start: Starts a worker.
        share: The bytes that each may hold until its session is taken.
    """

    def __init__(self, start: Callable[[], WorkerProcess], share: int) -> None:
        self._start = start
        self.share = share
        self._workers: list[WorkerProcess] = []
        self._idle: list[WorkerProcess] = []
        self._openings: dict[Hashable, Opening] = {}
        self._threads = ThreadPoolExecutor(_SESSIONS)

    def start_for(self, model_bytes: int) -> bool:
        """Start the spare workers, if they gain time and fit. Returns whether there are any."""
        if not self._workers and model_bytes >= _LEAST_BYTES and self._fits(model_bytes):
            for _ in range(_SESSIONS):
                self._workers.append(self._start())
            self._idle = list(self._workers)
        return bool(self._workers)

    def has_room_for(self, model_bytes: int) -> bool:
        return bool(self._idle) and self._fits(model_bytes)

    def open(self, key: Hashable, arguments: tuple[object, ...], time_limit: float) -> None:
        """Have an idle worker load a model, unless one was asked to."""
        if key not in self._openings:
            worker = self._idle.pop(0)
            worker.send("load", arguments)
            reply = self._threads.submit(self._wait, worker, time_limit)
            self._openings[key] = Opening(worker, reply)

    def is_opening(self, key: Hashable) -> bool:
        return key in self._openings

    def take(self, key: Hashable) -> Opening | None:
        return self._openings.pop(key, None)

    def dismiss(self, worker: WorkerProcess) -> None:
        """Stop a worker without waiting for it to give its memory back."""
        self._threads.submit(worker.stop)

    def close(self) -> None:
        for worker in self._workers:
            worker.stop()
        self._threads.shutdown()

    def _fits(self, model_bytes: int) -> bool:
        return _COPIES * model_bytes + _SLACK_BYTES <= self.share

    def _wait(self, worker: WorkerProcess, time_limit: float) -> Reply:
        try:
            return worker.receive(time_limit, self.share)
        except BaseException:
            worker.stop()
            raise
