"""Nodes that are proven to do nothing, and shape operands that need not be computed."""

from __future__ import annotations

from collections.abc import Sequence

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
from onnx_preflight.ops import pad_amounts
from onnx_preflight.rewrites.support.context import PassContext

# These change nothing if they keep the shape.
_BY_SHAPE = frozenset({"Expand", "Flatten", "Reshape", "Tile"})
_CANDIDATES = _BY_SHAPE | {"Cast", "CastLike", "Concat", "Pad", "Slice"}


def does_nothing(node: ir.Node, facts: Analysis) -> bool:
    """Whether a standard node's output is its first input."""
    op = node.op_type
    if op not in _CANDIDATES or not node.inputs or node.inputs[0] is None:
        return False
    before, after = facts[node.inputs[0]], facts[node.outputs[0]]
    if op in ("Cast", "CastLike"):
        if before.dtype is None or before.dtype != after.dtype:
            return False
        return "FLOAT8" not in before.dtype.name  # there, a Cast saturates infinities
    if op == "Concat":
        return len(node.inputs) == 1
    if op in _BY_SHAPE:
        return same_dims(before.dims, after.dims)
    call = facts.call(node)
    try:
        if op == "Pad":
            return all(pair == (0, 0) for pair in pad_amounts(call).values())
        return all(bound.takes_all(axis_length(call, bound.axis)) for bound in slice_bounds(call))
    except Unknown:
        return False


def same_dims(a: Sequence[Int] | None, b: Sequence[Int] | None) -> bool:
    return a is not None and b is not None and len(a) == len(b) and all(map(equal, a, b))


def make_target_constant(context: PassContext, node: ir.Node) -> None:
    """Replace the computed shape operand of a Reshape or an Expand, if a constant is exact."""
    edit, facts = context.edit, context.facts
    if len(node.inputs) != 2 or facts[node.inputs[1]].constant is not None:
        return
    before, after = facts[node.inputs[0]].dims, facts[node.outputs[0]].dims
    if before is None or after is None:
        return
    target = (reshape_target if node.op_type == "Reshape" else _expand_target)(before, after)
    if target is not None and edit.can_store(node.graph, ir.DataType.INT64):
        edit.set_input(node, 1, edit.integers(node.graph, target))
        edit.set_attribute(node, "allowzero", None)  # a 0 in the target copies a dim
        context.applied(node, f"its target is now the constant {target}")


def reshape_target(before: tuple[Int, ...], after: tuple[Int, ...]) -> list[int] | None:
    """Each dim as a number, as 0 if it is the input's dim in that place, or else as -1."""
    target = []
    for axis, dim in enumerate(after):
        if isinstance(dim, int) and dim > 0:
            target.append(dim)
        elif axis < len(before) and equal(dim, before[axis]):
            target.append(0)
        else:
            target.append(-1)
    if -1 not in target:
        return target
    # The runtime finds the -1 by dividing by the other dims: [0, -1] fails on an empty batch.
    others = [dim for dim, entry in zip(after, target) if entry != -1]
    is_exact = target.count(-1) == 1 and all(at_least(dim, 1) for dim in others)
    return target if is_exact else None


def _expand_target(before: tuple[Int, ...], after: tuple[Int, ...]) -> list[int] | None:
    """Each dim as a number, or as 1 if it stays as it is."""
    padded = (1,) * (len(after) - len(before)) + before
    target = []
    for old, new in zip(padded, after):
        if isinstance(new, int):
            target.append(new)
        elif equal(old, new):
            target.append(1)
        else:
            return None
    return target
