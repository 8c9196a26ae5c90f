"""Ranges that are given for axes which the model has fixed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from onnx_preflight.checks.findings import MODEL, Entry, Kind, finding
from onnx_preflight.dims import DimRange, find_dim


def split_off_fixed(
    model: ir.Model, dims: Sequence[tuple[str, DimRange]]
) -> tuple[list[tuple[str, DimRange]], list[Entry]]:
    """The dims without the ranges for fixed axes, and a finding for each that is too wide."""
    others = []
    entries: list[Entry] = []
    for name, given in dims:
        size = None if given.pinned or given.equals else find_dim(model, name)
        if isinstance(size, int):
            entries += _refused(name, size, given)
        else:
            others.append((name, given))
    return others, entries


def _refused(name: str, size: int, given: DimRange) -> Iterator[Entry]:
    nearest = (given.at_least(size + 1), given.at_least(1))
    if other := next((each for each in nearest if each != size), None):
        message = f"{name} is fixed at {size:,}, so it cannot take the range {given}"
        fix = f"Export the model with a dynamic axis there, or give --dim {name}={size}."
        yield finding(MODEL, Kind.SIZE_CONFLICT, message, fix, {name: other})
