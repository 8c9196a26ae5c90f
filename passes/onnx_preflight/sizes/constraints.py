"""A model's requirements, in their simplest form and apart for each setting of its switches.

A switch is an input such as `use_cache_branch` or `sr`, whose value chooses a branch.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import onnx_ir as ir

from onnx_preflight.analysis import (
    Analysis,
    Atom,
    Expr,
    Int,
    Need,
    Origin,
    Requirement,
    Symbol,
    at_least,
    differ,
    equal,
    evaluate,
    exact_quotient,
    substitute,
    symbol,
    symbols_of,
)
from onnx_preflight.sizes.nearest import distinct_requirements, symbols_in
from onnx_preflight.sizes.trials import (
    all_near,
    constants_in,
    trial_assignments,
)

_MAX_CASES = 8
_USUALLY_IDLE = ("broadcast", "int32", "int64")


@dataclass(frozen=True, eq=False)
class Constraint:
    """One requirement of a node.

    Attributes:
        exact: As the node has it.
        simple: The same where no input is empty, nothing overflows, and broadcasts met equal sizes.
    """

    exact: Requirement
    simple: Requirement

    @cached_property
    def symbols(self) -> list[Symbol]:
        return symbols_in(self.simple)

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
    def net_sides(self) -> tuple[Int, Int]:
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
        """Whether it holds some dims against others, as `S = P + T` does."""
        a, b = self.net_sides
        return isinstance(a, Expr) and isinstance(b, Expr) and a.symbols.isdisjoint(b.symbols)

    def holds(self, sizes: Mapping[str, int]) -> bool:
        return is_met(self.simple, sizes)

    def holds_in_full(self, sizes: Mapping[str, int]) -> bool:
        """Whether it holds, and not just because a size happens to be 1 and broadcasts."""
        return is_met(self.in_full, sizes)

    @cached_property
    def in_full(self) -> Requirement:
        is_broadcast = self.simple.need is Need.BROADCAST
        return replace(self.simple, need=Need.EQUAL) if is_broadcast else self.simple

    @cached_property
    def with_data(self) -> list[Requirement]:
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
        return not all(map(self.holds, trial_assignments(self.symbols, self.expressions)))


class Case(NamedTuple):
    """What holds for one setting of the switches.

    Attributes:
        when: The setting in words. It is empty if there are no switches.
        nonempty: The dims that must not be 0, each with the first node to need that.
    """

    when: str
    constraints: list[Constraint]
    nonempty: dict[str, ir.Node]


def cases_of(model: ir.Model, facts: Analysis) -> list[Case]:
    requirements = distinct_requirements(facts.requirements)
    cases = []
    for setting in itertools.product(*_switches(model, requirements)):
        values: dict[Expr, Int] = {choice.switch: choice.value for choice in setting}
        settled = (_substituted(requirement, values) for requirement in requirements)
        reached = [requirement for requirement in settled if 0 not in requirement.guards]
        when = " and ".join(choice.text for choice in setting)
        cases.append(Case(when, _constraints(reached), _nonempty(reached)))
    return cases


def are_input_dims(symbols: Iterable[Symbol]) -> bool:
    return all(s.origin is Origin.INPUT for s in symbols)


def is_met(requirement: Requirement, sizes: Mapping[str, int]) -> bool:
    try:
        return requirement.holds(sizes)
    except (ArithmeticError, ValueError):  # a size is undefined, as after a division by 0
        return False


def _constraints(requirements: Sequence[Requirement]) -> list[Constraint]:
    by_simple = {_simplified(requirement): requirement for requirement in requirements}
    distinct = distinct_requirements(by_simple)
    return [Constraint(by_simple[simple], simple) for simple in distinct if not _is_proven(simple)]


def _simplified(requirement: Requirement) -> Requirement:
    above_zero: dict[Expr, Int] = {
        s: symbol(s.name, 1, s.hi, s.origin)
        for s in symbols_in(requirement)
        if s.lo == 0 and s.origin is not Origin.VALUE
    }
    simple = _substituted(requirement, above_zero)
    left, right = _ordinary(simple.left), _ordinary(simple.right)
    if simple.need is Need.EQUAL:  # `B*T = 8*B` is about T alone
        for factor in symbols_of([left]):
            a, b = exact_quotient(left, factor), exact_quotient(right, factor)
            if factor.lo > 0 and a is not None and b is not None:
                left, right = a, b
    return replace(simple, left=left, right=right)


def _ordinary(x: Int) -> Int:
    """`x` with the simplest operand in place of each broadcast, and no integer wrapping."""
    while isinstance(x, Expr):
        found = [p for p in (x, *x.nested) if isinstance(p, Atom) and p.op.name in _USUALLY_IDLE]
        if not found:
            break
        x = substitute(x, {part: _operand(part) for part in found})
    return x


def _operand(part: Atom) -> Int:
    operands: Sequence[Int] = part.args if part.op.name == "broadcast" else part.args[:1]
    return min(operands, key=lambda x: x.size if isinstance(x, Expr) else 0)


def _substituted(requirement: Requirement, values: Mapping[Expr, Int]) -> Requirement:
    sizes = (requirement.left, requirement.right, *requirement.guards)
    left, right, *guards = (substitute(x, values) for x in sizes)
    open_guards = tuple(guard for guard in guards if not differ(guard, 0))
    return replace(requirement, left=left, right=right, guards=open_guards)


def _is_proven(requirement: Requirement) -> bool:
    left, right = requirement.left, requirement.right
    if 0 in requirement.guards:
        return True
    if isinstance(left, int) and isinstance(right, int):
        return requirement.met_by(left, right)
    if requirement.need is Need.AT_LEAST:
        return at_least(left, right)
    return equal(left, right) or (requirement.need is Need.BROADCAST and 1 in (left, right))


def _nonempty(requirements: Iterable[Requirement]) -> dict[str, ir.Node]:
    found: dict[str, ir.Node] = {}
    for requirement in requirements:
        symbols = symbols_in(requirement)
        if requirement.need is not Need.AT_LEAST or not are_input_dims(symbols):
            continue
        if len(symbols) == 1 or requirement.right == 1:
            ordinary = all_near(symbols, 2)
            for dim in symbols:
                if dim.lo == 0 and not is_met(requirement, ordinary | {dim.name: 0}):
                    found.setdefault(dim.name, requirement.node)
    return found


class _Choice(NamedTuple):
    switch: Symbol
    value: int
    text: str


def _switches(model: ir.Model, requirements: Sequence[Requirement]) -> list[list[_Choice]]:
    """The choices for each input that guards test by itself."""
    inputs = {
        f"{v.name}{index}": str(v.name) for v in model.graph.inputs for index in ("[]", "[0]")
    }
    tests: dict[Symbol, set[Expr]] = {}
    for guard in dict.fromkeys(guard for found in requirements for guard in found.guards):
        if isinstance(guard, Expr) and len(guard.symbols) == 1:
            (only,) = guard.symbols
            if only.origin is Origin.VALUE and only.name in inputs:
                tests.setdefault(only, set()).add(guard)
    switches: list[list[_Choice]] = []
    for switch, guards in tests.items():
        choices = _choices(switch, inputs[switch.name], list(guards))
        if choices and math.prod(map(len, (*switches, choices))) <= _MAX_CASES:
            switches.append(choices)
    return switches


def _choices(switch: Symbol, name: str, guards: Sequence[Expr]) -> list[_Choice]:
    """True and false, or each number that it is compared with and then any other."""
    if (switch.lo, switch.hi) == (0, 1):
        return [_Choice(switch, 0, f"{name} = false"), _Choice(switch, 1, f"{name} = true")]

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
    otherwise = _Choice(switch, other, " and ".join(f"{name} != {value}" for value in special))
    return [*(_Choice(switch, value, f"{name} = {value}") for value in special), otherwise]
