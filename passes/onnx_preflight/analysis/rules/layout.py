"""Ops that rearrange, join, split or pad."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from onnx_preflight import ops
from onnx_preflight.analysis.call import MICROSOFT, Call, register_rule
from onnx_preflight.analysis.facts import Fact, Need
from onnx_preflight.analysis.symbolic import (
    Expr,
    Int,
    at_least,
    ceildiv,
    differ,
    equal,
    exact_quotient,
    floordiv,
    maximum,
    product,
    samples,
    select,
    total,
)
from onnx_preflight.ops import expect, normalized

_MAX_MAYBE_EMPTY = 8  # operands of one Concat that may be empty; each adds a case to its dims


def target_dims(call: Call, dims: Sequence[Int]) -> list[Int | None]:
    """The dims that a Reshape asks of data with these dims, and None for its -1.

    Gives up if an entry may be invalid, or is -1 in some runs only.
    """
    target, zero_copies = ops.reshape_operands(call)
    wanted = [_target_dim(x, dims[axis:], zero_copies) for axis, x in enumerate(target)]
    expect(wanted.count(None) == target.count(-1))
    return wanted


def _target_dim(entry: Int, dims_from_here: Sequence[Int], zero_copies: bool) -> Int | None:
    if at_least(entry, 1 if zero_copies else 0):
        return entry
    if dims_from_here and at_least(entry, 0):
        return select(entry, entry, dims_from_here[0])
    return None


@register_rule("Reshape")
def _reshape(call: Call) -> Fact:
    (target, zero_copies), dims = ops.reshape_operands(call), call.fact().dims
    out: list[Int | None] = []
    for axis, entry in enumerate(target):
        if entry != -1 and -1 in target:
            entry = call.at_least(entry, 0)  # only one entry may be -1
        if call.context.for_report and min(samples(entry), default=-1) >= 0:
            entry = maximum(entry, 0)  # no interval shows that `2*T*T - T` is never -1
        dim = _target_dim(entry, (dims or ())[axis:], zero_copies)
        if dim is None and dims is not None and at_least(entry, 0):  # a 0 has no dim to copy
            dim = call.at_least(entry, 1)
        out.append(dim)
    known = [dim for dim in out if dim is not None]
    if dims is not None and len(known) == len(out):
        _same_count(call, dims, known)
    elif dims is not None and len(known) == len(out) - 1:
        axis = out.index(None)
        if target[axis] == -1 and zero_copies:  # a zero would leave -1 undecided
            known = [call.at_least(dim, 1) for dim in known]
            dims = tuple(map(call.context.current, dims))
        if target[axis] == -1 or all(at_least(dim, 1) for dim in known):
            out[axis] = _inferred(call, dims, known)
    return call.result(out)


def _cancelled(a: Sequence[Int], b: Sequence[Int]) -> tuple[list[Int], list[Int], list[Int]]:
    """Two lists of factors without those that they share, and then the shared ones."""
    left, right = Counter(a), Counter(b)
    only_left, only_right, shared = left - right, right - left, right & left
    return list(only_left.elements()), list(only_right.elements()), list(shared.elements())


def _factors(dims: Sequence[Int]) -> list[Int]:
    """The dims, with a plain product such as `B*T` taken apart."""
    found: list[Int] = []
    for dim in dims:
        parts = dim.terms[0][0] if isinstance(dim, Expr) else ()
        found += parts if product(parts) == dim and parts else [dim]
    return found


def _same_count(call: Call, dims: Sequence[Int], out: Sequence[Int]) -> None:
    """[B, N] becomes [B, 6] if N is 6, but also if B is 0: shared factors become guards."""
    left, right, shared = _cancelled(_factors(dims), _factors(out))
    a, b = product(left), product(right)
    if a != b:
        call.require(Need.EQUAL, a, b, (0, None), (1, None), only_if=shared)


def _inferred(call: Call, dims: Sequence[Int], others: Sequence[Int]) -> Int | None:
    """What -1 stands for. With `allowzero`, ONNX Runtime leaves the zeros out of both counts."""
    left, right, shared = _cancelled(dims, others)
    a, b = product(left), product(right)
    plain = exact_quotient(a, b) if b != 0 else 0
    if plain is None:
        call.require(Need.MULTIPLE, a, b, (0, None), (1, None), only_if=[b, *shared])
        plain = floordiv(a, b)
    if all(at_least(dim, 1) for dim in others):
        return plain
    filled = [product(select(dim, dim, 1) for dim in side) for side in (left, right)]
    return select(product(others), plain, floordiv(*filled))


@register_rule("Flatten")
def _flatten(call: Call) -> Fact:
    dims, axis = call.shape(), call.int_attr("axis", 1)
    expect(-len(dims) <= axis <= len(dims))
    return call.result((product(dims[:axis]), product(dims[axis:])))


@register_rule("Squeeze")
def _squeeze(call: Call) -> Fact:
    dims, dropped = call.shape(), ops.squeezed_axes(call)
    if not dropped:
        # ONNX's own inference would guess here, and drops nothing if `axes` is there but empty.
        is_decided = all(dim == 1 or differ(dim, 1) for dim in dims)
        if not is_decided or (call.is_given("axes") and 1 in dims):
            return call.result(None)
        return call.result([dim for dim in dims if dim != 1])
    for axis in dropped:
        call.same(dims[axis], 1, (0, axis))
    return call.result([dim for axis, dim in enumerate(dims) if axis not in dropped])


@register_rule("Unsqueeze")
def _unsqueeze(call: Call) -> Fact:
    dims = list(call.shape())
    for axis in ops.unsqueezed_axes(call):
        dims.insert(axis, 1)
    return call.result(dims)


@register_rule("Transpose")
def _transpose(call: Call) -> Fact:
    dims = call.shape()
    return call.result([dims[axis] for axis in ops.permutation(call)])


@register_rule("Concat")
def _concat(call: Call) -> Fact:
    shapes = [call.shape(index) for index in range(len(call.inputs))]
    return call.result(concatenated(call, shapes, call.axis(len(call.shape()), 1)))


@register_rule("QLinearConcat", domain=MICROSOFT)
def _quantized_concat(call: Call) -> Fact:
    """The result's scale and zero point come first, and each operand brings its own two."""
    shapes = [call.shape(index) for index in range(2, len(call.inputs), 3)]
    return Fact(call.dtype(1), tuple(concatenated(call, shapes, call.axis(len(call.shape(2)), 1))))


def concatenated(call: Call, shapes: Sequence[tuple[Int, ...]], axis: int) -> list[Int]:
    """ONNX Runtime checks no dim of an empty operand, and takes the first non-empty one's."""
    expect(len({len(shape) for shape in shapes}) == 1 and axis < len(shapes[0]))
    traced = call.node.op_type == "Concat"
    dims = list(shapes[0])
    dims[axis] = total(shape[axis] for shape in shapes)
    for other in range(len(dims)):
        if other == axis or all(equal(shape[other], dims[other]) for shape in shapes):
            continue
        full = [i for i, shape in enumerate(shapes) if all(at_least(dim, 1) for dim in shape)]
        first = full[0] if full else 0
        for index, shape in enumerate(shapes):
            if not equal(shape[other], shapes[first][other]):
                ends = [(i, other) for i in (first, index)] if traced else []
                a, b = shapes[first][other], shape[other]
                call.require(Need.EQUAL, a, b, *ends, only_if=(*shapes[first], *shape))
        dims[other] = shapes[first][other]
        if not full:  # which operands are empty depends on the sizes
            expect(len(shapes) <= _MAX_MAYBE_EMPTY)
            for shape in shapes[1:]:  # the non-empty ones agree, so the last will do
                dims[other] = select(product(shape), shape[other], dims[other])
    return dims


@register_rule("Split")
def _split(call: Call) -> list[Fact]:
    dims, count = call.shape(), len(call.node.outputs)
    expect(count > 0)
    axis = call.axis(len(dims))
    if (call.has(1) and call.fact(1).count != 0) or call.ints_attr("split"):
        sizes = [call.at_least(size, 0) for size in call.vector("split")]
        call.same(dims[axis], total(sizes), (0, axis), (1, None))
    elif call.has_attr("num_outputs"):  # the last part may be shorter
        size = ceildiv(dims[axis], count)
        call.at_least(dims[axis], size * (count - 1), (0, axis))
        sizes = [size] * (count - 1) + [dims[axis] - size * (count - 1)]
    else:
        if exact_quotient(dims[axis], count) is None:
            call.require(Need.MULTIPLE, dims[axis], count, (0, axis))
        sizes = [dims[axis] // count] * count
    return [call.result(replaced(dims, axis, size)) for size in sizes]


def replaced(dims: Sequence[Int | None], axis: int, *new: Int | None) -> tuple[Int | None, ...]:
    return (*dims[:axis], *new, *dims[axis + 1 :])


@register_rule("Expand")
def _expand(call: Call) -> Fact:
    target = [call.at_least(dim, 0, (1, None)) for dim in call.sizes(1)]
    return call.result(call.broadcast(call.shape(), target))


@register_rule("Tile")
def _tile(call: Call) -> Fact:
    dims, repeats = call.shape(), call.sizes(1)
    expect(len(repeats) == len(dims))
    return call.result([dim * times for dim, times in zip(dims, repeats)])


@register_rule("Pad")
def _pad(call: Call) -> Fact:
    dims, reflects = list(call.shape()), ops.pad_mode(call) == "reflect"
    for axis, (before, after) in ops.pad_amounts(call).items():
        # A reflection leaves out the edge itself, so padding by 2 takes 3 elements.
        if reflects and (reach := maximum(before, after, 0)) != 0:
            call.require(Need.AT_LEAST, dims[axis], reach + 1, (0, axis), only_if=(reach, *dims))
        dims[axis] = call.at_least(dims[axis] + before + after, 0)
    return call.result(dims)


@register_rule("CenterCropPad")
def _center_crop_pad(call: Call) -> Fact:
    dims = list(call.shape())
    axes = call.ints_attr("axes") if call.has_attr("axes") else range(len(dims))
    sizes = call.sizes(1)
    expect(len(sizes) == len(axes))
    for axis, size in zip(axes, sizes):
        dims[normalized(axis, len(dims))] = size
    return call.result(dims)


@register_rule("DepthToSpace", "SpaceToDepth")
def _blocks(call: Call) -> Fact:
    batch, channels, height, width = call.shape(rank=4)
    block = call.int_attr("blocksize", least=1)
    if call.node.op_type == "DepthToSpace":
        return call.result((batch, channels // block**2, height * block, width * block))
    for axis, dim in ((2, height), (3, width)):
        if exact_quotient(dim, block) is None:
            call.require(Need.MULTIPLE, dim, block, (0, axis))
    return call.result((batch, channels * block**2, height // block, width // block))
