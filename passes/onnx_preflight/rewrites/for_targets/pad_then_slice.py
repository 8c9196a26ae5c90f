"""Turn a Pad that crops, or whose amounts vary, into a plain Pad and a Slice."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from onnx_preflight.analysis import Call, Int, Unknown, at_least
from onnx_preflight.dims import INT64_MAX
from onnx_preflight.rewrites.for_targets.base import TargetPass
from onnx_preflight.rewrites.support import PassContext


class _Axis(NamedTuple):
    """How much one axis is padded by, and what is then kept of it."""

    axis: int
    before: int
    after: int
    start: int
    end: int


class PadThenSlicePass(TargetPass):
    """Pad by constants that are not negative, and slice off what is too much.

    1. A negative amount becomes a bound of the Slice.
    2. A Pad to a fixed length adds that whole length, and the Slice keeps so much.

    Left alone: other amounts that vary, and an `edge` or `reflect` Pad that might then repeat
    elements which it should have cropped first.
    """

    name = "pad-then-slice"

    def mend(self, context: PassContext, node: ir.Node) -> None:
        edit, call = context.edit, context.facts.call(node)
        try:
            axes = _plan(call)
        except Unknown:
            context.left(node, "no Pad by constants is certain to give the same")
            return

        padded = node.inputs[0]
        pads = [axis.before for axis in axes] + [axis.after for axis in axes]
        if any(pads):
            inputs = [padded, edit.integers(node.graph, pads), *node.inputs[2:]]
            padded = edit.insert(node, "Pad", inputs, mode=call.str_attr("mode", "constant"))
        assert padded is not None
        cut = [axis for axis in axes if (axis.start, axis.end) != (0, INT64_MAX)]
        columns = zip(*((axis.start, axis.end, axis.axis) for axis in cut))
        bounds = [edit.integers(node.graph, column) for column in columns]
        edit.become(node, "Slice" if cut else "Identity", [padded, *bounds])
        context.applied(node, "made it a Pad by constants and a Slice")


def _plan(call: Call) -> list[_Axis]:
    if not call.has(1):  # before opset 11 the amounts are an attribute
        raise Unknown
    dims, pads, mode = call.shape(), call.sizes(1), call.str_attr("mode", "constant")
    axes = call.axes(3) or range(len(dims))
    if len(pads) != 2 * len(axes) or not all(-len(dims) <= axis < len(dims) for axis in axes):
        raise Unknown
    return [
        _plan_axis(axis, dims[axis], before, after, mode)
        for axis, before, after in zip(axes, pads, pads[len(axes) :])
    ]


def _plan_axis(axis: int, dim: Int, before: Int, after: Int, mode: str) -> _Axis:
    if not isinstance(before, int):
        raise Unknown
    start = max(-before, 0)
    if isinstance(after, int):  # case 1
        crop, reach = start + max(-after, 0), max(before, after, 0)
        # The elements that each mode repeats must be among those that stay.
        needed = {"constant": 0, "edge": 1, "reflect": reach + 1}.get(mode)
        if crop and reach and needed != 0 and not (needed and at_least(dim, crop + needed)):
            raise Unknown
        return _Axis(axis, max(before, 0), max(after, 0), start, after if after < 0 else INT64_MAX)
    length = dim + before + after
    if mode != "constant" or not isinstance(length, int) or length < 0:
        raise Unknown
    return _Axis(axis, max(before, 0), start + length, start, start + length)  # case 2
