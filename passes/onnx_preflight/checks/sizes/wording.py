"""What a constraint asks of the inputs, as a sentence and as a formula."""

from __future__ import annotations

from typing import NamedTuple

from onnx_preflight.analysis import (
    Atom,
    Int,
    Need,
    Symbol,
    at_least,
    differ,
)
from onnx_preflight.sizes import (
    Constraint,
    all_near,
    first_where,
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


class Relation(NamedTuple):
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


def sentence(constraint: Constraint) -> str:
    sizes = working_sizes([constraint]) if len(constraint.symbols) == 1 else None
    if sizes is None:
        return relation_of(constraint).sentence() + guard_clause(constraint)
    dim = constraint.symbols[0]
    if not sizes.is_range:
        return f"{dim} works at {sizes}"
    if sizes.high is None:
        return f"{dim} must be at least {sizes.low:,}"
    if sizes.low == sizes.high:
        return f"{dim} must equal {sizes.low:,}"
    if sizes.low <= dim.lo:
        return f"{dim} must be at most {sizes.high:,}"
    return f"{dim} must be from {sizes.low:,} to {sizes.high:,}"


def guard_clause(constraint: Constraint) -> str:
    """When the node runs, if not always. A guard that only excludes an empty side is omitted."""
    simple = constraint.simple
    guards = [guard for guard in simple.guards if guard not in (simple.left, simple.right)]
    return f", where {' and '.join(f'({guard}) != 0' for guard in guards)}" if guards else ""


def relation_of(constraint: Constraint) -> Relation:
    need, (left, right) = constraint.simple.need, constraint.reduced_sides
    sides = constraint.simple.left, constraint.simple.right
    if need is Need.BROADCAST and differ(*sides):  # so the smaller one must be 1
        return Relation(Need.EQUAL, sides[1] if at_least(*sides) else sides[0], 1)
    if need in (Need.EQUAL, Need.BROADCAST):
        if dims := constraint.equal_dims:
            return Relation(Need.EQUAL, *dims)
        for whole, cut in ((left, right), (right, left)):
            # `min(S, T) = T`, as when a table of S rows is cut to T, is `S >= T`.
            if isinstance(cut, Atom) and cut.op.name == "min" and len(cut.args) == 2:
                if whole in cut.args:
                    return Relation(Need.AT_LEAST, cut.args[1 - cut.args.index(whole)], whole)
        if not isinstance(left, Symbol) and (isinstance(right, Symbol) or isinstance(left, int)):
            left, right = right, left
    return _limit_on_sum(constraint) or Relation(need, left, right)


def _limit_on_sum(constraint: Constraint) -> Relation | None:
    """`P + T <= 448`, if the constraint holds at exactly the trial sizes that this allows."""
    symbols = constraint.symbols
    if len(symbols) < 2 or constraint.is_relation or constraint.simple.guards:
        return None
    least, name, span = all_near(symbols, 1), symbols[0].name, searched_range(symbols[0])
    failing = first_where(span, lambda n: not constraint.holds_without_broadcast(least | {name: n}))
    if failing is None or failing == span.start:
        return None
    limit = sum((least | {name: failing - 1}).values())
    for sizes in trial_assignments(symbols, (*constraint.expressions, limit)):
        if constraint.holds_without_broadcast(sizes) != (sum(sizes.values()) <= limit):
            return None
    return Relation(Need.AT_LEAST, limit, sum(symbols[1:], start=symbols[0] + 0))
