"""Progress on standard error: a bar on a terminal, and a few lines in a log."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from onnx_preflight.cli import output
from onnx_preflight.units import show_bytes

Progress = Callable[[str, int, int], None]  # the step, and the bytes done of a total, if any

_WORTH_LOGGING = 1 << 30  # bytes
_LOG_SECONDS = 10


@contextmanager
def shown(*, in_bytes: bool = True) -> Iterator[Progress]:
    """A callback that shows progress until the block ends. Its totals are bytes, or else counts."""
    if not sys.stderr.isatty():
        yield _Log() if in_bytes else _TimedLog()
        return
    from rich import console, progress

    columns = (
        progress.TextColumn("{task.description:10}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.fields[size]}"),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:

        def update(step: str, done: int, total: int) -> None:
            step = output.plain(step)
            size = f"of {show_bytes(total)}" if total and in_bytes else ""
            if not bar.tasks or bar.tasks[0].description != step:
                for finished in bar.task_ids:
                    bar.remove_task(finished)
                bar.add_task(step, total=total or None, size=size)
            bar.update(bar.task_ids[0], completed=done)

        yield update


class _Log:
    """Prints a line at each tenth of a large output."""

    def __init__(self) -> None:
        self._tenths = 0

    def __call__(self, step: str, done: int, total: int) -> None:
        if total < _WORTH_LOGGING:
            return
        tenths = 10 * done // total
        if tenths != self._tenths:
            self._tenths = tenths
            output.log(f"{step}: {done / total:4.0%} of {show_bytes(total)}")


class _TimedLog:
    """Prints a line now and then during a long run."""

    def __init__(self) -> None:
        self._last = time.monotonic()

    def __call__(self, step: str, done: int, total: int) -> None:
        if time.monotonic() - self._last >= _LOG_SECONDS:
            self._last = time.monotonic()
            output.log(f"{step}: {done / total:.0%}")
