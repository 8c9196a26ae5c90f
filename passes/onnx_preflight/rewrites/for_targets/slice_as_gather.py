"""Turn reversed and strided Slices into Gathers."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.analysis import (
    MAX_DIM,
    Call,
    Int,
    SliceBound,
    Unknown,
    at_least,
    axis_length,
    slice_bounds,
)
from onnx_preflight.dims import INT32_MAX
from onnx_preflight.ops import integer_extreme
from onnx_preflight.rewrites.for_targets.base import TargetPass
from onnx_preflight.rewrites.support import PassContext
from onnx_preflight.targets import may_start_before_the_axis

_STARTS, _ENDS = 1, 2
_MOST_LISTED = 2**16  # indices in a constant


class SliceAsGatherPass(TargetPass):
    """Take each axis whose step is not 1 with a Gather. The Slice keeps the other axes.

    If it has none, take each axis that may be shorter than its negative start reaches.

    1. Where the indices are the same in every run, they are a constant.
    2. Else they are `first + step * Range(0, count, 1)`. Runtimes disagree on any other Range.

    Left alone: a step that is not constant, a bound of unknown sign, a negative step that ends at
    INT64_MAX or INT32_MAX, case 2 before opset 11, and bounds that are attributes.
    """

    name = "slice-as-gather"

    def mend(self, context: PassContext, node: ir.Node) -> None:
        call = context.facts.call(node)
        try:
            bounds = slice_bounds(call)
        except Unknown:
            context.left(node, "its axes are not known before the run")
            return
        stepped = [position for position, bound in enumerate(bounds) if bound.step != 1]
        stepped = stepped or [
            position
            for position, bound in enumerate(bounds)
            if may_start_before_the_axis(bound, axis_length(call, bound.axis))
        ]
        if not stepped:
            return
        if not all(_is_plain(bounds[position], call) for position in stepped):
            context.left(node, "its step, or the sign of a bound, is not certain before the run")
            return

        taken = [_Indices(context, call, bounds[position], position) for position in stepped]
        needs_range = any(indices.listed() is None for indices in taken)
        has_range = context.edit.takes(node.graph, "Range", ir.DataType.INT64)
        if not call.has(_STARTS) or (needs_range and not has_range):
            context.left(node, "its other form needs opset 11 or later")
            return

        *others, (last_axis, last_indices) = [(each.axis, each.build()) for each in taken]
        data = _sliced(context, node, [i for i in range(len(bounds)) if i not in stepped], bounds)
        for axis, indices in others:
            data = context.edit.insert(node, "Gather", [data, indices], axis=axis)
        context.edit.become(node, "Gather", [data, last_indices], axis=last_axis)
        context.applied(node, "made a Gather of the Slice")


def _is_plain(bound: SliceBound, call: Call) -> bool:
    dim = axis_length(call, bound.axis)
    if all(isinstance(x, int) for x in (*bound, dim)):
        return bound.length(dim) is not None
    has_signs = all(at_least(x, 0) or at_least(-1, x) for x in (bound.start, bound.end))
    has_step = isinstance(bound.step, int) and 0 < abs(bound.step) < INT32_MAX
    return has_signs and has_step and bound.length(MAX_DIM) is not None


def _sliced(
    context: PassContext, node: ir.Node, positions: list[int], bounds: list[SliceBound]
) -> ir.Value:
    """The node's data, with only these of its axes sliced."""
    edit, data = context.edit, node.inputs[0]
    assert data is not None
    if not positions:
        return data
    chosen = edit.integers(node.graph, positions)
    starts, ends = (
        edit.insert(node, "Gather", [_as_int64(context, node, index), chosen])
        for index in (_STARTS, _ENDS)
    )
    axes = [bounds[position].axis for position in positions]
    return edit.insert(node, "Slice", [data, starts, ends], axes=axes)


def _as_int64(context: PassContext, node: ir.Node, index: int) -> ir.Value | None:
    value = node.inputs[index]
    if context.facts[value].dtype == ir.DataType.INT64:
        return value
    return context.edit.insert(node, "Cast", [value], to=ir.DataType.INT64)


class _Indices:
    """Builds the indices that a Slice takes on one axis. Each number in it is a scalar."""

    def __init__(self, context: PassContext, call: Call, bound: SliceBound, position: int) -> None:
        self._context, self._node = context, call.node
        self._bound, self._position = bound, position
        self._length = axis_length(call, bound.axis)
        self.axis = bound.axis

    def listed(self) -> list[int] | None:
        """The indices, if they are few and the same in every run."""
        bound, step = self._bound, self._bound.step
        assert isinstance(step, int)
        origin, count = bound.first(self._length), bound.length(self._length)
        if isinstance(origin, int) and isinstance(count, int) and count <= _MOST_LISTED:
            return [origin + step * index for index in range(count)]
        return None

    def build(self) -> ir.Value:
        bound, step = self._bound, self._bound.step
        assert isinstance(step, int)
        if (listed := self.listed()) is not None:  # case 1
            return self._context.edit.integers(self._node.graph, listed)

        dim = self._op("Gather", self._op("Shape", self._node.inputs[0]), bound.axis)
        # As `SliceBound` computes them, so that the proof finds the same expressions.
        start = self._from_front(bound.start, _STARTS, dim)
        end = self._from_front(bound.end, _ENDS, dim)
        first = start if at_least(bound.start, 0) else self._extreme("Max", start, 0)
        if bound.forward:
            end = dim if end is dim else self._extreme("Min", end, dim)
            span = self._extreme("Min", end, self._op("Sub", end, start))
        else:
            first = self._extreme("Min", first, self._op("Sub", dim, 1))
            span = self._extreme("Min", self._op("Add", first, 1), self._op("Sub", first, end))
        steps = self._extreme("Max", span, 0)
        if abs(step) > 1:
            steps = self._op("Div", self._op("Add", steps, abs(step) - 1), abs(step))
        return self._op("Add", self._op("Mul", self._op("Range", 0, steps, 1), step), first)

    def _from_front(self, index: Int, operand: int, dim: ir.Value) -> ir.Value | int:
        """A start or end, counted from the front. One that is past the axis comes to its edge."""
        if at_least(index, self._length) or (operand == _ENDS and index == INT32_MAX):
            return dim
        if at_least(-1 - self._length, index):
            return -1
        given: ir.Value | int
        if isinstance(index, int):
            given = index
        else:
            vector = _as_int64(self._context, self._node, operand)
            given = self._op("Gather", vector, self._position)
        return given if at_least(index, 0) else self._op("Add", dim, given)

    def _extreme(self, op_type: str, a: ir.Value | int, b: ir.Value | int) -> ir.Value:
        opset = self._context.edit.opset(self._node.graph)
        return integer_extreme(op_type, opset, a, b, self._op)

    def _op(self, op_type: str, *inputs: ir.Value | int | None) -> ir.Value:
        edit, graph = self._context.edit, self._node.graph
        values = [edit.integers(graph, x) if isinstance(x, int) else x for x in inputs]
        return edit.insert(self._node, op_type, values)
