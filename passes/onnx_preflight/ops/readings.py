"""The operands of the ops that move data, with defaults filled in and axes counted from the front.

A reading raises `Unknown` if an operand is not known, or if the kernel would refuse it whatever
the sizes. What the operands do to sizes is up to the shape rules, which start from these readings.
"""

from __future__ import annotations

from onnx_preflight.errors import Unknown
from onnx_preflight.ops.operands import Number, Operands, expect, normalized

_PAD_MODES = ("constant", "edge", "reflect", "wrap")


def slice_axes(op: Operands[Number]) -> list[tuple[int, int | Number, int | Number, int | Number]]:
    """The axis, start, end and step of each axis that a Slice names."""
    starts, ends = op.vector("starts"), op.vector("ends")
    steps = op.vector("steps") if op.is_given("steps") else (1,) * len(starts)
    expect(len(starts) == len(ends) == len(steps) and 0 not in steps)
    return list(zip(_distinct_axes(op, len(starts)), starts, ends, steps))


def pad_amounts(op: Operands[Number]) -> dict[int, tuple[int | Number, int | Number]]:
    """What a Pad adds before and after each axis that it names. A negative amount crops."""
    pads = op.vector("pads")
    count = len(pads) // 2
    expect(len(pads) == 2 * count and (op.is_given("axes") or op.rank() in (None, count)))
    return dict(zip(_distinct_axes(op, count), zip(pads[:count], pads[count:])))


def pad_mode(op: Operands[Number]) -> str:
    mode = op.str_attr("mode", "constant")
    expect(mode in _PAD_MODES)
    return mode


def _distinct_axes(op: Operands[Number], count: int) -> list[int]:
    """`axes`, by default the first `count`. One stays negative if the data's rank is unknown."""
    axes = list(op.constants("axes") if op.is_given("axes") else range(count))
    if (rank := op.rank()) is not None:
        axes = [normalized(axis, rank) for axis in axes]
    expect(len(axes) == len(set(axes)) == count)
    return axes


def reshape_operands(op: Operands[Number]) -> tuple[tuple[int | Number, ...], bool]:
    """A Reshape's target, and whether a 0 in it copies the data's dim. A -1 takes what is left."""
    target = op.vector("shape")
    expect(target.count(-1) <= 1 and all(x >= -1 for x in target if isinstance(x, int)))
    return target, not op.flag("allowzero")


def permutation(op: Operands[Number]) -> tuple[int, ...]:
    """For each axis of a Transpose's result, the axis of the data that it is."""
    if not op.has_attr("perm"):
        return tuple(reversed(range(_known_rank(op))))
    perm = op.ints_attr("perm")
    expect(sorted(perm) == list(range(len(perm))) and op.rank() in (None, len(perm)))
    return perm


def squeezed_axes(op: Operands[Number]) -> list[int]:
    """The axes that a Squeeze names, in rising order. With none, it drops every dim of 1."""
    axes = op.constants("axes") if op.is_given("axes") else ()
    return sorted({normalized(axis, _known_rank(op)) for axis in axes})


def unsqueezed_axes(op: Operands[Number]) -> list[int]:
    """The axes of the result that an Unsqueeze adds, in rising order."""
    axes = op.constants("axes", or_scalar=True)
    added = {normalized(axis, _known_rank(op) + len(axes)) for axis in axes}
    expect(len(added) == len(axes))
    return sorted(added)


def reduced_axes(op: Operands[Number]) -> list[int]:
    """The axes that a Reduce op collapses, in rising order."""
    axes = op.constants("axes", or_scalar=True) if op.is_given("axes") else ()
    if not axes:
        return [] if op.flag("noop_with_empty_axes") else list(range(_known_rank(op)))
    return sorted({normalized(axis, _known_rank(op)) for axis in axes})


def _known_rank(op: Operands[Number]) -> int:
    if (rank := op.rank()) is None:
        raise Unknown
    return rank
