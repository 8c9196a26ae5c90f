"""Options that several commands share."""

from __future__ import annotations

import argparse


def add_dim(parser: argparse.ArgumentParser, effect: str) -> None:
    parser.add_argument(
        "--dim",
        action="append",
        default=[],
        metavar="D",
        help=f"NAME=SIZE or NAME=LOW..HIGH, such as N=..300s@16kHz; {effect} (repeatable)",
    )


def comma_list(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]
