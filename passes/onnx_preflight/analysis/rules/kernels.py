"""The contents of small tensors: data movement on arrays, and arithmetic on exact integers.

The analysis runs these on expressions and the folder on constants, so the two cannot disagree.
A kernel runs after the node's rule, which has checked ranks and axes, and raises `Unknown` too.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

import onnx_preflight.analysis.symbolic as sym
from onnx_preflight.analysis.call import Call
from onnx_preflight.analysis.facts import (
    FLOAT_BITS,
    INTEGER_RANGES,
    MAX_DIM,
    MAX_ELEMENTS,
    Element,
    Fact,
)
from onnx_preflight.analysis.rules.slices import slice_bounds
from onnx_preflight.analysis.rules.sources import tensor_fact
from onnx_preflight.analysis.symbolic import Expr, Int, Unknown, reals
from onnx_preflight.ops import expect, permutation

Array = NDArray[Any]
Dims = tuple[int, ...]
_EXACT_IN_DOUBLE = 2**53  # ONNX Runtime computes Pow, ReduceSum and ReduceProd in doubles
_MAX_NUMPY_RANK = 32
_MAX_REDUCED_EXPRESSIONS = 16

RESHAPES = frozenset({"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"})


class ResultElements(NamedTuple):
    """A node's result.

    Attributes:
        elements: As its type holds them. None if they are unknown.
        unwrapped: The same in unbounded integers, if the type may not hold those.
    """

    elements: tuple[Element, ...] | None = None
    unwrapped: tuple[Int, ...] | None = None


_NOT_KNOWN = ResultElements()


def contents(call: Call, result: Fact) -> ResultElements:
    """The elements of a node's result, if it is small and follows from its inputs."""
    op = call.node.op_type
    if op not in _WITH_KERNEL or call.node.domain:
        return _NOT_KNOWN
    if any(fact is not None and fact.elements is None for fact in _operands(call)):
        return _NOT_KNOWN
    count = result.count
    if count is None or result.dims is None or count > MAX_ELEMENTS:
        return _NOT_KNOWN
    try:
        if count <= 0 or len(result.dims) > 1:  # a short vector always fits
            expect(fits_in_numpy(result.dims))
        if op in MOVES:
            found = ResultElements(_moved(call, result.dims))
        elif op == "ConstantOfShape":
            found = ResultElements(_fill(call, result.dtype) * count)
        else:
            found = computed(call, result)
    except Unknown:
        return _NOT_KNOWN
    return found if found.elements is None or len(found.elements) == count else _NOT_KNOWN


def fits_in_numpy(dims: Dims) -> bool:
    """Whether NumPy takes this shape. It refuses huge dims even in an empty array."""
    if len(dims) > _MAX_NUMPY_RANK or min(dims, default=0) < 0:
        return False
    return math.prod(filter(None, dims)) <= MAX_DIM


def _operands(call: Call) -> Sequence[Fact | None]:
    """The inputs whose elements are read."""
    return call.inputs[:1] if call.node.op_type == "CastLike" else call.inputs


def _fill(call: Call, dtype: ir.DataType | None) -> tuple[Element, ...]:
    expect(dtype in INTEGER_RANGES)
    fill = tensor_fact(call.tensor_attr("value")).elements or ()
    expect(len(fill) == 1)
    return fill


def _array(fact: Fact) -> Array:
    if fact.elements is None or fact.dims is None or not fits_in_numpy(fact.dims):
        raise Unknown
    return np.array(fact.elements, object).reshape(fact.dims)


# Data movement


def _moved(call: Call, dims: Dims) -> tuple[Element, ...]:
    op = call.node.op_type
    if op == "Concat":
        expect(all(call.dtype(index) == call.dtype() for index in range(len(call.inputs))))
    # Arithmetic on shapes consists mostly of these three, and they need no array.
    if op in RESHAPES:
        return call.elements(0)
    if op == "Concat" and len(dims) == 1:
        return tuple(x for index in range(len(call.inputs)) for x in call.elements(index))
    if op == "Gather" and len(call.shape()) == 1:
        source = call.elements(0)
        return tuple(source[index] for index in _positions(call.sizes(1), len(source)))
    arrays = [_array(fact) for fact in call.inputs if fact is not None]
    return tuple(MOVES[op](call, dims, arrays).ravel().tolist())


def _positions(indices: Sequence[Int], length: int) -> list[int]:
    """Indices that must be constant, and lie within an axis."""
    valid = [x for x in indices if isinstance(x, int) and -length <= x < length]
    expect(len(valid) == len(indices))
    return valid


def _reshape(call: Call, dims: Dims, arrays: Sequence[Array]) -> Array:
    expect(arrays[0].size == math.prod(dims))
    return arrays[0].reshape(dims)


def _concat(call: Call, dims: Dims, arrays: Sequence[Array]) -> Array:
    axis = call.axis(len(dims))
    expect(len({(x.dtype, x.shape[:axis], x.shape[axis + 1 :]) for x in arrays}) == 1)
    return np.concatenate(arrays, axis)


def _broadcast_to(array: Array, dims: Dims) -> Array:
    expect(array.ndim <= len(dims))
    expect(all(have in (1, want) for have, want in zip(array.shape[::-1], dims[::-1])))
    return np.broadcast_to(array, dims)


def _gather(call: Call, dims: Dims, arrays: Sequence[Array]) -> Array:
    data, indices = arrays[:2]
    axis = call.axis(data.ndim)
    expect(call.dtype(1) in INTEGER_RANGES)
    if indices.dtype == object:
        _positions(indices.ravel().tolist(), data.shape[axis])
    elif indices.size:
        _positions([int(indices.min()), int(indices.max())], data.shape[axis])
    return data.take(indices.ravel().astype(np.int64), axis).reshape(dims)


def _slice(call: Call, dims: Dims, arrays: Sequence[Array]) -> Array:
    data = arrays[0]
    for bound in slice_bounds(call):
        length, taken = data.shape[bound.axis], dims[bound.axis]
        if data.size == 0 or 0 in dims:  # the other dims of an empty tensor may be huge
            expect(0 in dims)
            return np.empty(dims, data.dtype)
        first = bound.first(length)
        step = bound.step if taken > 1 else 1
        if not isinstance(step, int):
            raise Unknown
        start, _ = _positions([first, first + (taken - 1) * step], length)
        view = np.moveaxis(data, bound.axis, 0)[start::step][:taken]
        data = np.moveaxis(view, 0, bound.axis)
    return data.copy()  # a view would keep all of the operand in memory


def _tile(call: Call, dims: Dims, arrays: Sequence[Array]) -> Array:
    if 0 in dims:
        return np.empty(dims, arrays[0].dtype)
    return np.tile(arrays[0], call.axes(1) or ())


# Kernels that only move their first input's elements (Concat: every input's), whatever the type.
MOVES: dict[str, Callable[[Call, Dims, Sequence[Array]], Array]] = {
    **dict.fromkeys(RESHAPES, _reshape),
    "Concat": _concat,
    "Expand": lambda call, dims, arrays: _broadcast_to(arrays[0], dims),
    "Gather": _gather,
    "Slice": _slice,
    "Tile": _tile,
    "Transpose": lambda call, dims, arrays: arrays[0].transpose(permutation(call)),
}


# Arithmetic


def computed(call: Call, result: Fact) -> ResultElements:
    """The result of an arithmetic node whose result has constant dims."""
    op, dtype = call.node.op_type, result.dtype
    assert result.dims is not None
    if op in _REDUCTIONS or op in ("CumSum", "Range"):
        expect(dtype in INTEGER_RANGES)
        return _wrapped(call, dtype, _along_axis(call, math.prod(result.dims)))
    expect(dtype in INTEGER_RANGES or dtype in FLOAT_BITS)
    function = _scalar_function(call, dtype)
    columns = [_spread(fact, result.dims) for fact in _operands(call)]
    exact = tuple(itertools.starmap(function, zip(*columns)))
    return _wrapped(call, dtype, exact) if dtype in INTEGER_RANGES else ResultElements(exact)


def _wrapped(call: Call, dtype: ir.DataType | None, exact: tuple[Int, ...]) -> ResultElements:
    """Exact results, wrapped to an integer type. Unknown where a runtime would round them."""
    lo, hi = INTEGER_RANGES[dtype]
    op, fits = call.node.op_type, call.context.fits
    if op in ("Pow", "ReduceSum", "ReduceProd") or call.dtype() in FLOAT_BITS:
        # These go through a double, which must hold every partial sum too.
        terms = call.elements(0) if op == "ReduceSum" else ()
        largest_sum = sym.total(map(sym.absolute, terms))
        least, most = max(lo, -_EXACT_IN_DOUBLE), min(hi, _EXACT_IN_DOUBLE)
        if not all(fits(x, least, most) for x in (*exact, largest_sum)):
            return ResultElements(None, exact)
    held = tuple(x if fits(x, lo, hi) else sym.wrap(x, lo, hi) for x in exact)
    return ResultElements(held, None if held == exact else exact)


def _spread(fact: Fact | None, dims: Dims) -> Sequence[Element | None]:
    """An operand's elements, broadcast to the result's shape."""
    if fact is None:
        return (None,) * math.prod(dims)
    if fact.elements is None:
        raise Unknown
    if len(fact.elements) == 1:
        return fact.elements * math.prod(dims)
    if fact.dims == dims:
        return fact.elements
    return list(_broadcast_to(_array(fact), dims).flat)


def _scalar_function(call: Call, dtype: ir.DataType | None) -> Callable[..., Any]:
    """What an elementwise node does to one element of each input."""
    op = call.node.op_type
    _expect_operands(call)
    if op in ("Cast", "CastLike"):
        return _cast(call.dtype(), dtype)
    if dtype in FLOAT_BITS and op in reals.OPERATIONS:
        expect(op not in ("Max", "Min") or len(call.inputs) > 1)
        return functools.partial(reals.apply, op, FLOAT_BITS[dtype])
    expect(all(fact is None or fact.dtype in INTEGER_RANGES for fact in call.inputs))
    if op == "BitwiseNot":  # -1 - a if it is signed, and else the largest value less a
        return lambda a: sum(INTEGER_RANGES[dtype]) - a
    if op == "Mod":
        return functools.partial(_modulo, truncating=call.flag("fmod"))
    expect(op in _INTEGER_OPS)
    return _INTEGER_OPS[op]


def _expect_operands(call: Call) -> None:
    op, count = call.node.op_type, len(call.inputs)
    if op in ("Clip", "CastLike"):
        expect(call.has(0) and count <= 3)
        return
    expect(None not in call.inputs)
    if op in ("Max", "Min"):
        expect(count >= 1)
    else:
        expect(count == (1 if op in _UNARY else 3 if op == "Where" else 2))


def _cast(source: ir.DataType | None, target: ir.DataType | None) -> Callable[..., Element]:
    if source == target:
        return lambda x: x
    if target in FLOAT_BITS:
        if source in FLOAT_BITS:
            return functools.partial(reals.apply, "Cast", FLOAT_BITS[target])
        return functools.partial(reals.from_int, bits=FLOAT_BITS[target])
    if target == ir.DataType.BOOL:
        expect(source not in FLOAT_BITS)
        return lambda x: sym.select(x, 1, 0)
    return reals.to_int if source in FLOAT_BITS else lambda x: x


def _divide(a: Int, b: Int) -> Int:
    stops_the_run = b == 0 or (b == -1 and a in (-(2**31), -(2**63)))
    expect(not stops_the_run)
    return sym.truncdiv(a, b)


def _modulo(a: Int, b: Int, truncating: bool) -> Int:
    quotient = _divide(a, b)
    if not truncating:
        return a - b * sym.floordiv(a, b)
    expect(all(isinstance(x, Expr) or abs(x) <= _EXACT_IN_DOUBLE for x in (a, b)))  # it is fmod
    return a - b * quotient


def _power(base: Int, exponent: Int) -> Int:
    if not isinstance(exponent, int) or not 0 <= exponent <= (64 if isinstance(base, int) else 4):
        raise Unknown
    return sym.product([base] * exponent)


def _clip(x: Int, lo: Int | None = None, hi: Int | None = None) -> Int:
    x = x if lo is None else sym.maximum(x, lo)
    return x if hi is None else sym.minimum(x, hi)


def _bitwise(function: Callable[[int, int], int], a: Int, b: Int) -> int:
    if isinstance(a, Expr) or isinstance(b, Expr):
        raise Unknown
    return function(a, b)


def _along_axis(call: Call, count: int) -> tuple[Int, ...]:
    op, xs = call.node.op_type, call.sizes(0)
    if op == "Range":
        start, delta = call.size(0), call.size(2)
        return tuple(start + i * delta for i in range(count))
    if op == "CumSum":
        expect(len(call.shape()) == 1 and not call.flag("exclusive") and not call.flag("reverse"))
        return tuple(itertools.accumulate(xs))
    expect(count == 1 and len(xs) > 0)
    expect(sum(isinstance(x, Expr) for x in xs) <= _MAX_REDUCED_EXPRESSIONS)
    if op == "ReduceProd":  # an infinite partial product would not return to 0
        expect(math.prod(max(-sym.lower(x), sym.upper(x), 1) for x in xs) <= sys.float_info.max)
    return (_REDUCTIONS[op](xs),)


_INTEGER_OPS: dict[str, Callable[..., Int]] = {
    "Abs": sym.absolute,
    "Add": operator.add,
    "And": lambda a, b: sym.select(a, b, 0),
    "BitwiseAnd": functools.partial(_bitwise, operator.and_),
    "BitwiseOr": functools.partial(_bitwise, operator.or_),
    "BitwiseXor": functools.partial(_bitwise, operator.xor),
    "Clip": _clip,
    "Div": _divide,
    "Equal": lambda a, b: sym.select(a - b, 0, 1),
    "Greater": lambda a, b: sym.less(b, a),
    "GreaterOrEqual": lambda a, b: sym.less(b, a + 1),
    "Less": sym.less,
    "LessOrEqual": lambda a, b: sym.less(a, b + 1),
    "Max": sym.maximum,
    "Min": sym.minimum,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": lambda a: sym.select(a, 0, 1),
    "Or": lambda a, b: sym.select(a, 1, b),
    "Pow": _power,
    "Relu": lambda a: sym.maximum(a, 0),
    "Sign": lambda a: sym.maximum(-1, sym.minimum(a, 1)),
    "Sub": operator.sub,
    "Where": sym.select,
    "Xor": lambda a, b: sym.select(a - b, 1, 0),
}
_UNARY = {"Abs", "BitwiseNot", "Cast", "Ceil", "Floor", "Neg", "Not", "Relu", "Round", "Sign"}
_REDUCTIONS: dict[str, Callable[[Sequence[Int]], Int]] = {
    "ReduceMax": lambda xs: sym.maximum(*xs),
    "ReduceMin": lambda xs: sym.minimum(*xs),
    "ReduceProd": sym.product,
    "ReduceSum": sym.total,
}
ARITHMETIC = frozenset(
    {*_INTEGER_OPS, *_REDUCTIONS, "BitwiseNot", "Cast", "CastLike", "CumSum", "Mod", "Range"}
)
_WITH_KERNEL = ARITHMETIC | MOVES.keys() | reals.OPERATIONS | {"ConstantOfShape"}
