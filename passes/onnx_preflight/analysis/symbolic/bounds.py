"""Proofs of inequalities, by case splits on `min`, `max` and `if`, and by relaxing `//`.

A False answer means "not proven", never "proven false". Each proof has a fixed budget of steps.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from onnx_preflight.analysis.symbolic.expr import Atom, Expr, Int, samples


@dataclass
class _Budget:
    """The case splits that one proof has left."""

    steps: int = 24


class _Term(NamedTuple):
    part: Atom
    weight: int


def at_least(a: Int, b: Int) -> bool:
    """Whether `a >= b` at every size."""
    if type(a) is int and type(b) is int:
        return a >= b
    for left, right in zip(samples(a), samples(b)):
        if left < right:  # a counterexample costs far less than a failed proof
            return False
    gap = a - b
    if not isinstance(gap, Expr):
        return gap >= 0
    return gap.lo >= 0 or (gap.hi >= 0 and _proven(gap, 0) >= 0)


def equal(a: Int, b: Int) -> bool:
    return a == b or (at_least(a, b) and at_least(b, a))


def differ(a: Int, b: Int) -> bool:
    return at_least(a, b + 1) or at_least(b, a + 1)


def lower(x: Int) -> int:
    """The best lower bound that we can prove."""
    if not isinstance(x, Expr):
        return x
    reached = min(samples(x), default=x.hi)  # no search can prove more than this
    return x.lo if reached == x.lo else _proven(x, reached)


def upper(x: Int) -> int:
    if isinstance(x, Expr) and x.hi in samples(x):
        return x.hi
    return -lower(-x)


@lru_cache(maxsize=8192)
def _proven(x: Expr, goal: int) -> int:
    return _lower(x, goal, _Budget())


def _lower(x: Int, goal: int, budget: _Budget) -> int:
    """A lower bound of `x`. The search stops once it reaches `goal`."""
    if not isinstance(x, Expr):
        return x
    picked = _next_split(x) if x.lo < goal and budget.steps > 0 else None
    if picked is None:
        return x.lo
    budget.steps -= 1
    part, weight = picked
    rest = x - weight * part
    if part.op.name == "floordiv":
        # k*(top//k) lies from top - k + 1 to top. Bound k*x with that, then divide, rounding up.
        top, k = part.args
        scaled = k * rest + weight * (top - k + 1 if weight > 0 else top)
        return max(x.lo, -(-_lower(scaled, (goal - 1) * k + 1, budget) // k))
    values = part.args[1:] if part.op.name == "if" else part.args
    cases = (rest + weight * value for value in values)
    if _needs_every_case(part, weight):
        best = goal
        for case in cases:
            best = min(best, _lower(case, best, budget))
            if best <= x.lo:
                break
        return max(best, x.lo)
    best = x.lo
    for case in cases:
        best = max(best, _lower(case, goal, budget))
        if best >= goal:
            break
    return best


def _needs_every_case(part: Atom, weight: int) -> bool:
    """`min(a, b)` is at least k only if both are, while for `max(a, b)` one is enough."""
    return part.op.name in ("if", "min" if weight > 0 else "max")


def _next_split(x: Expr) -> _Term | None:
    """Outermost atoms go first, so that what they contain can still cancel."""
    found = [
        _Term(part, weight)
        for (part, *others), weight in x.terms
        if not others and isinstance(part, Atom) and _splits(part)
    ]
    outer = [term for term in found if not any(term.part in other.part.nested for other in found)]
    return max(outer, key=lambda term: (_needs_every_case(*term), term.part.size), default=None)


def _splits(part: Atom) -> bool:
    if part.op.name == "floordiv":
        return isinstance(part.args[1], int)
    return part.op.name in ("min", "max", "if")
