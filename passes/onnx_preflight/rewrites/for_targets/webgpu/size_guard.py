"""Make a model fail beyond the sizes that a rewrite is right for."""

from __future__ import annotations

import re
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnx_preflight.dims import InputAxis
from onnx_preflight.graph import SIZE_GUARD
from onnx_preflight.rewrites.support import Editor


def guarded_zero(edit: Editor, graph: ir.Graph, limits: Mapping[InputAxis, int]) -> ir.Value:
    """An int32 zero whose computation fails if an axis of an input is longer than its limit.

    It is `Reshape([0], [1 + excess])`. Every backend works out a Reshape's sizes on the host and
    refuses this one, where a shader would let an index that is out of range pass.
    """
    first, inputs = graph[0], {value.name: value for value in graph.inputs}

    def op(op_type: str, *operands: ir.Value, **attributes: int) -> ir.Value:
        result = edit.insert(first, op_type, operands, **attributes)
        mark_as_guard(edit, result)
        return result

    zero, one = edit.integers(graph, [0]), edit.integers(graph, [1])
    result = zero
    for axis, limit in limits.items():
        size = op("Gather", op("Shape", inputs[axis.input]), edit.integers(graph, [axis.axis]))
        is_over = op("Greater", size, edit.integers(graph, [limit]))
        result = op("Reshape", result, op("Add", op("Cast", is_over, to=ir.DataType.INT64), one))
        # The runtime's error names the node.
        mark_as_guard(edit, result, re.sub(r"\W", "_", f"{axis.dim}_must_be_at_most_{limit}"))
    scalar = op("Gather", result, edit.constant(graph, np.array(0, np.int64)))
    return op("Cast", scalar, to=ir.DataType.INT32)


def mark_as_guard(edit: Editor, value: ir.Value, purpose: str = "step") -> None:
    """Keep later passes off the node that makes a value: where it runs, it changes nothing."""
    node = value.producer()
    assert node is not None
    node.name = edit.names.fresh(f"{SIZE_GUARD}{purpose}")
