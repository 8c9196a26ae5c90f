"""Axis rules of ops that only move data."""

from __future__ import annotations

from onnx_preflight.analysis import Call, Int, Unknown, at_least, equal, product
from onnx_preflight.ops import (
    expect,
    pad_amounts,
    pad_mode,
    permutation,
    reshape_operands,
    slice_axes,
    squeezed_axes,
)
from onnx_preflight.pieces.axis_rules.table import Dependence, Dims, Follow, broadcast, first, rule


@rule("Transpose")
def _transpose(call: Call, result: Dims, axis: int) -> Dependence:
    return first(permutation(call)[axis])


@rule("Flatten Squeeze Unsqueeze")
def _regroup(call: Call, result: Dims, axis: int) -> Dependence:
    """Two axes follow each other if as many elements lie before each.

    In `[B, T, 64]` to `[B, T * 4, 16]`, one step along T is four along the new axis.
    """
    expect(call.node.op_type != "Squeeze" or bool(squeezed_axes(call)))
    source, before, length = call.shape(), product(result[:axis]), result[axis]
    for at, dim in enumerate(source):
        if dim == 1 or not equal(product(source[:at]), before):
            continue
        if equal(dim, length):
            return first(at)
        for factor in _leading_products(source[at + 1 :]):
            if equal(dim * factor, length):
                return Dependence({0: Follow(at, up=factor)})
        for factor in _leading_products(result[axis + 1 :]):
            if equal(length * factor, dim):
                return Dependence({0: Follow(at, down=factor)})
    raise Unknown


def _leading_products(dims: Dims) -> list[int]:
    products = (product(dims[: count + 1]) for count in range(len(dims)))
    return [each for each in products if isinstance(each, int) and each > 1]


@rule("Reshape")
def _reshape(call: Call, result: Dims, axis: int) -> Dependence:
    follows = _regroup(call, result, axis).follows
    source_axis = follows[0].axis
    target, zero_copies = reshape_operands(call)
    if zero_copies and source_axis != axis and source_axis < len(target):
        expect(target[source_axis] == -1 or at_least(target[source_axis], 1))
    if target[axis] == -1 or (zero_copies and target[axis] == 0 and source_axis == axis):
        return Dependence(follows)
    expect(call.has(1) and equal(target[axis], result[axis]))
    return Dependence(follows, (1, axis))


@rule("Expand")
def _expand(call: Call, result: Dims, axis: int) -> Dependence:
    from_end, target = len(result) - axis, call.sizes(1)
    follows = broadcast(call, [0], from_end)
    if len(target) < from_end or target[-from_end] == 1:
        return Dependence(follows)
    expect(not follows or equal(target[-from_end], call.shape()[-from_end]))
    return Dependence(follows, (1, len(target) - from_end))


@rule("ConstantOfShape")
def _fill(call: Call, result: Dims, axis: int) -> Dependence:
    expect(len(call.sizes(0)) == len(result))
    return Dependence({}, (0, axis))


@rule("Tile")
def _tile(call: Call, result: Dims, axis: int) -> Dependence:
    expect(call.sizes(1)[axis] == 1)
    return first(axis)


@rule("Trilu")
def _triangle(call: Call, result: Dims, axis: int) -> Dependence:
    """The diagonal is where `column - row = k`."""
    if axis < len(result) - 2:
        return first(axis)
    k = call.size(1) if call.has(1) else 0
    expect(at_least(k, -(2**62)) and at_least(2**62, k))  # so that moving it cannot overflow
    return Dependence({0: Follow(axis)}, diagonal=1 if axis == len(result) - 2 else -1)


@rule("Concat Split")
def _join_or_split(call: Call, result: Dims, axis: int) -> Dependence:
    expect(axis != call.axis(len(result)))
    count = len(call.inputs) if call.node.op_type == "Concat" else 1
    return Dependence(dict.fromkeys(range(count), Follow(axis)))


@rule("Slice")
def _slice(call: Call, result: Dims, axis: int) -> Dependence:
    """Along its own axis, a Slice must drop as many elements whatever the length."""
    named = {each[0]: (at, *each[1:]) for at, each in enumerate(slice_axes(call))}
    if axis not in named:
        return first(axis)
    position, start, end, step = named[axis]
    length, length_at = call.shape()[axis], None
    if isinstance(end, int) and end < 0:
        dropped: Int = -end
    elif at_least(end, length):
        dropped = 0
    else:
        expect(call.has(2) and at_least(end, 0))
        dropped, length_at = length - end, (2, position)
    if not isinstance(start, int) or not isinstance(dropped, int) or start < 0 or step != 1:
        raise Unknown
    follow = Follow(axis, grow=-start - dropped, front=-start, back=-dropped)
    return Dependence({0: follow}, length_at)


@rule("Pad")
def _pad(call: Call, result: Dims, axis: int) -> Dependence:
    front, back = pad_amounts(call).get(axis, (0, 0))
    if not isinstance(front, int) or not isinstance(back, int) or min(front, back) < 0:
        raise Unknown
    expect(front == back == 0 or pad_mode(call) != "wrap")
    return Dependence({0: Follow(axis, grow=front + back, front=front, back=back)})


@rule("Gather")
def _gather(call: Call, result: Dims, axis: int) -> Dependence:
    along, index_rank = call.axis(len(call.shape())), len(call.shape(1))
    if along <= axis < along + index_rank:
        return Dependence({1: Follow(axis - along)})
    return first(axis if axis < along else axis - index_rank + 1)
