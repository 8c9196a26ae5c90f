"""What a constraint asks of the inputs, as a sentence and as a formula."""

from __future__ import annotations

import bisect
from typing import NamedTuple

from onnx_preflight.analysis import (
    Atom,
    Int,
    Need,
    Requirement,
    Symbol,
    at_least,
    differ,
    substitute,
    symbols_of,
)
from onnx_preflight.sizes import (
    Constraint,
    all_near,
    searched_range,
    trial_assignments,
    working_sizes,
)

_PHRASES = {
    Need.EQUAL: "{} must equal {}",
    Need.BROADCAST: "{} must equal {}, unless one of them is 1",
    Need.AT_LEAST: "{} must be at least {}",
    Need.MULTIPLE: "{} must be a multiple of {}",
}
_FORMULAS = {
    Need.EQUAL: "{} = {}",
    Need.BROADCAST: "{} = {}",
    Need.AT_LEAST: "{} >= {}",
    Need.MULTIPLE: "{}: multiples of {}",
}


class Rule(NamedTuple):
    """A relation between sizes, in the form that is easiest to read."""

    need: Need
    left: Int
    right: Int

    @property
    def is_upper_limit(self) -> bool:
        return self.need is Need.AT_LEAST and isinstance(self.left, int)

    def sentence(self) -> str:
        if self.is_upper_limit:
            return f"{self.right} must be at most {self.left:,}"
        return _PHRASES[self.need].format(self.left, self.right)

    def formula(self) -> str:
        if self.is_upper_limit:
            return f"{self.right} <= {self.left}"
        return _FORMULAS[self.need].format(self.left, self.right)


def literally(requirement: Requirement) -> str:
    return Rule(requirement.need, requirement.left, requirement.right).sentence()


def sentence(constraint: Constraint) -> str:
    sizes = working_sizes([constraint]) if len(constraint.symbols) == 1 else None
    if sizes is None:
        return rule_of(constraint).sentence() + where(constraint)
    dim = constraint.symbols[0]
    if not sizes.is_range:
        return f"{dim} must be among {sizes}"
    if sizes.high is None:
        return f"{dim} must be at least {sizes.low:,}"
    if sizes.low == sizes.high:
        return f"{dim} must equal {sizes.low:,}"
    if sizes.low <= dim.lo:
        return f"{dim} must be at most {sizes.high:,}"
    return f"{dim} must be from {sizes.low:,} to {sizes.high:,}"


def where(constraint: Constraint) -> str:
    """A clause for a constraint that only some sizes reach. That it is not empty goes unsaid."""
    simple = constraint.simple
    guards = [guard for guard in simple.guards if guard not in (simple.left, simple.right)]
    return f", where {' and '.join(f'({guard}) != 0' for guard in guards)}" if guards else ""


def rule_of(constraint: Constraint) -> Rule:
    need, (left, right) = constraint.simple.need, constraint.net_sides
    sides = constraint.simple.left, constraint.simple.right
    if need is Need.BROADCAST and differ(*sides):  # so the smaller one must be 1
        return Rule(Need.EQUAL, sides[1] if at_least(*sides) else sides[0], 1)
    if need in (Need.EQUAL, Need.BROADCAST):
        if dims := same_function_of(left, right):
            return Rule(Need.EQUAL, *dims)
        for whole, cut in ((left, right), (right, left)):
            # `min(S, T) = T`, as when a table of S rows is cut to T, is `S >= T`.
            if isinstance(cut, Atom) and cut.op.name == "min" and len(cut.args) == 2:
                if whole in cut.args:
                    return Rule(Need.AT_LEAST, cut.args[1 - cut.args.index(whole)], whole)
        if not isinstance(left, Symbol) and (isinstance(right, Symbol) or isinstance(left, int)):
            left, right = right, left
    return _limit_on_sum(constraint) or Rule(need, left, right)


def same_function_of(left: Int, right: Int) -> tuple[Symbol, Symbol] | None:
    """The two dims of `N // 2 = K // 2`, which holds where they are equal."""
    a, b = symbols_of([left]), symbols_of([right])
    if len(a) != 1 or len(b) != 1 or a == b or isinstance(left, Symbol):
        return None
    return (a[0], b[0]) if substitute(right, {b[0]: a[0]}) == left else None


def _limit_on_sum(constraint: Constraint) -> Rule | None:
    """`P + T <= 448`, for a constraint in any form that holds at just those trial sizes."""
    symbols = constraint.symbols
    if len(symbols) < 2 or constraint.is_relation or constraint.simple.guards:
        return None
    least, name, span = all_near(symbols, 1), symbols[0].name, searched_range(symbols[0])
    count = bisect.bisect_left(
        span, True, key=lambda n: not constraint.holds_in_full(least | {name: n})
    )
    if count in (0, len(span)):
        return None
    limit = sum((least | {name: span[count - 1]}).values())
    for sizes in trial_assignments(symbols, (*constraint.expressions, limit)):
        if constraint.holds_in_full(sizes) != (sum(sizes.values()) <= limit):
            return None
    return Rule(Need.AT_LEAST, limit, sum(symbols[1:], start=symbols[0] + 0))
