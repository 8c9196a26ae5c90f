"""Sequences and optionals."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import onnx_ir as ir

from onnx_preflight.analysis.call import Call, register_rule
from onnx_preflight.analysis.facts import MAX_ELEMENTS, UNKNOWN, Fact, join
from onnx_preflight.analysis.rules.layout import concatenated, replaced
from onnx_preflight.analysis.symbolic import Int, ceildiv
from onnx_preflight.ops import expect, normalized


def sequence_of(items: Sequence[Fact]) -> Fact:
    item = functools.reduce(join, items) if items else UNKNOWN
    listed = tuple(items) if len(items) <= MAX_ELEMENTS else None
    return Fact(container="sequence", item=item, items=listed, length=len(items))


def _plus(sequence: Fact, change: int) -> Int | None:
    return None if sequence.length is None else sequence.length + change


def _position(call: Call, index: int, default: int) -> int | None:
    """A position in a sequence, or None if it is not constant."""
    if not call.has(index):
        return default
    position = call.axes(index) if call.fact(index).constant else None
    return position[0] if position else None


@register_rule("SequenceEmpty")
def _empty(call: Call) -> Fact:
    return sequence_of([])._replace(item=Fact(call.dtype_attr("dtype", ir.DataType.FLOAT)))


@register_rule("SequenceConstruct")
def _construct(call: Call) -> Fact:
    return sequence_of([call.fact(index) for index in range(len(call.inputs))])


@register_rule("SequenceInsert")
def _insert(call: Call) -> Fact:
    old, new = call.fact(), call.fact(1)
    position = _position(call, 2, len(old.items or ()))
    if old.items is None or position is None:
        return Fact(container="sequence", item=join(old.item or UNKNOWN, new), length=_plus(old, 1))
    return sequence_of((*old.items[:position], new, *old.items[position:]))


@register_rule("SequenceErase")
def _erase(call: Call) -> Fact:
    old, position = call.fact(), _position(call, 1, -1)
    if old.items is None or position is None:
        return Fact(container="sequence", item=old.item, length=_plus(old, -1))
    items = list(old.items)
    del items[normalized(position, len(items))]
    return old._replace(items=tuple(items), length=len(items))


@register_rule("SequenceAt")
def _at(call: Call) -> Fact:
    old, position = call.fact(), _position(call, 1, 0)
    if old.items is None or position is None:
        return old.item or UNKNOWN
    return old.items[normalized(position, len(old.items))]


@register_rule("SequenceLength")
def _length(call: Call) -> Fact:
    length = call.fact().length
    return Fact(ir.DataType.INT64, (), None if length is None else (length,))


@register_rule("SplitToSequence")
def _split(call: Call) -> Fact:
    dims = call.shape()
    axis = call.axis(len(dims))
    sizes = (call.fact(1).elements and call.sizes(1)) if call.has(1) else (1,)
    if sizes is not None and call.has(1) and len(call.shape(1)) > 0:  # a size for each part
        return sequence_of([call.result(replaced(dims, axis, size)) for size in sizes])
    keeps_axis = call.flag("keepdims", True)
    # With `split`, the spec ignores `keepdims`, and ONNX Runtime does not always.
    expect(keeps_axis or not call.has(1))

    def part(length: Int | None) -> Fact:
        return call.result(replaced(dims, axis, length) if keeps_axis else replaced(dims, axis))

    dim, chunk = dims[axis], sizes[0] if sizes else None
    if isinstance(chunk, int):
        expect(chunk >= 1)
        if isinstance(dim, int) and dim <= MAX_ELEMENTS * chunk:
            return sequence_of([part(min(chunk, dim - at)) for at in range(0, dim, chunk)])
    count = None if chunk is None else ceildiv(dim, chunk)
    # The last part may be shorter than the others, unless all are 1 long.
    return Fact(container="sequence", item=part(1 if chunk == 1 else None), length=count)


@register_rule("ConcatFromSequence")
def _concat(call: Call) -> Fact:
    sequence = call.fact()
    item = sequence.item or UNKNOWN
    if item.dims is None:
        return Fact(item.dtype)
    new_axis = (1,) if call.flag("new_axis") else ()
    axis = call.axis(len(item.dims) + len(new_axis))

    def as_joined(member: Fact) -> tuple[Int, ...]:
        dims = member.dims or ()
        return (*dims[:axis], *new_axis, *dims[axis:])

    shapes = [as_joined(member) for member in sequence.items or ()]
    if shapes and not any(None in dims for dims in shapes):
        return Fact(item.dtype, tuple(concatenated(call, shapes, axis)))
    dims, count = as_joined(item), sequence.length
    size = None if count is None or dims[axis] is None else count * dims[axis]
    return Fact(item.dtype, replaced(dims, axis, size))


@register_rule("Optional")
def _optional(call: Call) -> Fact:
    return Fact(container="optional", item=call.fact())


@register_rule("OptionalGetElement")
def _get_element(call: Call) -> Fact:
    held = call.fact()
    return (held.item or UNKNOWN) if held.container == "optional" else held


@register_rule("OptionalHasElement")
def _has_element(call: Call) -> Fact:
    return Fact(ir.DataType.BOOL, ())
