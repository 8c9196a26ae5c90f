"""Replace huge Slice bounds by the tensor's own dims."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_preflight.analysis import (
    MAX_DIM,
    Int,
    SliceBound,
    Unknown,
    at_least,
    axis_length,
    is_sentinel,
    show_integer,
    slice_bounds,
)
from onnx_preflight.dims import INT32_MAX
from onnx_preflight.graph import is_op
from onnx_preflight.ops import integer_extreme
from onnx_preflight.rewrites.support import NodePass, PassContext, mend_oversized_constants
from onnx_preflight.targets import inferable_reversal

_STARTS, _ENDS, _AXES, _STEPS = 1, 2, 3, 4  # the inputs of Slice, from opset 10


@dataclass(frozen=True)
class _FromDim:
    """The bound `dim`, or `-dim - 1` if `negative`, brought no further out than `limit`."""

    negative: bool
    limit: int | None = None


@dataclass(frozen=True)
class _SlicedAxis:
    """One axis of a Slice: its bounds as they were, and the start and end that it gets."""

    position: int  # in the node's own starts and ends
    bound: SliceBound
    start: Int | _FromDim
    end: Int | _FromDim

    @property
    def is_unchanged(self) -> bool:
        return self.start == self.bound.start and self.end == self.bound.end

    @property
    def reads_dim(self) -> bool:
        return isinstance(self.start, _FromDim) or isinstance(self.end, _FromDim)


class ReplaceSliceSentinelsPass(NodePass):
    """Replace Slice starts and ends such as INT64_MAX by forms that are exact at every size.

    1. An axis that is taken whole is dropped, and a Slice that takes everything goes.
    2. A bound that an axis could really reach, such as 1e9, becomes `Min(dim, bound)`.
    3. A bound beyond the axis becomes a constant where one is exact, or else the dim, read from
       one shared Shape.
    4. A reversal of a dynamic axis gets a Slice of its own, if another axis has such a bound.

    Left alone: the end of a reversal of a dynamic axis, since OpenVINO misreads `-dim - 1`; a
    negative step that ends at INT64_MAX or INT32_MAX, which runtimes read differently; steps of
    unknown sign; axes given at run time; dynamic dims before opset 10.
    """

    name = "slice-sentinels"
    shares_facts = True

    def rewrite(self, context: PassContext) -> None:
        mend_oversized_constants(context)
        super().rewrite(context)

    def rewrite_node(self, context: PassContext, node: ir.Node) -> None:
        if is_op(node, "Shape"):
            context.edit.offer(node)
        elif is_op(node, "Slice") and node.inputs and node.inputs[0] is not None:
            _rewrite_slice(context, node, node.inputs[0])


def _rewrite_slice(context: PassContext, node: ir.Node, data: ir.Value) -> None:
    call = context.facts.call(node)
    try:
        bounds = slice_bounds(call)
    except Unknown:
        known = [x for index in (_STARTS, _ENDS) for x in call.fact(index).elements or ()]
        if any(map(is_sentinel, known)):
            context.left(node, "its axes are not known before the run")
        return
    dims = [axis_length(call, bound.axis) for bound in bounds]
    partial = [i for i, bound in enumerate(bounds) if not bound.takes_all(dims[i])]  # case 1
    if not partial:
        context.edit.bypass(node, data)
        context.applied(node, "removed a Slice that takes everything")
        return
    if not any(bound.sentinels for bound in bounds):
        return
    axes = [_plan_axis(context, node, i, bounds[i], dims[i]) for i in partial]
    if len(axes) == len(bounds) and all(axis.is_unchanged for axis in axes):
        return
    kept_ends = [axis for axis in axes if axis.bound.is_open_reversal(dims[axis.position])]
    if any(axis.reads_dim for axis in axes if axis not in kept_ends) and kept_ends:  # case 4
        # tract misreads INT64_MIN in a vector of ends that is computed.
        _IndexInputs(context, node, kept_ends, len(bounds)).slice_ahead()
        axes = [axis for axis in axes if axis not in kept_ends]
    if _has_attribute_bounds(node):
        _set_attributes(context, node, axes)
    else:
        _IndexInputs(context, node, axes, len(bounds)).rebuild()
        _annotate_result(context, node.outputs[0])
    stay = [axis.bound.end for axis in kept_ends]
    replaced = [x for bound in bounds for x in bound.sentinels if x not in stay] or stay
    shown = ", ".join(dict.fromkeys(map(show_integer, replaced)))
    context.applied(node, f"replaced {shown} by the real bound")


def _has_attribute_bounds(node: ir.Node) -> bool:
    return len(node.inputs) == 1  # as before opset 10


def _plan_axis(
    context: PassContext, node: ir.Node, position: int, bound: SliceBound, dim: Int
) -> _SlicedAxis:
    unchanged = _SlicedAxis(position, bound, bound.start, bound.end)
    if not bound.sentinels:
        return unchanged
    if bound.ambiguous:
        context.left(
            node,
            f"a negative step ends at {show_integer(bound.end)}: the spec gives nothing and "
            "ONNX Runtime the whole reversal; end it at INT64_MIN to reverse",
            warning=True,
        )
        return unchanged
    if not bound.forward and not bound.backward:
        context.left(node, "the sign of its step is not known before the run")
        return unchanged
    start = _exact_form(bound.start, dim, forward=bound.forward, is_end=False)
    if bound.is_open_reversal(dim):
        reason = "no other end for the reversal of a dynamic axis is right in every runtime"
        context.left(node, f"kept {show_integer(bound.end)}: {reason}")
        return _SlicedAxis(position, bound, start, bound.end)
    end = _exact_form(bound.end, dim, forward=bound.forward, is_end=True)
    gets_new_front = bound.backward and end != bound.end and end == -dim - 1
    if gets_new_front and isinstance(dim, int) and (inferable := inferable_reversal(dim)):
        last, end = inferable
        start = last if start in (-1, dim - 1) else start
    if _has_attribute_bounds(node) and (isinstance(start, _FromDim) or isinstance(end, _FromDim)):
        context.left(node, "before opset 10 a bound cannot be a dynamic dim; raise the opset")
        start = bound.start if isinstance(start, _FromDim) else start
        end = bound.end if isinstance(end, _FromDim) else end
    return _SlicedAxis(position, bound, start, end)


def _exact_form(index: Int, dim: Int, *, forward: bool, is_end: bool) -> Int | _FromDim:
    """A bound that selects the same elements at every size."""
    if not isinstance(index, int) or not is_sentinel(index) or at_least(dim, abs(index)):
        return index
    if not _is_beyond_axis(index, dim, is_end=is_end):  # case 2
        return _FromDim(negative=index < 0, limit=index)
    # Case 3. Slice clamps a bound to [0, dim]. With a negative step it clamps the start to
    # [0, dim - 1] and the end to [-1, dim - 1], where that -1 can only be written -dim - 1.
    if index > 0:
        if not forward:
            return -1
        return dim if isinstance(dim, int) else _FromDim(negative=False)
    if forward or not is_end:
        return 0
    return -dim - 1 if isinstance(dim, int) else index


def _is_beyond_axis(index: int, dim: Int, *, is_end: bool) -> bool:
    if abs(index) > MAX_DIM:
        return True
    if is_end and index == INT32_MAX:  # ONNX Runtime reads it as "to the end", on any axis
        return True
    # The index `dim` is past the last element, but `-dim` is still the first.
    return at_least(index if index > 0 else -index - 1, dim)


def _constants(entries: Sequence[Int | _FromDim]) -> list[int] | None:
    numbers = [entry for entry in entries if isinstance(entry, int)]
    return numbers if len(numbers) == len(entries) else None


def _set_attributes(context: PassContext, node: ir.Node, axes: list[_SlicedAxis]) -> None:
    context.edit.set_attribute(node, "starts", _constants([axis.start for axis in axes]))
    context.edit.set_attribute(node, "ends", _constants([axis.end for axis in axes]))
    context.edit.set_attribute(node, "axes", [axis.bound.axis for axis in axes])


def _annotate_result(context: PassContext, result: ir.Value) -> None:
    """With a computed bound, other tools' inference forgets every dim of the result."""
    fact = context.facts[result]
    if result.shape is None and fact.dims is not None and fact.dtype is not None:
        static_dims = [dim if isinstance(dim, int) else None for dim in fact.dims]
        context.edit.annotate(result, fact.dtype, ir.Shape(static_dims))


class _IndexInputs:
    """Builds the starts, ends, axes and steps of one Slice, all as int64, which holds any dim."""

    def __init__(
        self, context: PassContext, node: ir.Node, axes: list[_SlicedAxis], old_count: int
    ) -> None:
        self._edit, self._facts = context.edit, context.facts
        self._node = node
        self._axes = axes
        self._old_count = old_count
        self._was_int64 = context.facts[node.inputs[_ENDS]].dtype == ir.DataType.INT64

    def rebuild(self) -> None:
        node = self._node
        drops_an_axis = len(self._axes) < self._old_count  # the default axes are then wrong
        for index, entries in self._wanted().items():
            old = node.inputs[index] if index < len(node.inputs) else None
            if old is not None or (index == _AXES and drops_an_axis):
                self._edit.set_input(node, index, self._vector(old, entries))

    def slice_ahead(self) -> None:
        """Slice these axes in a new node, which the old one then reads."""
        node = self._node
        indices = [self._vector(node.inputs[i], entries) for i, entries in self._wanted().items()]
        self._edit.set_input(node, 0, self._edit.insert(node, "Slice", [node.inputs[0], *indices]))

    def _wanted(self) -> dict[int, list[Int | _FromDim]]:
        return {
            _STARTS: [axis.start for axis in self._axes],
            _ENDS: [axis.end for axis in self._axes],
            _AXES: [axis.bound.axis for axis in self._axes],
            _STEPS: [axis.bound.step for axis in self._axes],
        }

    def _vector(self, old: ir.Value | None, entries: list[Int | _FromDim]) -> ir.Value:
        if old is not None and self._was_int64 and tuple(entries) == self._facts[old].elements:
            return old
        numbers = _constants(entries)
        if numbers is not None:
            return self._integers(*numbers)
        pieces = []
        for axis, entry in zip(self._axes, entries):
            if isinstance(entry, _FromDim):
                pieces.append(self._from_dim(axis.bound.axis, entry))
            elif isinstance(entry, int):
                pieces.append(self._integers(entry))
            else:
                assert old is not None
                pieces.append(self._old_entry(old, axis.position))
        return pieces[0] if len(pieces) == 1 else self._op("Concat", *pieces, axis=0)

    def _old_entry(self, old: ir.Value, position: int) -> ir.Value:
        if not self._was_int64:
            old = self._op("Cast", old, to=ir.DataType.INT64)
        return old if self._old_count == 1 else self._op("Gather", old, self._integers(position))

    def _from_dim(self, axis: int, form: _FromDim) -> ir.Value:
        data = self._node.inputs[0]
        assert data is not None
        data, axis = self._edit.first_measured(self._node.graph, data, axis)
        value = self._op("Shape", data)
        if len(self._facts[data].dims or ()) != 1:
            value = self._op("Gather", value, self._integers(axis))
        if form.negative:
            value = self._op("Sub", self._integers(-1), value)
        if form.limit is None:
            return value
        limit = self._integers(form.limit)
        op_type, opset = "Max" if form.negative else "Min", self._edit.opset(self._node.graph)
        return integer_extreme(op_type, opset, value, limit, self._op)

    def _op(self, op_type: str, *inputs: ir.Value, **attributes: int) -> ir.Value:
        return self._edit.insert_once(self._node, op_type, inputs, **attributes)

    def _integers(self, *numbers: int) -> ir.Value:
        return self._edit.integers(self._node.graph, numbers)
