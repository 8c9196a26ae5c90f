"""The numbers at which a node starts to behave differently."""

from __future__ import annotations

import math
from typing import NamedTuple

import onnx_ir as ir

from onnx_preflight.analysis import INTEGER_RANGES
from onnx_preflight.graph import is_op
from onnx_preflight.sizes import InputConstraints

COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")

_NO_LIMIT = 2**62  # a bound beyond this stands for none
_BY_OP = {
    "Round": (0.5, 1.5, 2.5, -0.5),
    "Floor": (1, -1),
    "Ceil": (1, -1),
    "Exp": (89,),  # overflows fp32
    "IsNaN": (math.nan,),
    "IsInf": (math.inf, -math.inf),
}
# Where a type stops holding every integer, overflows, and underflows.
_BY_TYPE = {
    ir.DataType.FLOAT16: (2048, 65504, 3e-8),
    ir.DataType.BFLOAT16: (256,),
    ir.DataType.FLOAT: (2**24,),
}


class Threshold(NamedTuple):
    op_type: str
    number: float


def thresholds(node: ir.Node, constraints: InputConstraints) -> list[Threshold]:
    """A node's bounds, divisors and rounding ties, and the limits of the type that it casts to."""
    if not node.inputs or node not in constraints.live:
        return []
    source = constraints.fact(node.inputs[0]).dtype
    is_integer = source is not None and source.is_integer()
    numbers: list[float] = list(_BY_OP.get(node.op_type, ()))
    if is_op(node, "Equal") and len(set(node.inputs)) == 1 and not is_integer:
        numbers = [math.nan]  # the one value that differs from itself
    elif is_op(node, *COMPARISONS, "Min", "Max", "Clip", "Mod") or (
        is_op(node, "Div") and is_integer
    ):
        numbers = [x for value in node.inputs for x in constraints.constant(value, 8) or ()]
        numbers += [a.value for a in node.attributes.values() if a.type is ir.AttributeType.FLOAT]
        numbers = [x for x in numbers if abs(x) < _NO_LIMIT]
    elif is_op(node, "Cast", "CastLike") and source is not None:
        target = constraints.fact(node.outputs[0]).dtype
        if target in _BY_TYPE and target != source and (is_integer or source.itemsize > 2):
            numbers = list(_BY_TYPE[target])
        elif target in INTEGER_RANGES and target is not ir.DataType.BOOL:
            # A float that is too large for the integer has no defined result.
            limits = INTEGER_RANGES[target] if is_integer else (0.5, -0.5)
            numbers = [x for x in limits if abs(x) < _NO_LIMIT]
    return [Threshold(node.op_type, number) for number in numbers]
