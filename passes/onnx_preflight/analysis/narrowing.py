"""Which int64 work gives the same numbers in int32."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_preflight.analysis.facts import Fact
from onnx_preflight.analysis.rules import span_of
from onnx_preflight.analysis.symbolic import lower, upper
from onnx_preflight.dims import INT32_MAX

COMPARISONS = frozenset({"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
_ON_ALL_OPERANDS = COMPARISONS | {"Add", "Concat", "Div", "Mul", "Range", "Sub"}
_ON_THE_FIRST = frozenset(
    {"Cast", "Expand", "Gather", "Neg", "Reshape"}
    | {"Slice", "Squeeze", "Tile", "Transpose", "Unsqueeze"}
)
_WITH_INDICES = frozenset({"Gather", "GatherElements", "ScatterElements"})


def number_operands(node: ir.Node) -> Sequence[int]:
    """The operands that a node computes with, if their integer type only matters on overflow."""
    if node.domain:
        return ()
    if node.op_type in _ON_ALL_OPERANDS:
        return range(len(node.inputs))
    if node.op_type in _ON_THE_FIRST:
        return (0,)
    return (1, 2) if node.op_type == "Where" else ()


def index_operands(node: ir.Node) -> Sequence[int]:
    """The operands that are indices, and may have either type."""
    return (1,) if not node.domain and node.op_type in _WITH_INDICES else ()


def fits_int32(fact: Fact) -> bool:
    """Whether each element is proven to be an int32."""
    span = span_of(fact)
    if span is None or span.wrapped:
        return False
    return lower(span.least) >= -INT32_MAX - 1 and upper(span.most) <= INT32_MAX


def is_same_in_int32(node: ir.Node, operands: Sequence[Fact], result: Fact) -> bool:
    """Whether a node gives the same numbers when its `number_operands` are made int32."""
    if not all(map(fits_int32, operands)):
        return False
    if node.op_type == "Range":  # its kernel subtracts the start from the limit in their type
        start, limit = operands[0].elements, operands[1].elements
        if not start or not limit:
            return False
        return fits_int32(Fact(ir.DataType.INT64, (), (limit[0] - start[0],)))
    return result.dtype != ir.DataType.INT64 or fits_int32(result)
