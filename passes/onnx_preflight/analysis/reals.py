"""Sizes that pass through floats, as in Resize or `ceil(n / 2)`, rounded as IEEE 754 rounds them.

A real is a Python float, or an atom that stands for one. Such atoms never enter a polynomial:
only `to_int` leads back. Every operation here is monotone in each argument, so the corners of the
arguments' ranges bound its result.
"""

from __future__ import annotations

import itertools
import math
import operator
import struct
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from onnx_preflight.analysis.expr import Atom, Expr, Int, Op, atom, interval

Real = float | Expr

_EXACT = {32: 2**24, 64: 2**53}  # every integer up to here has a float of its own
_OPERATIONS: dict[str, tuple[Callable[..., Any], str | None]] = {
    "Add": (operator.add, "{} + {}"),
    "Sub": (operator.sub, "{} - {}"),
    "Mul": (operator.mul, "{}*{}"),
    "Div": (operator.truediv, "{}/{}"),
    "Neg": (operator.neg, "-{}"),
    "Min": (min, "fmin({}, {})"),
    "Max": (max, "fmax({}, {})"),
    "Floor": (math.floor, None),
    "Ceil": (math.ceil, None),
    "Round": (round, None),
    "Cast": (float, None),
}
OPERATIONS = frozenset(_OPERATIONS)


def apply(name: str, bits: int, *args: Any) -> Real:
    """An ONNX op on floats of this width. Raises ArithmeticError unless the result is finite."""
    op = _op(name, bits)
    ranges = [interval(arg) for arg in args]
    if name == "Div" and ranges[1][0] <= 0 <= ranges[1][1]:
        raise ZeroDivisionError
    corners: list[float] = [op.compute(*corner) for corner in itertools.product(*ranges)]
    if not all(map(math.isfinite, corners)):
        raise OverflowError
    if min(corners) == max(corners):
        return corners[0]
    return atom(op, args, min(corners), max(corners))


def from_int(x: Int, bits: int) -> Real:
    if max(map(abs, interval(x))) > _EXACT[64] and not isinstance(x, Expr):
        raise OverflowError  # going through a double would round twice
    return apply("Cast", bits, x)


def to_int(x: Real) -> Int:
    """Truncate toward zero."""
    if not isinstance(x, Atom):
        return int(x)  # type: ignore[arg-type]
    for bits, limit in _EXACT.items():
        if x.op is _op("Cast", bits) and isinstance(x.args[0].lo, int):
            if max(-x.args[0].lo, x.args[0].hi) <= limit:
                return x.args[0]  # type: ignore[no-any-return]
        elif x.op is _op("Mul", bits):
            whole, factor = x.args
            # Doubling is exact, so it can move outside.
            if isinstance(factor, float) and factor >= 1 and math.frexp(factor)[0] == 0.5:
                if whole.op is _op("Cast", bits) and isinstance(whole.args[0].lo, int):
                    return int(factor) * to_int(whole)
    return atom(_TO_INT, (x,), int(x.lo), int(x.hi))


@lru_cache
def _op(name: str, bits: int) -> Op:
    function, template = _OPERATIONS[name]

    def compute(*args: float) -> float:
        result = float(function(*args))
        return result if bits == 64 else struct.unpack("f", struct.pack("f", result))[0]

    shown = f"float{bits}" if name == "Cast" else name.lower()
    return Op(shown, compute, lambda *args: apply(name, bits, *args), template)


_TO_INT = Op("int", int, to_int)
