"""The ways in which ONNX Runtime fails to load or run a model."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterator
from contextlib import contextmanager

from onnx_preflight.errors import PreflightError

_CLUTTER = (
    r"\[ONNXRuntimeError\] : \d+ : \w+ : ",
    r"Load model from .*? failed: ?",
    # A source location, and then a C++ signature or a function's name.
    r"(?:[A-Za-z]:)?[\w/\\.-]+\.(?:cc|h|cpp):\d+ (?:[^()]*\((?:[^()]|\([^()]*\))*\)"
    r"(?: const)?(?: \[with [^\]]*\])?|\w+) ",
    r"Non-zero status code returned while running ",
    r" Name:''",
)
_FAILING_NODE = re.compile(r"Name:'(.+?)': (.*)")


class FailureKind(str, enum.Enum):
    REJECTED = "rejected"  # the runtime raised an error
    LOAD = "load"  # for a caller that tells a failed load from a failed run
    CRASH = "crash"  # the worker process died
    TIME = "time"
    MEMORY = "memory"

    @property
    def is_limit(self) -> bool:
        """Whether we stopped the worker, so that the model itself may be fine."""
        return self in (FailureKind.TIME, FailureKind.MEMORY)


class RunError(PreflightError):
    """ONNX Runtime did not finish, in the way that `kind` says."""

    exit_status = 3

    def __init__(self, message: str, kind: FailureKind = FailureKind.REJECTED) -> None:
        super().__init__(message)
        self.kind = kind


class MachineError(PreflightError):
    """The machine let us down, with a full disk or a stall. That says nothing about a model."""

    exit_status = 3


@contextmanager
def using_scratch() -> Iterator[None]:
    """Around work on temporary files."""
    try:
        yield
    except OSError as error:
        raise MachineError(
            f"a temporary file could not be written: {error}; "
            "make room, or point TMPDIR at another folder"
        ) from None


def node_and_cause(reason: str) -> tuple[str | None, str]:
    """From the message of a failed run: the name of the node, if it gives one, and the rest."""
    match = _FAILING_NODE.search(reason)
    return (match[1], match[2]) if match else (None, reason)


def plain_reason(message: str) -> str:
    """The runtime's message without its status codes, source locations and C++ signatures."""
    for pattern in _CLUTTER:
        message = re.sub(pattern, "", message)
    message = " ".join(message.replace(" Status Message:", ":").split())
    return message.replace(".:", ":").rstrip(".")
