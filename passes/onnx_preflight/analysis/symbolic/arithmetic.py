"""Operations beyond sums and products. Each is exact, and returns a canonical form."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache, reduce
from typing import NamedTuple

from onnx_preflight.analysis.symbolic.bounds import at_least, differ, lower, upper
from onnx_preflight.analysis.symbolic.expr import (
    OPERATORS,
    Atom,
    Expr,
    Int,
    Op,
    all_terms,
    atom,
    complexity,
    interval,
    is_extremum,
    polynomial,
    substitute,
)

# Above this many symbols and operators, an expression is built without a search through its cases.
_MAX_SEARCHED = 12


def product(factors: Iterable[Int]) -> Int:
    return math.prod(factors, start=1)


def total(parts: Iterable[Int]) -> Int:
    """A sum in which `min(a, b) + max(a, b)` is `a + b`, as when a Concat undoes two Slices."""
    result = polynomial(term for part in parts for term in all_terms(part))
    weights = {m[0]: c for m, c in all_terms(result) if len(m) == 1 and is_extremum(m[0])}
    for part, weight in weights.items():
        if isinstance(part, Atom) and part.op is _MIN and len(part.args) == 2:
            twin = maximum(*part.args)
            if isinstance(twin, Expr) and weights.get(twin) == weight:
                result = result + weight * (sum(part.args) - part - twin)
    return result


def minimum(*args: Int) -> Int:
    return _extremum(_MIN, args)


def maximum(*args: Int) -> Int:
    return _extremum(_MAX, args)


@lru_cache(maxsize=4096)
def _extremum(op: Op, args: tuple[Int, ...]) -> Int:
    """A flat min or max, without the arguments that are proven not to matter."""

    def beats(a: Int, b: Int) -> bool:
        return at_least(a, b) if op is _MAX else at_least(b, a)

    kept: list[Int] = []
    for arg in args:
        inner = _scaled_extremum(arg)
        for case in inner.cases if inner and inner.op is op else (arg,):
            if not any(beats(other, case) for other in kept):
                kept = [other for other in kept if not beats(case, other)] + [case]
    if len(kept) == 1:
        return kept[0]
    # The first argument's constant moves outside: min(N - 1, 3) is min(N, 4) - 1.
    kept.sort(key=lambda x: (0, str(x - x.const)) if isinstance(x, Expr) else (1, ""))
    offset = kept[0].const if isinstance(kept[0], Expr) else kept[0]
    kept = [case - offset for case in kept]
    lo, hi = (op.compute(*ends) for ends in zip(*map(_bounds, kept)))
    return (lo if lo == hi else atom(op, tuple(kept), lo, hi)) + offset


class _Extremum(NamedTuple):
    op: Op
    cases: list[Int]


def _scaled_extremum(x: Int) -> _Extremum | None:
    """`c*min(a, b) + k` as the min, or for a negative `c` the max, of `c*a + k` and `c*b + k`."""
    if not isinstance(x, Expr) or len(x.terms) != 1:
        return None
    (part, *other_factors), weight = x.terms[0]
    if other_factors or not isinstance(part, Atom) or not is_extremum(part):
        return None
    opposite = _MIN if part.op is _MAX else _MAX
    cases = [weight * arg + x.const for arg in part.args]
    return _Extremum(part.op if weight > 0 else opposite, cases)


@lru_cache(maxsize=4096)
def floordiv(a: Int, b: Int) -> Int:
    """`a // b`. Division by zero fails at run time, so its value here is arbitrary."""
    if isinstance(b, Expr):
        exact = exact_quotient(a, b)
        if exact is not None:
            return exact
        reach = max(map(abs, interval(a)))
        return atom(_FLOORDIV, (a, b), 0 if at_least(a, 0) and at_least(b, 0) else -reach, reach)
    if b == 0:
        return 0
    if not isinstance(a, Expr):
        return a // b
    if b < 0:
        return floordiv(-a, -b)
    # Multiples of `b` come out whole: (4*N + M + 9)//4 is N + 2 + (M + 1)//4.
    whole = polynomial([(m, c // b) for m, c in a.terms if c % b == 0], a.const // b)
    rest = polynomial([(m, c) for m, c in a.terms if c % b], a.const % b)
    return whole + (_divide_rest(rest, b) if isinstance(rest, Expr) else 0)


def _divide_rest(a: Expr, k: int) -> Int:
    common = math.gcd(k, *(c for _, c in a.terms))
    if common > 1:  # (2*N + 1)//4 is N//2: the odd 1 never reaches the next multiple
        return floordiv(
            polynomial([(m, c // common) for m, c in a.terms], a.const // common), k // common
        )
    if a.terms[0][1] < 0:  # floor(a/k) is -ceil(-a/k), which has a positive first term
        return -floordiv(k - 1 - a, k)
    if inner := _scaled_extremum(a):  # division keeps the order of the cases
        return _extremum(inner.op, tuple(floordiv(case, k) for case in inner.cases))
    if (quotient := _divide_cases(a, k)) is not None:
        return quotient
    for (part, *others), weight in a.terms:
        if weight == 1 and not others and isinstance(part, Atom) and part.op is _FLOORDIV:
            top, m = part.args
            if isinstance(m, int):  # (N//2 + r)//3 is (N + 2*r)//6
                return floordiv(top + m * (a - part), m * k)
    lo, hi = (bound // k for bound in _bounds(a))
    return lo if lo == hi else atom(_FLOORDIV, (a, k), lo, hi)


def _divide_cases(a: Expr, k: int) -> Int | None:
    """The quotient of a sum with a min or max in it, if one case decides it at every size.

    `(N + max(N, 1))//2` is the max of `2*N//2` and `(N + 1)//2`, which is N.
    """
    if a.size > _MAX_SEARCHED:
        return None
    extrema = [(m[0], weight) for m, weight in a.terms if len(m) == 1 and is_extremum(m[0])]
    if len(extrema) != 1:
        return None
    ((part, weight),) = extrema
    inner, rest = _scaled_extremum(weight * part), a - weight * part
    assert inner is not None
    cases = [floordiv(rest + case, k) for case in inner.cases]
    quotient = _extremum(inner.op, tuple(cases))
    return quotient if quotient in cases else None


def _bounds(x: Int) -> tuple[int, int]:
    """The range to keep with an atom over `x`. A later proof can still split it into cases."""
    return (lower(x), upper(x)) if complexity(x) <= _MAX_SEARCHED else interval(x)


def exact_quotient(a: Int, b: Int) -> Int | None:
    """The polynomial `q` with `a == q * b`, if there is one: long division. `b` is not 0."""
    lead, lead_weight = all_terms(b)[0]
    quotient: Int = 0
    for _ in range(len(all_terms(a)) + 2):
        if a == 0:
            return quotient
        monomial, weight = all_terms(a)[0]
        if weight % lead_weight or Counter(lead) - Counter(monomial):
            return None
        step = product((Counter(monomial) - Counter(lead)).elements()) * (weight // lead_weight)
        quotient, a = quotient + step, a - step * b
    return None


def ceildiv(a: Int, b: Int) -> Int:
    return floordiv(a + b - 1, b) if at_least(b, 1) else -floordiv(-a, b)


def truncdiv(a: Int, b: Int) -> Int:
    """Division toward zero, as ONNX's Div does it."""
    if not at_least(b, 0):
        away = -truncdiv(a, absolute(b))
        return select(less(b, 0), away, -away)
    if at_least(a, 0):
        return floordiv(a, b)
    return select(less(a, 0), -floordiv(-a, b), floordiv(a, b))


def absolute(x: Int) -> Int:
    both = maximum(x, -x)
    return both if at_least(both, 0) else maximum(both, 0)


def less(a: Int, b: Int) -> Int:
    """1 where `a < b`, else 0."""
    return 1 if at_least(b, a + 1) else select(maximum(b - a, 0), 1, 0)


@lru_cache(maxsize=4096)
def select(condition: Int, a: Int, b: Int) -> Int:
    """`a if condition else b`."""
    if not isinstance(condition, Expr):
        return a if condition else b
    if a == b or differ(condition, 0):
        return a
    if isinstance(condition, Atom) and condition.op is _IF and {*condition.args[1:]} == {0, 1}:
        inner, if_true, _ = condition.args  # it only restates or negates another condition
        return select(inner, a, b) if if_true else select(inner, b, a)
    # Before opset 12, the smaller or larger of two integers is written with Where.
    if condition == maximum(b - a, 0):
        return minimum(a, b)
    if condition == maximum(a - b, 0):
        return maximum(a, b)
    # `N if N else 0` is N: wherever the condition is zero, both sides agree.
    cases = _solutions(condition, 0)
    if cases is not None and all(substitute(a, c) == substitute(b, c) for c in cases):
        return a
    flag, *others = condition.symbols
    if not others and flag.hi == flag.lo + 1:  # two cases, which may agree
        low, high = (
            select(*(substitute(x, {flag: v}) for x in (condition, a, b)))
            for v in (flag.lo, flag.hi)
        )
        if low == high:
            return low
    if condition.terms[0][1] < 0:
        return select(-condition, a, b)
    # In `N if N else b`, the first side is not zero where it is taken.
    least = max(lower(a), 1) if a is condition and at_least(a, 0) else lower(a)
    return atom(_IF, (condition, a, b), min(least, lower(b)), max(upper(a), upper(b)))


@lru_cache(maxsize=4096)
def broadcast(a: Int, b: Int) -> Int:
    """The dim that `a` and `b` broadcast to, given that they do."""
    if a == b or b == 1:
        return a
    # Order, grouping and repeats make no difference, so the result is that of a set of dims.
    fewer, more = sorted(map(_broadcast_parts, (a, b)), key=len)
    parts = list(more)  # none of which absorbs another
    for new in fewer:
        if new not in parts and not any(_takes_the_place(kept, new) for kept in parts):
            parts = [kept for kept in parts if not _absorbs(new, kept)] + [new]
    if len(parts) == 1:
        return parts[0]
    lo = 0 if any(lower(part) < 1 for part in parts) else 1
    return atom(_BROADCAST, tuple(sorted(parts, key=str)), lo, max(map(upper, parts)))


def _takes_the_place(x: Int, y: Int) -> bool:
    """Whether `x` absorbs `y`. If each absorbs the other, the simpler one stays."""
    if not _absorbs(x, y):
        return False
    return (complexity(x), str(x)) <= (complexity(y), str(y)) or not _absorbs(y, x)


@lru_cache(maxsize=4096)
def _absorbs(x: Int, y: Int) -> bool:
    """Whether `x` and `y` always broadcast to `x`. They do if `y` is 1 wherever `x` is."""
    cases = _solutions(x, 1)
    return cases is not None and all(substitute(y, case) == 1 for case in cases)


def _broadcast_parts(x: Int) -> tuple[Int, ...]:
    """The dims that were broadcast to give `x`, or else `x` alone."""
    return x.args if isinstance(x, Atom) and x.op is _BROADCAST else (x,)


def _solutions(x: Int, value: int) -> list[dict[Expr, Int]] | None:
    """Substitutions, one of which holds wherever `x == value`; None if we cannot list them."""
    if not isinstance(x, Expr):
        return [{}] if x == value else []
    if differ(x, value) or (value - x.const) % math.gcd(*(c for _, c in x.terms)):
        return []
    if len(x.terms) > 1:
        return None
    (factors, weight), *_ = x.terms
    wanted = (value - x.const) // weight
    if len(factors) == 1 or wanted == 0:  # a product is zero where one of its factors is
        return [{factor: wanted} for factor in factors if factor.lo <= wanted <= factor.hi]
    if wanted == 1 and all(factor.lo >= 0 for factor in factors):
        return [dict.fromkeys(factors, 1)]
    return None


def wrap(x: Int, lo: int, hi: int) -> Int:
    """`x` as a machine integer with this range holds it."""
    if not isinstance(x, Expr):
        return (x - lo) % (hi - lo + 1) + lo
    if at_least(x, lo) and at_least(hi, x):
        return x
    return atom(_wrap_op(lo, hi), (x,), lo, hi)


@lru_cache
def _wrap_op(lo: int, hi: int) -> Op:
    def build(x: Int) -> Int:
        return wrap(x, lo, hi)

    return Op(f"{'int' if lo else 'uint'}{(hi - lo).bit_length()}", build, build)


_MIN = Op("min", min, minimum)
_MAX = Op("max", max, maximum)
_FLOORDIV = Op("floordiv", lambda a, b: a // b if b else 0, floordiv, "{}//{}")
_IF = Op("if", lambda c, a, b: a if c else b, select, "{1} if {0} else {2}")
_BROADCAST = Op(
    "broadcast",
    lambda *dims: next((d for d in dims if d != 1), 1),
    lambda *dims: reduce(broadcast, dims),
)
OPERATORS["//"] = floordiv
