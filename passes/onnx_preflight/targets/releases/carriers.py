"""A carrier is a wider integer type in which an op gives the same numbers, and has a kernel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_preflight.analysis import INTEGER_RANGES, holds_exactly
from onnx_preflight.graph import is_op
from onnx_preflight.targets.releases.operand_types import NodeTypes

_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")


class Carrier(NamedTuple):
    """The type to cast the operands to, and the type to cast the result back to, if any."""

    wide: ir.DataType
    result: ir.DataType | None


def carried_operands(node: ir.Node) -> Sequence[int]:
    """The inputs whose elements a node only compares, or picks from."""
    if is_op(node, "Max", "Min", *_COMPARISONS):
        return range(len(node.inputs))
    if is_op(node, "Where"):
        return (1, 2)
    return (0,) if is_op(node, "Trilu") else ()


def carriers(node: ir.Node, types: NodeTypes) -> Iterator[tuple[Carrier, NodeTypes]]:
    """Each carrier for a node, the narrowest first, and the node's types in it."""
    positions = carried_operands(node)
    narrow = types.at(f"i{positions[0]}") if positions else None
    for wide in (ir.DataType.INT32, ir.DataType.INT64):
        if narrow in INTEGER_RANGES and narrow != wide and holds_exactly(wide, narrow):
            inputs = tuple(wide if i in positions else t for i, t in enumerate(types.inputs))
            if is_op(node, *_COMPARISONS):
                yield Carrier(wide, None), NodeTypes(inputs, types.outputs)
            else:
                yield Carrier(wide, narrow), NodeTypes(inputs, (wide,))
