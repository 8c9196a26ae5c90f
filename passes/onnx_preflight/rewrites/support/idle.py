"""Nodes that are proven to do nothing, and shape operands that need not be computed."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.analysis import (
    Analysis,
    Int,
    Unknown,
    at_least,
    axis_length,
    equal,
    slice_bounds,
)

_BY_SHAPE = frozenset({"Expand", "Flatten", "Reshape", "Tile"})
_CANDIDATES = _BY_SHAPE | {"Cast", "CastLike", "Concat", "Pad", "Slice"}


def does_nothing(node: ir.Node, facts: Analysis) -> bool:
    """Whether a standard node's output is its first input."""
    op = node.op_type
    if op not in _CANDIDATES or not node.inputs or node.inputs[0] is None:
        return False
    before, after = facts[node.inputs[0]], facts[node.outputs[0]]
    if op in ("Cast", "CastLike"):
        # Between float8 types, a Cast saturates infinities.
        return (
            before.dtype is not None
            and before.dtype == after.dtype
            and "FLOAT8" not in before.dtype.name
        )
    if op == "Concat":
        return len(node.inputs) == 1
    if op in _BY_SHAPE:
        if before.dims is None or after.dims is None or len(before.dims) != len(after.dims):
            return False
        return all(map(equal, before.dims, after.dims))
    call = facts.call(node)
    try:
        if op == "Pad":
            return all(pad == 0 for pad in call.elements(1, "pads"))
        return all(bound.takes_all(axis_length(call, bound.axis)) for bound in slice_bounds(call))
    except Unknown:
        return False


def constant_target(node: ir.Node, facts: Analysis) -> list[int] | None:
    """A constant that can stand for the computed shape operand of a Reshape or an Expand."""
    if len(node.inputs) != 2 or facts[node.inputs[1]].constant is not None:
        return None
    before, after = facts[node.inputs[0]].dims, facts[node.outputs[0]].dims
    if before is None or after is None:
        return None
    return (_reshape_target if node.op_type == "Reshape" else _expand_target)(before, after)


def _reshape_target(before: tuple[Int, ...], after: tuple[Int, ...]) -> list[int] | None:
    """0 copies the dim in the same place. -1 is exact only if no other dim can be 0."""
    target = []
    for axis, dim in enumerate(after):
        if isinstance(dim, int) and dim > 0:
            target.append(dim)
        else:
            target.append(0 if axis < len(before) and equal(dim, before[axis]) else -1)
    others = [dim for dim, entry in zip(after, target) if entry != -1]
    if -1 in target and (len(others) < len(after) - 1 or not all(at_least(d, 1) for d in others)):
        return None
    return target


def _expand_target(before: tuple[Int, ...], after: tuple[Int, ...]) -> list[int] | None:
    """1 keeps a dim as it is."""
    padded = (1,) * (len(after) - len(before)) + before
    target = [
        new if isinstance(new, int) else 1 if equal(old, new) else -1
        for old, new in zip(padded, after)
    ]
    return None if -1 in target else target
