"""What the user asks of a budget."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Protocol

import onnx_ir as ir

from onnx_preflight.dims import DimRange, find_dim
from onnx_preflight.errors import InputError
from onnx_preflight.runtime import Settings
from onnx_preflight.targets import Target
from onnx_preflight.value_ranges import ValueRange

_Given = list[tuple[str, DimRange]]


class _Rewriter(Protocol):
    def __call__(self, bounds: dict[str, DimRange], *, keeps_casts: bool) -> ir.Model:
        """With `keeps_casts`, the 16-bit weights stay behind their Casts."""


@dataclass(frozen=True)
class Limits:
    """The budget, and what the user leaves us free to do for it.

    Attributes:
        ranges: The pins and ranges of the input dims.
        data_bounds: The ranges of lengths that depend on data.
        rewritten: Makes the model anew for some ranges, with no steps of an earlier budget.
        may_be_lazy: False if it has no such weights, or if the user has chosen how to store them.
        value_ranges: For the inputs that it is measured on.
    """

    budget: int
    ranges: dict[str, DimRange]
    data_bounds: _Given
    settings: Settings
    target: Target | None
    rewritten: _Rewriter
    may_be_lazy: bool
    value_ranges: dict[str, ValueRange]

    @property
    def dims(self) -> _Given:
        """The bounds for the rewritten model, which no longer has the pinned dims."""
        pinned = {name for name, bounds in self.ranges.items() if bounds.pinned}
        still_open = [
            (name, bounds)
            for name, bounds in self.ranges.items()
            if pinned.isdisjoint([name, *(bounds.equals.names if bounds.equals else ())])
        ]
        return [*still_open, *self.data_bounds]

    def with_range(self, name: str, bounds: DimRange) -> Limits:
        if name in dict(self.data_bounds):
            return replace(self, data_bounds=[*(dict(self.data_bounds) | {name: bounds}).items()])
        return replace(self, ranges=self.ranges | {name: bounds})


def data_bounds(model: ir.Model, given: _Given) -> _Given:
    """The ranges that name no input dim. They are for lengths that depend on data."""
    return [(name, bounds) for name, bounds in given if not _is_input_dim(model, name)]


def _is_input_dim(model: ir.Model, written: str) -> bool:
    try:
        find_dim(model, written)
    except InputError:
        return False
    return True
