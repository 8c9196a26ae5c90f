"""The float ops that have one right answer, since IEEE 754 says how each is rounded.

Exp, Pow and sums of more than two terms are not among them: their bits depend on the kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from onnx_preflight.analysis.call import Call
from onnx_preflight.analysis.facts import FLOAT_BITS, INTEGER_RANGES, Fact
from onnx_preflight.analysis.rules import Array
from onnx_preflight.ops import expect

# Each op's kernel, and how many operands it takes.
_ROUNDING: dict[str, tuple[Callable[..., Array], int]] = {
    "Abs": (np.abs, 1),
    "Add": (np.add, 2),
    "Ceil": (np.ceil, 1),
    "Div": (np.divide, 2),
    "Equal": (np.equal, 2),
    "Floor": (np.floor, 1),
    "Greater": (np.greater, 2),
    "GreaterOrEqual": (np.greater_equal, 2),
    "Less": (np.less, 2),
    "LessOrEqual": (np.less_equal, 2),
    "Mul": (np.multiply, 2),
    "Neg": (np.negative, 1),
    "Reciprocal": (np.reciprocal, 1),
    "Round": (np.rint, 1),
    "Sqrt": (np.sqrt, 1),
    "Sub": (np.subtract, 2),
}
# These choose among their operands, and kernels differ in what they make of a -0.0.
_CHOOSING: dict[str, tuple[Callable[..., Array], int]] = {
    "Clip": (lambda x, least, most: np.minimum(np.maximum(x, least), most), 3),
    "Max": (np.maximum, 2),
    "Min": (np.minimum, 2),
    "Relu": (lambda x: np.maximum(x, x.dtype.type(0)), 1),
    "Sign": (np.sign, 1),
    "Where": (np.where, 3),
}
IEEE_OPS = frozenset({*_ROUNDING, *_CHOOSING, "Cast", "Range"})
_EXACT_COUNT = 2**24  # sums of whole numbers up to here are not rounded


def compute_floats(call: Call, result: Fact, arrays: Sequence[Array | None]) -> Array:
    """The result of a node with a float32 or float64 operand or result. Raises `Unknown`."""
    if call.node.op_type == "Clip":
        arrays = _with_both_bounds(call, arrays)
    op, operands = call.node.op_type, [array for array in arrays if array is not None]
    expect(op in IEEE_OPS and len(operands) == len(arrays) > 0)
    assert result.dtype is not None and result.count is not None
    types = {ir.DataType.from_numpy(array.dtype) for array in operands} | {result.dtype}
    expect(all(dtype in FLOAT_BITS or dtype in INTEGER_RANGES for dtype in types))
    expect(not any(np.isnan(array).any() for array in operands))  # whose bits are left open
    with np.errstate(all="ignore"):
        if op == "Cast":
            found = _cast(operands[0], result.dtype)
        elif op == "Range":
            found = _range(operands, result.count)
        else:
            found = _elementwise(op, operands)
    expect(found.dtype == result.dtype.numpy() and found.shape == result.dims)
    expect(not np.isnan(found).any())
    return found


def _with_both_bounds(call: Call, arrays: Sequence[Array | None]) -> list[Array | None]:
    """The operands of a Clip. Kernels differ in whether a missing bound lets infinity pass."""
    data, *bounds = (*arrays, None, None)[:3]
    if data is None or all(bound is not None for bound in bounds):
        return list(arrays)
    expect(not call.node.attributes and data.dtype.kind == "f" and bool(np.isfinite(data).all()))
    ends = np.array([-np.inf, np.inf], data.dtype)
    return [data, *(np.asarray(end) if x is None else x for x, end in zip(bounds, ends))]


def _elementwise(op: str, operands: Sequence[Array]) -> Array:
    kernel, count = _ROUNDING.get(op) or _CHOOSING[op]
    numbers = operands[1:] if op == "Where" else operands
    expect(len(operands) == count and len({array.dtype for array in numbers}) == 1)
    if op in _CHOOSING:
        expect(not any(np.signbit(array[array == 0]).any() for array in numbers))
    if op == "Clip":
        expect(operands[1].ndim == operands[2].ndim == 0 and bool(operands[1] <= operands[2]))
    return np.asarray(kernel(*operands))


def _cast(array: Array, target: ir.DataType) -> Array:
    if target in INTEGER_RANGES and target != ir.DataType.BOOL and array.size:
        lowest, highest = INTEGER_RANGES[target]  # beyond them the result is undefined
        expect(lowest <= float(array.min()) and float(array.max()) <= highest)
    return np.asarray(array.astype(target.numpy()))


def _range(operands: Sequence[Array], count: int) -> Array:
    """Only in whole numbers: some kernels add the step up, and others multiply it."""
    expect(len(operands) == 3 and all(array.ndim == 0 for array in operands))
    start, limit, step = (float(array) for array in operands)
    expect(all(x.is_integer() and abs(x) < _EXACT_COUNT / 2 for x in (start, limit, step)))
    expect(start != 0 or not np.signbit(start))
    return (int(start) + int(step) * np.arange(count)).astype(operands[0].dtype)
