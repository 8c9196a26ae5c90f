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

from onnx_preflight.analysis.symbolic.expr import Atom, Expr, Int, Op, atom, interval
from onnx_preflight.errors import Unknown

Real = float | Expr

_EXACT = {32: 2**24, 64: 2**53}  # every integer up to here has a float of its own
# Each op's function, and its template if it is not printed as a call.
_OPERATIONS: dict[str, tuple[Callable[..., float], str | None]] = {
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


class NoExactFloat(Unknown, ArithmeticError):
    """A result may be infinite, undefined, or rounded otherwise than it is here."""


def apply(name: str, bits: int, *args: Real) -> Real:
    """An ONNX op on floats of this width. Raises NoExactFloat unless the result is finite."""
    op = _op(name, bits)
    ranges = [(arg.lo, arg.hi) if isinstance(arg, Expr) else (arg, arg) for arg in args]
    if name == "Div":
        least, most = ranges[1]
        if least <= 0 <= most:
            raise NoExactFloat
    try:
        corners: list[float] = [op.compute(*corner) for corner in itertools.product(*ranges)]
    except OverflowError:
        raise NoExactFloat from None
    if not all(map(math.isfinite, corners)):
        raise NoExactFloat
    if min(corners) == max(corners):
        return corners[0]
    return atom(op, args, min(corners), max(corners))


def from_int(x: Int, bits: int) -> Real:
    if max(map(abs, interval(x))) > _EXACT[64] and not isinstance(x, Expr):
        raise NoExactFloat  # going through a double would round twice
    return apply("Cast", bits, x)


def to_int(x: Real) -> Int:
    """Truncate toward zero."""
    if not isinstance(x, Expr):
        return int(x)
    assert isinstance(x, Atom)
    first, *others = x.args
    for bits, limit in _EXACT.items():
        if (whole := converted_from(x, bits)) is not None:
            if max(-whole.lo, whole.hi) <= limit or _is_rounded(whole, bits):
                return whole
        elif x.op is _op("Mul", bits) and converted_from(first, bits) is not None:
            if _is_power_of_two(others[0]):  # doubling is exact, so it can move outside
                return int(others[0]) * to_int(first)
    return atom(_TO_INT, (x,), int(x.lo), int(x.hi))


def converted_from(x: Real, bits: int) -> Expr | None:
    """The integer that a real is a conversion of, if it is one."""
    if isinstance(x, Atom) and x.op is _op("Cast", bits) and isinstance(x.args[0].lo, int):
        return x.args[0]  # type: ignore[no-any-return]
    return None


def _is_rounded(x: Expr, bits: int) -> bool:
    """Whether an integer came out of a float of this width, so that it goes back unchanged."""
    ((part, *others), weight), *rest = x.terms
    if others or rest or x.const or not _is_power_of_two(weight) or not isinstance(part, Atom):
        return False
    return part.op is _TO_INT and converted_from(part.args[0], bits) is not None


def _is_power_of_two(x: Real) -> bool:
    return not isinstance(x, Expr) and x >= 1 and math.frexp(x)[0] == 0.5


@lru_cache
def _op(name: str, bits: int) -> Op:
    function, template = _OPERATIONS[name]

    def compute(*args: float) -> float:
        result = float(function(*args))
        return result if bits == 64 else struct.unpack("f", struct.pack("f", result))[0]

    shown = f"float{bits}" if name == "Cast" else name.lower()
    return Op(shown, compute, lambda *args: apply(name, bits, *args), template)


_TO_INT = Op("int", int, to_int)
