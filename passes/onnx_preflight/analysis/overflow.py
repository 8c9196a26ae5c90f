"""Integer results that their type cannot hold, in words."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.analysis.facts import is_sentinel, show_integer
from onnx_preflight.analysis.result import Analysis
from onnx_preflight.graph import label

_SEARCH = 256  # values to look through for the origin of a huge number


def describe_overflow(facts: Analysis, node: ir.Node, exact: int, dtype: str | None = None) -> str:
    """Name the operands, the result, and the sentinel that it came from."""
    operands = ", ".join(_operand(facts, value) for value in node.inputs if value is not None)
    dtype = dtype or str(facts[node.outputs[0]].dtype).lower()
    return f"{node.op_type}({operands}) is {exact}, outside {dtype}{sentinel_origin(facts, node)}"


def sentinel_origin(facts: Analysis, node: ir.Node) -> str:
    """A clause that names the nearest stored sentinel upstream, or nothing."""
    pending = [value for value in node.inputs if value is not None]
    for value in pending:
        producer, elements = value.producer(), facts[value].elements
        if producer is None or not producer.inputs:
            huge = next(filter(is_sentinel, elements or ()), None)
            if huge is not None:
                where = value.name if producer is None or not producer.name else label(producer)
                return f"; it comes from the sentinel {show_integer(huge)} in {where}"
        elif elements is not None and len(pending) < _SEARCH:
            pending += [v for v in producer.inputs if v is not None and v not in pending]
    return ""


def _operand(facts: Analysis, value: ir.Value) -> str:
    elements = facts[value].elements
    if elements is None or len(elements) > 8:
        return str(value.name)
    return f"{value.name} = {elements[0] if len(elements) == 1 else list(elements)}"
