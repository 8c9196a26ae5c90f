"""Printing. Names from a model are data: nothing here reads markup or passes control codes on."""

from __future__ import annotations

import json
import os
import shutil
import sys
import textwrap
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TextIO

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
    _write(sys.stdout, "\n".join(lines))


def table(rows: Sequence[Sequence[str]], *, right: Sequence[int] = (), indent: int = 2) -> None:
    """Print aligned columns, of which the last wraps. `right` lists the right-aligned ones."""
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [max(len(cell) for cell in column) for column in zip(*cells)]
    last_column_start = sum(width + len(_GAP) for width in widths[:-1])
    for row in cells:
        padded = [
            cell.rjust(width) if column in right else cell.ljust(width)
            for column, (cell, width) in enumerate(zip(row, widths))
        ]
        say(_GAP.join(padded), indent, hang=min(last_column_start, _MAX_HANG))


def print_json(record: Mapping[str, object]) -> None:
    _write(sys.stdout, json.dumps(record, indent=2, allow_nan=False))


def error(message: str) -> None:
    _write(sys.stderr, f"error: {plain(message)}")


def discard() -> None:
    """Stop writing to a reader that has gone, so that Python's final flush stays quiet."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _write(stream: TextIO, text: str) -> None:
    encoding = stream.encoding or "utf-8"
    encodable = text.encode(encoding, "backslashreplace").decode(encoding)
    print(encodable, file=stream, flush=True)
