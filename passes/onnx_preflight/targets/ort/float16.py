"""On the CPU, ONNX Runtime does float16 math in float32, and rounds where the graph's form says."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.analysis import Analysis
from onnx_preflight.graph import is_op


def may_round(node: ir.Node, facts: Analysis) -> bool:
    """Whether a node that only passes its input on may be where float16 math gets rounded.

    The runtime hands the float32 result of one op straight to the next, or to a Cast to float32.
    A node in between that has a float16 kernel, such as Identity, makes it round.
    """
    value = node.inputs[0]
    if value is None or facts[value].dtype != ir.DataType.FLOAT16:
        return False
    return value.producer() is not None and not is_op(value.producer(), "Constant")
