"""Turn a Pad that crops, or whose amounts vary, into a plain Pad and a Slice."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from onnx_preflight.analysis import Call, Int, Unknown, at_least
from onnx_preflight.dims import INT64_MAX
from onnx_preflight.ops import expect, pad_amounts, pad_mode
from onnx_preflight.rewrites.for_targets.base import TargetPass
from onnx_preflight.rewrites.support import PassContext


class _PaddedAxis(NamedTuple):
    """How much one axis is padded by, and what is then kept of it."""

    axis: int
    before: int
    after: int
    start: int
    end: int


class PadThenSlicePass(TargetPass):
    """Pad by amounts that are not negative, and slice off what is too much.

    1. A negative amount becomes a bound of the Slice.
    2. A Pad to a fixed length adds that whole length, and the Slice keeps so much.
    3. Other amounts that vary are split into their positive and negative parts at run time.

    Left alone: amounts that vary but never crop, and an `edge` or `reflect` Pad that might then
    repeat elements which it should have cropped first.
    """

    name = "pad-then-slice"

    def mend(self, context: PassContext, node: ir.Node) -> None:
        edit, call = context.edit, context.facts.call(node)
        try:
            axes = _plan(call)
        except Unknown:
            if _can_split(call):
                _split_amounts(context, node, len(call.shape()))
            else:
                context.left(node, "no other form is certain to give the same")
            return

        padded = _padded(context, call, axes)
        cut = [axis for axis in axes if (axis.start, axis.end) != (0, INT64_MAX)]
        if cut:
            starts, ends, numbers = zip(*((axis.start, axis.end, axis.axis) for axis in cut))
            edit.become(node, "Slice", [padded], starts=starts, ends=ends, axes=numbers)
        else:
            edit.become(node, "Identity", [padded])
        context.applied(node, "made it a Pad by constants and a Slice")


def _padded(context: PassContext, call: Call, axes: list[_PaddedAxis]) -> ir.Value:
    edit, node, data = context.edit, call.node, call.node.inputs[0]
    assert data is not None
    pads = [axis.before for axis in axes] + [axis.after for axis in axes]
    if not any(pads):
        return data
    attributes = {name: call.attr(name) for name in ("mode", "value") if call.has_attr(name)}
    return edit.insert(node, "Pad", node.inputs, pads=pads, **attributes)


def _can_split(call: Call) -> bool:
    pads = call.fact(1).elements or ()
    is_plain = call.str_attr("mode", "constant") == "constant" and not call.has(3)
    has_rank = call.fact().dims is not None and len(pads) == 2 * len(call.shape())
    return is_plain and has_rank and not all(at_least(amount, 0) for amount in pads)


def _split_amounts(context: PassContext, node: ir.Node, rank: int) -> None:
    """Case 3."""
    edit, pads = context.edit, node.inputs[1]
    zero = edit.integers(node.graph, 0)
    is_negative = edit.insert(node, "Less", [pads, zero])  # Max takes integers from opset 12 only
    added = edit.insert(node, "Where", [is_negative, zero, pads])
    cropped = edit.insert(node, "Sub", [added, pads])
    before, after = (
        edit.insert(
            node, "Gather", [cropped, edit.integers(node.graph, range(first, first + rank))]
        )
        for first in (0, rank)
    )
    padded = edit.insert(node, "Pad", [node.inputs[0], added, *node.inputs[2:]])
    ends = edit.insert(node, "Sub", [edit.insert(node, "Shape", [padded]), after])
    edit.become(node, "Slice", [padded, before, ends])
    context.applied(node, "made it a Pad that only adds, and a Slice")


def _plan(call: Call) -> list[_PaddedAxis]:
    dims, mode = call.shape(), pad_mode(call)
    return [_plan_axis(axis, dims[axis], *pair, mode) for axis, pair in pad_amounts(call).items()]


def _plan_axis(axis: int, dim: Int, before: Int, after: Int, mode: str) -> _PaddedAxis:
    if not isinstance(before, int):
        raise Unknown
    start = max(-before, 0)
    if isinstance(after, int):  # case 1
        crop, reach = start + max(-after, 0), max(before, after, 0)
        # The elements that each mode repeats must be among those that stay.
        if crop and reach and mode != "constant":
            expect(mode != "wrap" and at_least(dim, crop + (1 if mode == "edge" else reach + 1)))
        return _PaddedAxis(
            axis, max(before, 0), max(after, 0), start, after if after < 0 else INT64_MAX
        )
    length = dim + before + after
    if mode != "constant" or not isinstance(length, int) or length < 0:
        raise Unknown
    return _PaddedAxis(axis, max(before, 0), start + length, start, start + length)  # case 2
