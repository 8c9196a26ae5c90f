"""The element types at a node, which decide its kernel."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import onnx_ir as ir

from onnx_preflight.analysis import Analysis

Types = tuple[ir.DataType | None, ...]

# The last element type of each IR version. The types are numbered in the order that they came in.
_LAST_TYPE = {8: 16, 9: 20, 10: 22, 11: 23, 12: 24, 13: 26}


class NodeTypes(NamedTuple):
    """None stands for an operand that is omitted, is no tensor, or has an unknown type."""

    inputs: Types
    outputs: Types

    @classmethod
    def of(cls, node: ir.Node, facts: Analysis) -> NodeTypes:
        return cls(_types(node.inputs, facts), _types(node.outputs, facts))

    def at(self, slot: str) -> ir.DataType | None:
        """By a name such as `i0`, for the first input, or `o1`."""
        types, index = self.inputs if slot[0] == "i" else self.outputs, int(slot[1:])
        return types[index] if index < len(types) else None

    def newer_than(self, ir_version: int) -> ir.DataType | None:
        """A type that an IR version lacks."""
        last = _LAST_TYPE.get(ir_version)
        known = filter(None, (*self.inputs, *self.outputs))
        return next((dtype for dtype in known if last is not None and dtype > last), None)

    def __str__(self) -> str:
        return ", ".join(dtype.name.lower() for dtype in self.inputs if dtype)


def _types(values: Iterable[ir.Value | None], facts: Analysis) -> Types:
    def type_of(value: ir.Value | None) -> ir.DataType | None:
        if value is None or not value.name or facts[value].container is not None:
            return None
        stated = value.dtype if isinstance(value.type, ir.TensorType) else None
        return facts[value].dtype or stated or None

    return tuple(map(type_of, values))
