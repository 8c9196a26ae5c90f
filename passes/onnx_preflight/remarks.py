"""Remarks: what each pass did or left alone, and why."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Remark:
    """One decision of one pass about one node."""

    pass_name: str
    node: str
    applied: bool
    message: str
    warning: bool = False

    def to_json(self) -> dict[str, Any]:
        return {
            "pass": self.pass_name,
            "node": self.node,
            "applied": self.applied,
            "warning": self.warning,
            "message": self.message,
        }

    def __str__(self) -> str:
        return f"{self.pass_name}: {self.node}: {self.message}"


_Collector = tuple[list[Remark], set[Remark]]
_collectors: ContextVar[tuple[_Collector, ...]] = ContextVar("collectors", default=())
_logger = logging.getLogger("onnx_preflight")


@contextmanager
def collect_remarks() -> Iterator[list[Remark]]:
    """Gather the remarks of every pass that runs in the block, each once."""
    found: list[Remark] = []
    token = _collectors.set((*_collectors.get(), (found, set())))
    try:
        yield found
    finally:
        _collectors.reset(token)


@contextmanager
def own_remarks() -> Iterator[list[Remark]]:
    """Like `collect_remarks`, for a trial: the collectors outside hear nothing of it."""
    token = _collectors.set(())
    try:
        with collect_remarks() as found:
            yield found
    finally:
        _collectors.reset(token)


def emit(remark: Remark) -> None:
    """Hand a remark to the collectors. With none listening, a warning goes to the log."""
    collectors = _collectors.get()
    if remark.warning and not collectors:
        _logger.warning("%s", remark)
    for found, seen in collectors:
        if remark not in seen:
            seen.add(remark)
            found.append(remark)
