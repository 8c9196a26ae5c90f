"""Arithmetic on whole arrays, where it has one right answer. Otherwise it raises `Unknown`.

For integers that is wherever nothing overflows. For floats it is the ops whose rounding IEEE 754
prescribes. Exp, Pow and sums of more than two terms are not among them.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnx_preflight.analysis.call import Call
from onnx_preflight.analysis.facts import FLOAT_BITS, INTEGER_RANGES, Fact
from onnx_preflight.analysis.rules import Array
from onnx_preflight.ops import expect, normalized

_UFUNCS: dict[str, np.ufunc] = {
    "Abs": np.absolute,
    "Add": np.add,
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Sub": np.subtract,
}
_FOR_INTEGERS = _UFUNCS | {
    "And": np.logical_and,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseNot": np.invert,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Xor": np.logical_xor,
}
_FOR_FLOATS = _UFUNCS | {
    "Ceil": np.ceil,
    "Div": np.divide,
    "Floor": np.floor,
    "Reciprocal": np.reciprocal,
    "Round": np.rint,
    "Sign": np.sign,
    "Sqrt": np.sqrt,
}
IEEE_OPS = frozenset({*_FOR_FLOATS, "Cast", "Clip", "Range", "Relu", "Where"})
# These choose among their operands, and kernels differ in what they make of a -0.0.
_CHOOSING = ("Clip", "Max", "Min", "Relu", "Sign", "Where")
# These are furthest from 0 at the ends of their operands' ranges.
_MAY_OVERFLOW = ("Abs", "Add", "Mul", "Neg", "Sub")
_EXACT_IN_FLOAT, _EXACT_IN_DOUBLE = 2**24, 2**53


def compute(call: Call, result: Fact, arrays: Sequence[Array | None]) -> Array:
    """The result of a node on integers, booleans, float32 or float64."""
    op = call.node.op_type
    if op == "Clip":
        arrays = _with_both_bounds(call, arrays)
    operands = [array for array in arrays if array is not None]
    expect(len(operands) == len(arrays) > 0)
    assert result.dtype is not None and result.count is not None
    types = {ir.DataType.from_numpy(array.dtype) for array in operands} | {result.dtype}
    expect(types <= INTEGER_RANGES.keys() | FLOAT_BITS.keys())
    expect(not any(map(_has_nan, operands)))
    numbers = operands[1:] if op == "Where" else operands
    expect(op == "CumSum" or len({array.dtype for array in numbers}) == 1)
    has_floats = not types.isdisjoint(FLOAT_BITS)
    if has_floats and op in _CHOOSING:
        expect(not any(np.signbit(array[array == 0]).any() for array in numbers))
    with np.errstate(all="ignore"):
        if op == "Cast":
            found = _cast(operands[0], result.dtype)
        elif op == "Range":
            found = _range(operands, result.count)
        elif op == "Where":
            expect(len(operands) == 3)
            found = np.where(*operands)
        elif has_floats:
            found = np.asarray(_on_floats(op, operands))
        else:
            found = np.asarray(_on_integers(call, result.dtype, operands))
    expect(found.dtype == result.dtype.numpy() and found.shape == result.dims)
    expect(not _has_nan(found))
    return found


def _has_nan(array: Array) -> bool:
    """IEEE 754 leaves the bits of a NaN open."""
    return array.dtype.kind == "f" and bool(np.isnan(array).any())


def _with_both_bounds(call: Call, arrays: Sequence[Array | None]) -> list[Array | None]:
    """The operands of a Clip. Kernels differ in whether a missing bound lets infinity pass."""
    data, *bounds = (*arrays, None, None)[:3]
    if data is None or all(bound is not None for bound in bounds):
        return list(arrays)
    expect(not call.node.attributes and data.dtype.kind == "f" and bool(np.isfinite(data).all()))
    ends = np.array([-np.inf, np.inf], data.dtype)
    return [data, *(np.asarray(end) if x is None else x for x, end in zip(bounds, ends))]


def _cast(array: Array, target: ir.DataType) -> Array:
    if target in INTEGER_RANGES and target != ir.DataType.BOOL and array.size:
        _expect_to_fit(_ends(array), target)
    return np.asarray(array.astype(target.numpy()))


def _range(operands: Sequence[Array], count: int) -> Array:
    """Only in whole numbers: some kernels add the step up, and others multiply it."""
    expect(len(operands) == 3 and all(array.size == 1 for array in operands))
    dtype, (start, limit, step) = operands[0].dtype, (array.item() for array in operands)
    exact = _EXACT_IN_FLOAT if dtype.kind == "f" else _EXACT_IN_DOUBLE
    expect(all(abs(x) < exact / 2 and x == int(x) for x in (start, limit, step)))
    expect(dtype != np.bool_ and (start != 0 or not np.signbit(start)))
    return (int(start) + int(step) * np.arange(count)).astype(dtype)


def _on_floats(op: str, operands: Sequence[Array]) -> Array:
    if op == "Relu":
        op, operands = "Max", [*operands, np.zeros((), operands[0].dtype)]
    if op == "Clip":
        expect(len(operands) == 3)
        data, least, most = operands
        expect(least.ndim == most.ndim == 0 and bool(least <= most))
        return np.asarray(np.minimum(np.maximum(data, least), most))
    expect(op in _FOR_FLOATS and len(operands) == _FOR_FLOATS[op].nin)
    return np.asarray(_FOR_FLOATS[op](*operands))


def _on_integers(call: Call, dtype: ir.DataType, operands: Sequence[Array]) -> Array:
    op, first = call.node.op_type, operands[0]
    expect(all(array.size for array in operands))
    if op == "CumSum":
        expect(not call.flag("exclusive") and not call.flag("reverse"))
        expect(len(operands) == 2 and operands[1].size == 1 and dtype != ir.DataType.BOOL)
        axis = normalized(operands[1].item(), first.ndim)
        _expect_to_fit([end * first.shape[axis] for end in _ends(first)], dtype)
        return np.cumsum(first, axis, dtype.numpy())
    if op in ("Div", "Mod"):
        expect(len(operands) == 2)
        return _divided(call, *operands)
    expect(op in _FOR_INTEGERS and len(operands) == _FOR_INTEGERS[op].nin)
    kernel = _FOR_INTEGERS[op]
    if op in _MAY_OVERFLOW:
        expect(dtype != ir.DataType.BOOL)
        corners = np.array(list(itertools.product(*map(_ends, operands))), object)
        _expect_to_fit(kernel(*corners.T), dtype)  # in Python's unbounded integers
    return np.asarray(kernel(*operands))


def _divided(call: Call, a: Array, b: Array) -> Array:
    expect(a.dtype != np.bool_ and b.min() > 0)
    if call.node.op_type == "Div":  # toward zero, where NumPy rounds down
        return np.asarray((a - np.fmod(a, b)) // b)
    if not call.flag("fmod"):
        return np.asarray(np.mod(a, b))
    expect(all(abs(end) <= _EXACT_IN_DOUBLE for end in (*_ends(a), *_ends(b))))  # it is C's fmod
    return np.asarray(np.fmod(a, b))


def _ends(array: Array) -> tuple[float, float]:
    return array.min().item(), array.max().item()


def _expect_to_fit(numbers: Sequence[float], dtype: ir.DataType) -> None:
    lowest, highest = INTEGER_RANGES[dtype]
    expect(lowest <= min(numbers) and max(numbers) <= highest)
