"""A model's requirements, simplified, and listed separately for each setting of its switches.

A switch is an input such as `use_cache_branch` or `sr`, whose value chooses a branch.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import onnx_ir as ir

from onnx_preflight.analysis import (
    Analysis,
    Atom,
    Certainty,
    Expr,
    Int,
    Need,
    Origin,
    Requirement,
    Symbol,
    at_least,
    equal,
    evaluate,
    exact_quotient,
    substitute,
    symbol,
    symbols_of,
)
from onnx_preflight.sizes.nearest import distinct_requirements, is_met
from onnx_preflight.sizes.trials import (
    all_near,
    constants_in,
    trial_assignments,
)

_MAX_CASES = 8
_MAX_CONSTRAINTS = 256  # that are searched in one case
_USUALLY_IDENTITY = ("broadcast", "int32", "int64")


@dataclass(frozen=True, eq=False)
class Constraint:
    """One requirement of a node.

    Attributes:
        exact: The requirement as the analysis found it.
        simple: The same, assuming no empty input, no overflow, and equal sizes in broadcasts.
    """

    exact: Requirement
    simple: Requirement

    @property
    def symbols(self) -> list[Symbol]:
        return self.simple.symbols

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset(s.name for s in self.symbols)

    @property
    def expressions(self) -> tuple[Int, ...]:
        return self.simple.left, self.simple.right, *self.simple.guards

    @property
    def is_about_inputs(self) -> bool:
        return are_input_dims(self.symbols)

    @cached_property
    def reduced_sides(self) -> tuple[Int, Int]:
        """The sides without what they have in common: `P + T = Q + T` is `P = Q`."""
        left, right = self.simple.left, self.simple.right
        gap = left - right
        if self.simple.need is Need.MULTIPLE or not isinstance(gap, Expr):
            return left, right
        added: Int = max(gap.const, 0)
        for factors, coefficient in gap.terms:
            if coefficient > 0:
                added += math.prod(factors, start=coefficient)
        return added, added - gap

    @property
    def is_relation(self) -> bool:
        """Whether its sides have dims of their own and none in common, as in `S = P + T`."""
        a, b = self.reduced_sides
        return isinstance(a, Expr) and isinstance(b, Expr) and a.symbols.isdisjoint(b.symbols)

    @property
    def equal_dims(self) -> tuple[Symbol, Symbol] | None:
        """The two dims of one such as `N // 2 = K // 2`, which holds where they are equal."""
        left, right = self.reduced_sides
        a, b = symbols_of([left]), symbols_of([right])
        if len(a) != 1 or len(b) != 1 or a == b or isinstance(left, Symbol):
            return None
        return (a[0], b[0]) if substitute(right, {b[0]: a[0]}) == left else None

    @property
    def ties_inputs(self) -> bool:
        """Whether it only says how one input's size follows from others, as `S = P + T` does."""
        if not self.is_relation:
            return False
        sides = self.reduced_sides
        if self.simple.need is Need.AT_LEAST or any(isinstance(x, Symbol) for x in sides):
            return True
        are_polynomials = all(isinstance(x, Expr) and x.nested <= x.symbols for x in sides)
        return are_polynomials or self.equal_dims is not None

    def at(self, sizes: Mapping[str, int]) -> Constraint:
        """With some of its dims fixed."""
        values = {s: sizes[s.name] for s in self.symbols if s.name in sizes}
        return Constraint(self.exact, self.simple.substituted(values))

    def trials(self) -> Iterator[dict[str, int]]:
        return trial_assignments(self.symbols, self.expressions)

    def holds(self, sizes: Mapping[str, int]) -> bool:
        return is_met(self.simple, sizes)

    def holds_without_broadcast(self, sizes: Mapping[str, int]) -> bool:
        """Whether it holds, and not just because a size happens to be 1 and broadcasts."""
        return is_met(self.without_broadcast, sizes)

    @cached_property
    def without_broadcast(self) -> Requirement:
        is_broadcast = self.simple.need is Need.BROADCAST
        return replace(self.simple, need=Need.EQUAL) if is_broadcast else self.simple

    @cached_property
    def with_nonempty_result(self) -> list[Requirement]:
        """The requirement, and for a broadcast that its result is not empty."""
        simple = self.simple
        if simple.need is not Need.BROADCAST:
            return [simple]
        return [
            simple,
            replace(simple, need=Need.AT_LEAST, left=simple.left * simple.right, right=1),
        ]

    @cached_property
    def can_fail(self) -> bool:
        """Whether any trial size breaks it. Only for a constraint about inputs."""
        return not all(map(self.holds, self.trials()))


class Case(NamedTuple):
    """What holds for one setting of the switches.

    Attributes:
        when: The setting in words. It is empty if there are no switches.
        skipped: The constraints beyond `_MAX_CONSTRAINTS`, which are not searched.
        nonempty: The dims that must not be 0, each with the first node to need that.
    """

    when: str
    constraints: list[Constraint]
    skipped: list[Constraint]
    nonempty: dict[str, ir.Node]

    @property
    def on_inputs(self) -> list[Constraint]:
        """The constraints that some sizes of the inputs break."""
        return [c for c in self.constraints if c.is_about_inputs and c.can_fail]


def cases_of(model: ir.Model, facts: Analysis) -> list[Case]:
    requirements = distinct_requirements(filter(_limits_sizes, facts.possible_requirements))
    cases = []
    for setting in itertools.product(*_switches(model, requirements)):
        values: dict[Expr, Int] = {choice.switch: choice.value for choice in setting}
        settled = (requirement.substituted(values) for requirement in requirements)
        reached = [requirement for requirement in settled if 0 not in requirement.guards]
        when = " and ".join(choice.text for choice in setting)
        found = constraints_of(reached)
        searched, skipped = found[:_MAX_CONSTRAINTS], found[_MAX_CONSTRAINTS:]
        cases.append(Case(when, searched, skipped, _nonempty_dims(reached)))
    return cases


def are_input_dims(symbols: Iterable[Symbol]) -> bool:
    return all(s.origin is Origin.INPUT for s in symbols)


def _limits_sizes(requirement: Requirement) -> bool:
    """A size counts as working only if it does for all values, such as a mask of ones."""
    if requirement.certainty is Certainty.SOME_VALUES:
        return requirement.constant_verdict is None
    return requirement.certainty is Certainty.ALWAYS


def constraints_of(requirements: Sequence[Requirement]) -> list[Constraint]:
    by_simple = {_simplified(requirement): requirement for requirement in requirements}
    distinct = distinct_requirements(by_simple)
    return [Constraint(by_simple[simple], simple) for simple in distinct if not _is_proven(simple)]


def _simplified(requirement: Requirement) -> Requirement:
    above_zero: dict[Expr, Int] = {
        s: symbol(s.name, 1, s.hi, s.origin)
        for s in requirement.symbols
        if s.lo == 0 and s.origin is not Origin.VALUE
    }
    simple = requirement.substituted(above_zero)
    left, right = (
        _without_broadcasts_and_wraps(simple.left),
        _without_broadcasts_and_wraps(simple.right),
    )
    if simple.need is Need.EQUAL:  # `B*T = 8*B` is about T alone
        for factor in symbols_of([left]):
            a, b = exact_quotient(left, factor), exact_quotient(right, factor)
            if factor.lo > 0 and a is not None and b is not None:
                left, right = a, b
    return replace(simple, left=left, right=right)


def _without_broadcasts_and_wraps(x: Int) -> Int:
    """`x` with the simplest operand in place of each broadcast, and no integer wrapping."""
    while isinstance(x, Expr):
        found = [
            p for p in (x, *x.nested) if isinstance(p, Atom) and p.op.name in _USUALLY_IDENTITY
        ]
        if not found:
            break
        x = substitute(x, {part: _simplest_operand(part) for part in found})
    return x


def _simplest_operand(part: Atom) -> Int:
    operands: Sequence[Int] = part.args if part.op.name == "broadcast" else part.args[:1]
    return min(operands, key=lambda x: x.size if isinstance(x, Expr) else 0)


def _is_proven(requirement: Requirement) -> bool:
    left, right = requirement.left, requirement.right
    if 0 in requirement.guards:
        return True
    if requirement.constant_verdict is not None:
        return requirement.constant_verdict
    if requirement.need is Need.AT_LEAST:
        return at_least(left, right)
    broadcasts_one = requirement.need is Need.BROADCAST and 1 in (left, right)
    return broadcasts_one or equal(left, right)


def _nonempty_dims(requirements: Iterable[Requirement]) -> dict[str, ir.Node]:
    found: dict[str, ir.Node] = {}
    for requirement in requirements:
        symbols = requirement.symbols
        if requirement.need is not Need.AT_LEAST or not are_input_dims(symbols):
            continue
        if len(symbols) == 1 or requirement.right == 1:
            ordinary = all_near(symbols, 2)
            for dim in symbols:
                if dim.lo == 0 and not is_met(requirement, ordinary | {dim.name: 0}):
                    found.setdefault(dim.name, requirement.node)
    return found


class _SwitchValue(NamedTuple):
    switch: Symbol
    value: int
    text: str


def _switches(model: ir.Model, requirements: Sequence[Requirement]) -> list[list[_SwitchValue]]:
    """The values to tell apart, for each input that alone decides whether a branch runs."""
    inputs = {
        f"{v.name}{index}": str(v.name) for v in model.graph.inputs for index in ("[]", "[0]")
    }
    tests: dict[Symbol, set[Expr]] = {}
    for guard in dict.fromkeys(guard for found in requirements for guard in found.guards):
        if isinstance(guard, Expr) and len(guard.symbols) == 1:
            (only,) = guard.symbols
            if only.origin is Origin.VALUE and only.name in inputs:
                tests.setdefault(only, set()).add(guard)
    switches: list[list[_SwitchValue]] = []
    for switch, guards in tests.items():
        choices = _values_of(switch, inputs[switch.name], list(guards))
        if choices and math.prod(map(len, (*switches, choices))) <= _MAX_CASES:
            switches.append(choices)
    return switches


def _values_of(switch: Symbol, name: str, guards: Sequence[Expr]) -> list[_SwitchValue]:
    """False and true, or each number that the switch is compared with and one for all others."""
    if (switch.lo, switch.hi) == (0, 1):
        return [
            _SwitchValue(switch, 0, f"{name} = false"),
            _SwitchValue(switch, 1, f"{name} = true"),
        ]

    def outcome(value: int) -> list[bool]:
        return [evaluate(guard, {switch.name: value}) != 0 for guard in guards]

    constants = sorted(constants_in(guards))
    other = constants[-1] + 1
    try:
        special = [value for value in constants if outcome(value) != outcome(other)]
        neighbours = {value + step for value in special for step in (-1, 1)} - set(special)
        if not special or any(outcome(value) != outcome(other) for value in neighbours):
            return []  # it is tested for more than equality
    except (ArithmeticError, ValueError):
        return []
    otherwise = _SwitchValue(switch, other, " and ".join(f"{name} != {value}" for value in special))
    return [*(_SwitchValue(switch, value, f"{name} = {value}") for value in special), otherwise]
