"""Arithmetic on whole arrays of integers or booleans. It gives up where a result may overflow."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from onnx_preflight.analysis.call import Call
from onnx_preflight.analysis.facts import INTEGER_RANGES, Fact
from onnx_preflight.analysis.rules import Array
from onnx_preflight.ops import expect, normalized

_EXACT_IN_DOUBLE = 2**53

# Each op's kernel, and how many operands it takes.
_CANNOT_OVERFLOW: dict[str, tuple[Callable[..., Array], int]] = {
    "And": (np.logical_and, 2),
    "BitwiseAnd": (np.bitwise_and, 2),
    "BitwiseNot": (np.invert, 1),
    "BitwiseOr": (np.bitwise_or, 2),
    "BitwiseXor": (np.bitwise_xor, 2),
    "Equal": (np.equal, 2),
    "Greater": (np.greater, 2),
    "GreaterOrEqual": (np.greater_equal, 2),
    "Less": (np.less, 2),
    "LessOrEqual": (np.less_equal, 2),
    "Max": (np.maximum, 2),
    "Min": (np.minimum, 2),
    "Not": (np.logical_not, 1),
    "Or": (np.logical_or, 2),
    "Where": (np.where, 3),
    "Xor": (np.logical_xor, 2),
}
# These are furthest from 0 at the ends of their operands' ranges. They take ints and arrays.
_MAY_OVERFLOW: dict[str, tuple[Callable[..., Array], int]] = {
    "Abs": (operator.abs, 1),
    "Add": (operator.add, 2),
    "Mul": (operator.mul, 2),
    "Neg": (operator.neg, 1),
    "Sub": (operator.sub, 2),
}


def compute_integers(call: Call, result: Fact, arrays: Sequence[Array | None]) -> Array:
    """The result of a node whose operands and result are all integers. Raises `Unknown`."""
    operands = [array for array in arrays if array is not None]
    expect(len(operands) == len(arrays) > 0 and all(array.size for array in operands))
    types = {ir.DataType.from_numpy(array.dtype) for array in operands} | {result.dtype}
    expect(types <= INTEGER_RANGES.keys())
    assert result.dtype is not None
    found = np.asarray(_compute(call, result, operands))
    expect(found.dtype == result.dtype.numpy() and found.shape == result.dims)
    return found


def _compute(call: Call, result: Fact, operands: Sequence[Array]) -> Array:
    assert result.dtype is not None and result.count is not None
    op, first, dtype = call.node.op_type, operands[0], result.dtype.numpy()
    if op == "Cast":
        if result.dtype != ir.DataType.BOOL:
            _expect_to_fit(_ends(first), result)
        return first.astype(dtype)
    if op == "CumSum":
        expect(not call.flag("exclusive") and not call.flag("reverse"))
        expect(len(operands) == 2 and operands[1].size == 1 and dtype != np.bool_)
        axis = normalized(operands[1].item(), first.ndim)
        _expect_to_fit([end * first.shape[axis] for end in _ends(first)], result)
        return np.cumsum(first, axis, dtype)
    numbers = operands[1:] if op == "Where" else operands
    expect(len({array.dtype for array in numbers}) == 1)
    if op == "Range":
        expect(len(operands) == 3 and dtype != np.bool_)
        start, limit, step = (array.item() for array in operands)
        expect(max(abs(start), abs(limit), abs(step)) < _EXACT_IN_DOUBLE // 2)
        return np.asarray(np.arange(start, limit, step, dtype=dtype))
    if op in ("Div", "Mod"):
        expect(len(operands) == 2)
        return _divided(call, *operands)
    expect(op in _CANNOT_OVERFLOW or op in _MAY_OVERFLOW)
    kernel, count = _CANNOT_OVERFLOW.get(op) or _MAY_OVERFLOW[op]
    expect(len(operands) == count)
    if op in _MAY_OVERFLOW:
        expect(result.dtype != ir.DataType.BOOL)
        corners = itertools.product(*map(_ends, operands))
        _expect_to_fit([int(kernel(*corner)) for corner in corners], result)
    return kernel(*operands)


def _divided(call: Call, a: Array, b: Array) -> Array:
    expect(a.dtype != np.bool_ and b.min() > 0)
    if call.node.op_type == "Div":  # toward zero, where NumPy rounds down
        return np.asarray((a - np.fmod(a, b)) // b)
    if not call.flag("fmod"):
        return np.asarray(np.mod(a, b))
    expect(all(abs(end) <= _EXACT_IN_DOUBLE for end in (*_ends(a), *_ends(b))))  # it is C's fmod
    return np.asarray(np.fmod(a, b))


def _ends(array: Array) -> tuple[int, int]:
    return int(array.min()), int(array.max())


def _expect_to_fit(numbers: Sequence[int], result: Fact) -> None:
    lowest, highest = INTEGER_RANGES[result.dtype]
    expect(lowest <= min(numbers) and max(numbers) <= highest)
