"""Printing. Names from a model are data: nothing here reads markup or passes control codes on."""

from __future__ import annotations

import json
import os
import shutil
import sys
import textwrap
from collections.abc import Sequence
from typing import Any, TextIO


def plain(text: str) -> str:
    """Text with control characters spelled out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(text: str = "", indent: int = 0, hang: int = 0) -> None:
    """Print a paragraph of the result, wrapped to the terminal."""
    lines = textwrap.wrap(
        plain(text),
        width=min(shutil.get_terminal_size().columns, 100),
        initial_indent=" " * indent,
        subsequent_indent=" " * (indent + hang),
        break_long_words=False,
        break_on_hyphens=False,
    )
    _write(sys.stdout, "\n".join(lines))


def table(rows: Sequence[Sequence[str]], *, right: Sequence[int] = (), indent: int = 2) -> None:
    """Print aligned columns, of which the last wraps. `right` lists the right-aligned ones."""
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row in cells:
        padded = [
            c.rjust(w) if i in right else c.ljust(w) for i, (c, w) in enumerate(zip(row, widths))
        ]
        say("  ".join(padded), indent, hang=min(sum(widths[:-1]) + 2 * len(widths) - 2, 40))


def print_json(record: dict[str, Any]) -> None:
    _write(sys.stdout, json.dumps(record, indent=2, allow_nan=False))


def error(message: str) -> None:
    _write(sys.stderr, f"error: {plain(message)}")


def discard() -> None:
    """Stop writing to a reader that has gone, so that Python's final flush stays quiet."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _write(stream: TextIO, text: str) -> None:
    encoding = stream.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
