"""Running one node on constant arrays."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_preflight.analysis.call import RULES, Call
from onnx_preflight.analysis.evaluation.arithmetic import IEEE_OPS, compute
from onnx_preflight.analysis.evaluation.placing import PLACING
from onnx_preflight.analysis.facts import FLOAT_BITS, INTEGER_RANGES, MAX_ELEMENTS, Fact
from onnx_preflight.analysis.result import Analysis
from onnx_preflight.analysis.rules import ARITHMETIC, MOVES, Array, computed, fits_in_numpy
from onnx_preflight.analysis.symbolic import Unknown
from onnx_preflight.ops import expect

_MAX_COMPUTED = 2**14  # elements, for arithmetic in Python integers
_MOVING = {**MOVES, **PLACING}
_WITH_KERNEL = ARITHMETIC | IEEE_OPS | _MOVING.keys() | {"ConstantOfShape"}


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
    return node.domain == "" and node.op_type in _WITH_KERNEL


def only_moves_data(node: ir.Node) -> bool:
    """Whether a node that has a kernel copies elements, and so works on any type."""
    is_move = node.op_type in _MOVING or node.op_type == "ConstantOfShape"
    reduction = node.attributes.get("reduction")
    return is_move and (reduction is None or reduction.value == "none")


def evaluate_node(
    facts: Analysis, node: ir.Node, arrays: Sequence[Array | None]
) -> Evaluation | None:
    """A node's result on these inputs, where an omitted one is None.

    Returns None if the result's type or shape is not proven, if runtimes disagree about it, if
    it is too large to compute, or if the node is malformed.
    """
    return evaluate_call(facts.call(node), facts[node.outputs[0]], arrays)


def evaluate_call(call: Call, result: Fact, arrays: Sequence[Array | None]) -> Evaluation | None:
    """Like `evaluate_node`, given the node's call and the fact about its result."""
    if not can_evaluate(call.node) or result.dtype is None or result.count is None:
        return None
    try:
        return _run(_call_on(call, arrays, MAX_ELEMENTS), result, arrays)
    except Unknown:
        return None


def _call_on(call: Call, arrays: Sequence[Array | None], most_elements: int) -> Call:
    inputs = [None if array is None else _operand(array, most_elements) for array in arrays]
    return Call(call.node, inputs, call.frame)


def _operand(array: Array, most_elements: int) -> Fact:
    dtype = ir.DataType.from_numpy(array.dtype)
    if dtype in INTEGER_RANGES and array.size <= most_elements:
        return Fact(dtype, array.shape, tuple(map(int, array.ravel().tolist())))
    if dtype in FLOAT_BITS and array.ndim == 0 and np.isfinite(array):  # as a Range reads them
        return Fact(dtype, (), (float(array),))
    return Fact(dtype, array.shape)


def _run(call: Call, result: Fact, arrays: Sequence[Array | None]) -> Evaluation:
    assert result.dtype is not None and result.dims is not None
    op, dims = call.node.op_type, result.dims
    # Kernels rely on the rule's checks, and `result` may come from ONNX's inference instead.
    by_rule = RULES["", op](call)
    expect(isinstance(by_rule, Fact) and by_rule.dims == dims and by_rule.dtype == result.dtype)
    expect(fits_in_numpy(dims) and result.dtype != ir.DataType.UNDEFINED)
    dtype = result.dtype.numpy()
    if op == "ConstantOfShape":
        return Evaluation(np.full(dims, _fill(call), dtype))
    if op in _MOVING:
        present = [array for array in arrays if array is not None]
        return Evaluation(_MOVING[op](call, dims, present).reshape(dims))
    has_floats = any(fact and fact.dtype in FLOAT_BITS for fact in (*call.inputs, result))
    if has_floats and op != "CastLike":
        return Evaluation(compute(call, result, arrays))
    expect(op in ARITHMETIC)
    if math.prod(dims) > MAX_ELEMENTS:
        with contextlib.suppress(Unknown):
            return Evaluation(compute(call, result, arrays))
    # One element at a time, which takes every op and tells what overflowed.
    expect(math.prod(dims) <= _MAX_COMPUTED)
    call = _call_on(call, arrays, _MAX_COMPUTED)
    expect(all(fact is None or fact.elements is not None for fact in call.inputs))
    elements, unwrapped = computed(call, result)
    if elements is None:
        raise Unknown
    array = np.array(elements, dtype).reshape(dims)
    for exact, held in zip(unwrapped or (), elements):
        if exact != held and isinstance(exact, int) and isinstance(held, int):
            return Evaluation(array, Overflow(exact, held))
    return Evaluation(array)


def _fill(call: Call) -> object:
    if not call.has_attr("value"):
        return 0
    try:
        fill = call.tensor_attr("value").numpy()
    except (OSError, ValueError):  # its file is not there, or it is malformed
        raise Unknown from None
    expect(fill.size > 0)
    return fill.flat[0]
