"""Sequences and optionals."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import onnx_ir as ir

from onnx_preflight.analysis.arithmetic import ceildiv, minimum
from onnx_preflight.analysis.call import Call, Unknown, register_rule
from onnx_preflight.analysis.expr import Int
from onnx_preflight.analysis.facts import MAX_ELEMENTS, UNKNOWN, Fact, join
from onnx_preflight.analysis.rules.layout import concatenated, replaced


def sequence_of(items: Sequence[Fact]) -> Fact:
    item = functools.reduce(join, items) if items else UNKNOWN
    listed = tuple(items) if len(items) <= MAX_ELEMENTS else None
    return Fact(container="sequence", item=item, items=listed, length=len(items))


def _plus(sequence: Fact, change: int) -> Int | None:
    return None if sequence.length is None else sequence.length + change


def _position(call: Call, index: int, default: int) -> int | None:
    position = call.fact(index).constant if call.has(index) else (default,)
    return position[0] if position else None


@register_rule("SequenceEmpty")
def _empty(call: Call) -> Fact:
    return sequence_of([])._replace(item=Fact(ir.DataType(call.attr("dtype", 1))))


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
    del items[position]
    return old._replace(items=tuple(items), length=len(items))


@register_rule("SequenceAt")
def _at(call: Call) -> Fact:
    old, position = call.fact(), _position(call, 1, 0)
    return old.item or UNKNOWN if old.items is None or position is None else old.items[position]


@register_rule("SequenceLength")
def _length(call: Call) -> Fact:
    length = call.fact().length
    return Fact(ir.DataType.INT64, (), None if length is None else (length,))


@register_rule("SplitToSequence")
def _split(call: Call) -> Fact:
    dims = call.shape()
    axis = call.axis(len(dims))
    sizes = call.fact(1).elements if call.has(1) else (1,)
    if sizes is not None and call.has(1) and call.shape(1):
        return sequence_of([call.result(replaced(dims, axis, size)) for size in sizes])
    dim, kept = dims[axis], call.attr("keepdims", 1)
    if not kept and call.has(1):
        raise Unknown  # the spec ignores `keepdims` here, and ONNX Runtime does not always
    if (
        sizes
        and isinstance(dim, int)
        and isinstance(sizes[0], int)
        and dim <= MAX_ELEMENTS * sizes[0]
    ):
        parts = [[minimum(sizes[0], dim - at)] * kept for at in range(0, dim, sizes[0])]
        return sequence_of([call.result(replaced(dims, axis, *part)) for part in parts])
    each = [1 if sizes == (1,) else None] * kept
    length = ceildiv(dim, sizes[0]) if sizes else None
    return Fact(container="sequence", item=call.result(replaced(dims, axis, *each)), length=length)


@register_rule("ConcatFromSequence")
def _concat(call: Call) -> Fact:
    items, item = call.fact().items, call.fact().item or UNKNOWN
    if item.dims is None:
        return Fact(item.dtype)
    stacked = call.attr("new_axis", 0)
    axis = call.axis(len(item.dims) + stacked)

    shapes = [member.dims or () for member in items or [item]]
    shapes = [(*dims[:axis], *[1] * stacked, *dims[axis:]) for dims in shapes]
    if items and not any(None in dims for dims in shapes):
        return Fact(item.dtype, tuple(concatenated(call, shapes, axis)))
    dims, length = (*item.dims[:axis], *[1] * stacked, *item.dims[axis:]), call.fact().length
    size = None if length is None or dims[axis] is None else length * dims[axis]
    return Fact(item.dtype, replaced(dims, axis, size))


@register_rule("Optional")
def _optional(call: Call) -> Fact:
    return Fact(container="optional", item=call.fact())


@register_rule("OptionalGetElement")
def _get_element(call: Call) -> Fact:
    held = call.fact()
    return held.item or UNKNOWN if held.container == "optional" else held


@register_rule("OptionalHasElement")
def _has_element(call: Call) -> Fact:
    return Fact(ir.DataType.BOOL, ())
