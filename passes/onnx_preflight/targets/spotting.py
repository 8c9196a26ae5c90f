"""Ways to spot a hazard that several targets, or a target and a pass, share."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from onnx_preflight.analysis import (
    Call,
    Int,
    SliceBound,
    at_least,
    axis_length,
    slice_bounds,
    substitute,
    symbols_of,
)
from onnx_preflight.dims import real_name


def has_rank_2_signal(call: Call) -> bool:
    return len(call.shape()) == 2


def on_some_axis(test: Callable[[SliceBound, Int], bool]) -> Callable[[Call], bool]:
    """Spots a Slice by the bounds and the length of any one of its axes."""
    return lambda call: any(test(b, axis_length(call, b.axis)) for b in slice_bounds(call))


def may_start_before_the_axis(bound: SliceBound, dim: Int) -> bool:
    return isinstance(bound.start, int) and bound.start < -1 and not at_least(dim, -bound.start)


def crops(call: Call) -> bool:
    """Whether a Pad has a negative amount."""
    return any(isinstance(amount, int) and amount < 0 for amount in call.vector("pads"))


def may_crop(call: Call) -> bool:
    """Whether an amount of a Pad varies, and may be negative although no dim is 0."""
    varying = [amount for amount in call.vector("pads") if not isinstance(amount, int)]
    filled = {dim: dim + 1 for dim in symbols_of(varying) if dim.lo == 0}
    return not all(at_least(substitute(amount, filled), 0) for amount in varying)


def unnamed_axes(value: ir.Value) -> list[int]:
    """The dynamic axes that have no name, if the value is an input of the model."""
    if not value.is_graph_input() or not is_in_main_graph(value) or value.is_initializer():
        return []
    dims = enumerate(value.shape or ())
    return [axis for axis, d in dims if not (d >= 0 if isinstance(d, int) else real_name(d))]


def is_in_main_graph(value: ir.Value) -> bool:
    return value.graph is not None and bool(value.graph.opset_imports)
