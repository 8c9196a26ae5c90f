"""For each op, which part of its operands a part of its result depends on.

A rule answers for one axis of the result. An operand either *follows* that axis, so that a band of
the result needs only a band of the operand, or it is read whole. A rule raises `Unknown` if the op
mixes the axis, as a Softmax does along its own, or if we cannot tell. Rules are pure.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from onnx_preflight.analysis import Analysis, Call, Int, Unknown

Dims = tuple[Int, ...]


@dataclass(frozen=True)
class Follow:
    """How an axis of a result follows an axis of an operand.

    The result's length is `(length * up + grow) // down`. If the operand is cut off at its front,
    the op pads where there was data, and the first `ceil(front / down)` results are wrong. `back`
    says the same of the other end. A Conv with a kernel of 3, a stride of 2 and pads of 1 has
    `down=2, grow=1, front=1, back=1`. A Slice that drops the first element has `front=-1`.
    """

    axis: int
    up: int = 1
    down: int = 1
    grow: int = 0
    front: int = 0
    back: int = 0

    @property
    def is_one_to_one(self) -> bool:
        return self == Follow(self.axis)


@dataclass(frozen=True)
class Dependence:
    """What one axis of a node's results depends on.

    Attributes:
        follows: By the operand's index. Any other operand is read whole.
        length_at: The operand, and the position in it, that spells out where the axis ends, as a
            Reshape's target does. For a shorter result it must be lowered by as much. If no
            operand follows, the result is the same all along the axis, and has that length.
        diagonal: For a Trilu, what is added to its `k` for each element that is cut off in front.
    """

    follows: dict[int, Follow]
    length_at: tuple[int, int] | None = None
    diagonal: int = 0


_Rule = Callable[[Call, Dims, int], Dependence]
_RULES: dict[str, _Rule] = {}


def rule_of(node: ir.Node) -> _Rule | None:
    return _RULES.get(f"{node.domain}.{node.op_type}" if node.domain else node.op_type)


def dependence(node: ir.Node, axis: int, facts: Analysis) -> Dependence | None:
    """What this axis of the node's results depends on, or None if it cannot be cut into bands."""
    rule = rule_of(node)
    dims = facts[node.outputs[0]].dims if node.outputs else None
    has_one_result = not any(value.uses() or value.is_graph_output() for value in node.outputs[1:])
    if rule is None or dims is None or axis >= len(dims):
        return None
    if not has_one_result and node.op_type not in ("Split", "TopK"):
        return None
    try:
        found = rule(facts.call(node), dims, axis)
    except Unknown:
        return None
    return found if found.follows or found.length_at else None


def rule(ops: str) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(ops.split(), rule))
        return rule

    return register


def first(axis: int) -> Dependence:
    return Dependence({0: Follow(axis)})


def broadcast(call: Call, indices: range | list[int], from_end: int) -> dict[int, Follow]:
    """The operands that are not 1, nor too short, on an axis that is counted from the end."""
    shapes = {index: call.shape(index) for index in indices if call.has(index)}
    return {
        index: Follow(len(dims) - from_end)
        for index, dims in shapes.items()
        if len(dims) >= from_end and dims[-from_end] != 1
    }
