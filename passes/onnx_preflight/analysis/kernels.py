"""The contents of small tensors: data movement on arrays, and arithmetic on exact integers.

The analysis runs these on expressions and the folder on constants, so the two cannot disagree.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_preflight.analysis import arithmetic as ar
from onnx_preflight.analysis import reals
from onnx_preflight.analysis.bounds import at_least
from onnx_preflight.analysis.call import Call, Unknown
from onnx_preflight.analysis.expr import Expr, Int
from onnx_preflight.analysis.facts import FLOAT_BITS, INTEGER_RANGES, MAX_ELEMENTS, Fact
from onnx_preflight.analysis.slices import slice_bounds

Array = NDArray[Any]
Dims = tuple[int, ...]
_EXACT_IN_DOUBLE = 2**53  # ONNX Runtime computes Pow, ReduceSum and ReduceProd in doubles

RESHAPES = frozenset({"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"})


def _slice(call: Call, dims: Dims, x: Array, *_: Array) -> Array:
    for bound in slice_bounds(call):
        first, axis = bound.first(x.shape[bound.axis]), bound.axis
        x = x.take([operator.index(first + i * bound.step) for i in range(dims[axis])], axis)  # type: ignore[arg-type]
    return x


def _gather(call: Call, dims: Dims, x: Array, indices: Array) -> Array:
    return np.asarray(x.take(indices.astype(np.int64), call.axis(x.ndim)), x.dtype)


# Kernels that only move their first input's elements (Concat: every input's), whatever the type.
MOVES: dict[str, Callable[..., Array]] = {
    **dict.fromkeys(RESHAPES, lambda call, dims, x, *_: x.reshape(dims)),
    "Concat": lambda call, dims, *xs: np.concatenate(xs, call.axis(len(dims))),
    "Expand": lambda call, dims, x, _: np.broadcast_to(x, dims),
    "Gather": _gather,
    "Slice": _slice,
    "Tile": lambda call, dims, x, repeats: np.tile(x, repeats.astype(np.int64)),
    "Transpose": lambda call, dims, x: x.transpose(call.attr("perm")),
}


def _divide(a: Int, b: Int) -> Int:
    if b == 0 or (b == -1 and a in (-(2**31), -(2**63))):  # these stop the run
        raise Unknown
    return ar.truncdiv(a, b)


def _power(base: Int, exponent: Int) -> Int:
    if not isinstance(exponent, int) or not 0 <= exponent <= (64 if isinstance(base, int) else 4):
        raise Unknown
    return ar.product([base] * exponent)


_INTEGER_OPS: dict[str, Callable[..., Any]] = {
    "Abs": ar.absolute,
    "Add": operator.add,
    "And": lambda a, b: ar.select(a, b, 0),
    "BitwiseAnd": operator.and_,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
    "Div": _divide,
    "Equal": lambda a, b: ar.select(a - b, 0, 1),
    "Greater": lambda a, b: ar.less(b, a),
    "GreaterOrEqual": lambda a, b: ar.less(b, a + 1),
    "Less": ar.less,
    "LessOrEqual": lambda a, b: ar.less(a, b + 1),
    "Max": ar.maximum,
    "Min": ar.minimum,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": lambda a: ar.select(a, 0, 1),
    "Or": lambda a, b: ar.select(a, 1, b),
    "Pow": _power,
    "Relu": lambda a: ar.maximum(a, 0),
    "Sign": lambda a: ar.maximum(-1, ar.minimum(a, 1)),
    "Sub": operator.sub,
    "Where": ar.select,
    "Xor": lambda a, b: ar.select(a - b, 1, 0),
}
_REDUCTIONS: dict[str, Callable[[Sequence[Int]], Int]] = {
    "ReduceMax": lambda xs: ar.maximum(*xs),
    "ReduceMin": lambda xs: ar.minimum(*xs),
    "ReduceProd": ar.product,
    "ReduceSum": ar.total,
}
ELEMENTWISE = frozenset({*_INTEGER_OPS, "BitwiseNot", "Cast", "CastLike", "Clip", "Mod"})
ARITHMETIC = ELEMENTWISE | {*_REDUCTIONS, "CumSum", "Range"}
_ALL = ARITHMETIC | MOVES.keys() | reals.OPERATIONS | {"ConstantOfShape"}


def with_elements(call: Call, fact: Fact) -> Fact:
    """`fact` with the node's result in it, if that is small and follows from its inputs."""
    op = call.node.op_type
    if op not in _ALL or call.node.domain:
        return fact
    operands = call.inputs[:1] if op == "CastLike" else call.inputs
    if any(x is not None and x.elements is None for x in operands):
        return fact
    count = fact.count
    if count is None or count > MAX_ELEMENTS or fact.dims is None:
        return fact
    if op in RESHAPES:
        elements = call.elements(0)
    elif op == "Concat" and len(fact.dims) == 1:
        elements = tuple(x for index in range(len(operands)) for x in call.elements(index))
    elif op == "Gather" and len(call.shape()) == 1:
        elements = tuple(call.elements(0)[index] for index in call.elements(1))
    elif op in MOVES:
        arrays = [_array(x) for x in operands if x is not None]
        elements = tuple(MOVES[op](call, fact.dims, *arrays).ravel().tolist())
    elif op == "ConstantOfShape":
        if fact.dtype not in INTEGER_RANGES:
            return fact
        elements = (int(call.attr("value").numpy().item()),) * count
    else:
        exact = compute(call, fact)
        elements = wrapped(call, fact, exact)
        if elements != exact:
            call.engine.unwrapped[call.node] = exact
    return Fact(fact.dtype, fact.dims, elements) if len(elements) == count else fact


def compute(call: Call, fact: Fact) -> tuple[Any, ...]:
    """The result of an arithmetic node in unbounded integers, before it is cut to its type."""
    op = call.node.op_type
    assert fact.dims is not None
    if fact.dtype not in INTEGER_RANGES and fact.dtype not in FLOAT_BITS:
        raise Unknown
    if op in _REDUCTIONS or op in ("CumSum", "Range"):
        if fact.dtype not in INTEGER_RANGES:
            raise Unknown
        return _along_axis(call, math.prod(fact.dims))
    operands = call.inputs[:1] if op == "CastLike" else call.inputs
    columns = [_spread(x, fact.dims) for x in operands]
    function = scalar_function(call, fact.dtype)
    return tuple(itertools.starmap(function, zip(*columns)))


def wrapped(call: Call, fact: Fact, exact: tuple[Any, ...]) -> tuple[Any, ...]:
    """Exact results as the node's type holds them. Gives up where runtimes do not just wrap."""
    if fact.dtype not in INTEGER_RANGES:
        return exact
    lo, hi = INTEGER_RANGES[fact.dtype]
    op, fits = call.node.op_type, call.engine.knowledge.fits
    if op in ("Pow", "ReduceSum", "ReduceProd") or call.dtype() in FLOAT_BITS:
        limits = max(lo, -_EXACT_IN_DOUBLE), min(hi, _EXACT_IN_DOUBLE)
        parts = call.elements(0) if op == "ReduceSum" else ()
        if not all(fits(x, *limits) for x in (*exact, ar.total(map(ar.absolute, parts)))):
            call.engine.unwrapped[call.node] = exact
            raise Unknown
    return tuple(x if fits(x, lo, hi) else ar.wrap(x, lo, hi) for x in exact)


def scalar_function(call: Call, dtype: ir.DataType | None) -> Callable[..., Any]:
    """What an elementwise node does to one element of each input."""
    op, source = call.node.op_type, call.dtype()
    if op in ("Cast", "CastLike"):
        return _cast(source, dtype)
    if dtype in FLOAT_BITS and op in reals.OPERATIONS:
        return functools.partial(reals.apply, op, FLOAT_BITS[dtype])
    if any(x is not None and x.dtype not in INTEGER_RANGES for x in call.inputs):
        raise Unknown
    if op == "Clip":
        return _clip
    if op == "BitwiseNot":
        return lambda a: sum(INTEGER_RANGES[dtype]) - a
    if op == "Mod":
        return functools.partial(_modulo, truncating=bool(call.attr("fmod", 0)))
    return _INTEGER_OPS[op]


def _cast(source: ir.DataType | None, target: ir.DataType | None) -> Callable[[Any], Any]:
    if source == target:
        return lambda x: x
    if target in FLOAT_BITS:
        if source in FLOAT_BITS:
            return functools.partial(reals.apply, "Cast", FLOAT_BITS[target])
        return functools.partial(reals.from_int, bits=FLOAT_BITS[target])
    if target == ir.DataType.BOOL:
        if source in FLOAT_BITS:
            raise Unknown
        return lambda x: ar.select(x, 1, 0)
    return reals.to_int if source in FLOAT_BITS else lambda x: x


def _clip(x: Int, lo: Int | None = None, hi: Int | None = None) -> Int:
    x = x if lo is None else ar.maximum(x, lo)
    return x if hi is None else ar.minimum(x, hi)


def _modulo(a: Int, b: Int, truncating: bool) -> Int:
    quotient = _divide(a, b)
    if truncating and not all(isinstance(x, Expr) or abs(x) <= _EXACT_IN_DOUBLE for x in (a, b)):
        raise Unknown
    return a - b * (quotient if truncating else ar.floordiv(a, b))


def _along_axis(call: Call, count: int) -> tuple[Int, ...]:
    op, xs = call.node.op_type, call.elements(0)
    if op == "Range":
        return tuple(xs[0] + i * call.elements(2)[0] for i in range(count))
    if op == "CumSum":
        if len(call.shape()) != 1 or call.attr("exclusive", 0) or call.attr("reverse", 0):
            raise Unknown
        return tuple(itertools.accumulate(xs))
    if count != 1 or not xs or not at_least(16, sum(isinstance(x, Expr) for x in xs)):
        raise Unknown
    return (_REDUCTIONS[op](xs),)


def _array(fact: Fact) -> Array:
    assert fact.elements is not None and fact.dims is not None
    return np.array(fact.elements, object).reshape(fact.dims)


def _spread(fact: Fact | None, dims: Dims) -> Sequence[Any]:
    """An operand's elements, broadcast to the result's shape."""
    elements = (None,) if fact is None else fact.elements
    assert elements is not None
    if fact is None or len(elements) == 1:
        return elements * math.prod(dims)
    return elements if fact.dims == dims else np.broadcast_to(_array(fact), dims).ravel().tolist()
