"""Printing. Names from a model are data: nothing here reads markup or passes control codes on."""

from __future__ import annotations

import errno
import io
import json
import logging
import os
import shutil
import sys
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Literal, NamedTuple, TextIO

from onnx_preflight.errors import PreflightError

_MAX_WIDTH = 100
_MAX_HANG = 40  # so that a wrapped last column keeps some room
_GAP = "  "  # between columns


class Row(NamedTuple):
    """A line of a table with two columns."""

    title: str
    text: str


def plain(text: str) -> str:
    """Text with control characters spelled out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(text: str = "", indent: int = 0, hang: int = 0) -> None:
    """Print a paragraph of the result, wrapped to the terminal."""
    lines = textwrap.wrap(
        plain(text),
        width=min(shutil.get_terminal_size().columns, _MAX_WIDTH),
        initial_indent=" " * indent,
        subsequent_indent=" " * (indent + hang),
        break_long_words=False,
        break_on_hyphens=False,
    )
    _print_result("\n".join(lines) + "\n")


def verbatim(text: str) -> None:
    """Print a line that is meant to be copied, and so is never wrapped."""
    _print_result(plain(text) + "\n")


def table(
    rows: Sequence[Sequence[str]], *, right: Sequence[int] = (), indent: int = 2, wrap: bool = True
) -> None:
    """Print aligned columns, of which the last may wrap. `right` lists right-aligned ones."""
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [max(len(cell) for cell in column) for column in zip(*cells)]
    last_column_start = sum(width + len(_GAP) for width in widths[:-1])
    for row in cells:
        padded = [
            cell.rjust(width) if column in right else cell.ljust(width)
            for column, (cell, width) in enumerate(zip(row, widths))
        ]
        if wrap:
            say(_GAP.join(padded), indent, hang=min(last_column_start, _MAX_HANG))
        else:
            _print_result(" " * indent + _GAP.join(padded).rstrip() + "\n")


def print_json(record: Mapping[str, object]) -> None:
    _print_result(json.dumps(record, indent=2, allow_nan=False) + "\n")


def error(message: str) -> None:
    log(f"error: {plain(message)}")


def log(text: str) -> None:
    """Print to standard error. If that fails, the exit status still tells what happened."""
    with suppress(OSError):
        _write(sys.stderr, "".join(f"{plain(line)}\n" for line in text.split("\n")))


class LogHandler(logging.Handler):
    """For the warnings of dependencies, which quote names from the model."""

    def emit(self, record: logging.LogRecord) -> None:
        log(plain(self.format(record)))


@contextmanager
def relayed() -> Iterator[None]:
    """Pass on what the block prints. argparse takes no notice of a stream that fails."""
    printed, logged = io.StringIO(), io.StringIO()
    try:
        with redirect_stdout(printed), redirect_stderr(logged):
            yield
    finally:
        if text := logged.getvalue():
            log(text.rstrip())
        if text := printed.getvalue():
            _print_result(text)


def reopen_closed_streams() -> None:
    """Fill each closed standard descriptor, or a file that we open would get what is printed."""
    # A new descriptor has the lowest free number. Writes to standard output must still fail.
    if sys.stdin is None:
        sys.stdin = _null_stream(os.O_RDONLY, "r")
    if sys.stdout is None:
        sys.stdout = _null_stream(os.O_RDONLY, "w")
    if sys.stderr is None:
        sys.stderr = _null_stream(os.O_WRONLY, "w")


def _null_stream(access: int, mode: Literal["r", "w"]) -> TextIO:
    descriptor = os.open(os.devnull, access)
    os.set_inheritable(descriptor, True)
    return open(descriptor, mode)


def _print_result(text: str) -> None:
    try:
        _write(sys.stdout, text)
    except BrokenPipeError:
        raise
    except OSError as cause:
        reason = "it is closed" if cause.errno == errno.EBADF else cause.strerror
        raise PreflightError(
            f"cannot print to standard output: {reason}; send it somewhere else. "
            "Only the report is lost"
        ) from None


def _write(stream: TextIO, text: str) -> None:
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except OSError:
        # Python would try the buffer again at exit, complain, and change the exit status.
        with open(os.devnull, "wb") as null:
            os.dup2(null.fileno(), stream.fileno())
        raise
