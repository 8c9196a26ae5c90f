"""Running one node on constant arrays, with the kernels that the analysis itself uses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_preflight.analysis import kernels
from onnx_preflight.analysis.call import MALFORMED, Call
from onnx_preflight.analysis.facts import INTEGER_RANGES, Fact
from onnx_preflight.analysis.kernels import ARITHMETIC, MOVES, Array
from onnx_preflight.analysis.result import Analysis

_MAX_COMPUTED = 2**14  # elements, for arithmetic in Python integers


class Overflow(NamedTuple):
    """An integer result that its type cannot hold, and what the runtime makes of it."""

    exact: int
    wrapped: int


class Evaluation(NamedTuple):
    """A node's result, and the first element of it that overflowed."""

    array: Array
    overflow: Overflow | None = None


def can_evaluate(node: ir.Node) -> bool:
    """Whether `evaluate_node` has a kernel for the node's op."""
    op = node.op_type
    return node.domain == "" and (op in MOVES or op in ARITHMETIC or op == "ConstantOfShape")


def evaluate_node(
    facts: Analysis, node: ir.Node, arrays: Sequence[Array | None]
) -> Evaluation | None:
    """A node's result on these inputs, where an omitted one is None.

    Returns None if the result's type or shape is not proven, if runtimes disagree about it, if
    it is too large to compute, or if the node is malformed.
    """
    result = facts[node.outputs[0]]
    if not can_evaluate(node) or result.dtype is None or result.count is None:
        return None
    computed = result.count if node.op_type in ARITHMETIC else 0
    inputs = [None if array is None else _operand(array, computed) for array in arrays]
    try:
        return _run(Call(facts.call(node).engine, node, inputs), result, arrays)
    except MALFORMED:
        return None


def _operand(array: Array, computed: int) -> Fact:
    dtype = ir.DataType.from_numpy(array.dtype)
    if dtype in INTEGER_RANGES and max(array.size, computed) <= _MAX_COMPUTED:
        return Fact(dtype, array.shape, tuple(map(int, array.flat)))
    return Fact(dtype, array.shape)


def _run(call: Call, result: Fact, arrays: Sequence[Array | None]) -> Evaluation:
    assert result.dtype is not None and result.dims is not None
    op, dims, dtype = call.node.op_type, result.dims, result.dtype.numpy()
    if op == "ConstantOfShape":
        fill = call.attr("value")
        return Evaluation(np.full(dims, 0 if fill is None else fill.numpy().flat[0], dtype))
    if op in MOVES:
        present = [array for array in arrays if array is not None]
        return Evaluation(MOVES[op](call, dims, *present).reshape(dims))
    for index in range(len(arrays)):
        if call.has(index):
            call.elements(index)
    exact = kernels.compute(call, result)
    held = kernels.wrapped(call, result, exact)
    overflows = (Overflow(a, b) for a, b in zip(exact, held) if a != b)
    return Evaluation(np.array(held, dtype).reshape(dims), next(overflows, None))
