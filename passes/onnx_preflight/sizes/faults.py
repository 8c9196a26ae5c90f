"""The search for sizes at which a node fails although the model ought to work there."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from onnx_preflight.analysis import (
    Analysis,
    Int,
    Need,
    Requirement,
    Symbol,
    complexity,
    evaluate,
    symbols_of,
)
from onnx_preflight.dims import DimRange, DimSum, axis_ranges
from onnx_preflight.sizes.constraints import Case, Constraint
from onnx_preflight.sizes.input_constraints import Sizes
from onnx_preflight.sizes.nearest import find_sizes, is_met
from onnx_preflight.sizes.trials import (
    BACKGROUND_SIZES,
    all_near,
    dims_to_vary,
    scattered,
    searched_range,
    trial_sizes,
)
from onnx_preflight.sizes.working import sizes_to_try

_MAX_TRIES = 32  # failing sizes to try, in search of one at which no earlier node fails
_MAX_WORK = 8192  # sizes from the ranges that one constraint is tried at, times its operators


class FaultReason(enum.Enum):
    """Why sizes that fail are a fault."""

    NEVER_MET = "no size works"
    GAP = "they lie between sizes that work"
    IN_RANGE = "they lie in a range that was given"
    NO_MATCH = "no size of the other input goes with them"


class FaultSearch:
    """The search for one setting of a model's switches, within the ranges that it is meant for."""

    def __init__(self, case: Case, facts: Analysis, ranges: Mapping[str, DimRange]) -> None:
        self._case, self._facts, self._constraints = case, facts, case.on_inputs
        self._ties = [c.without_broadcast for c in self._constraints if c.ties_inputs]
        by_label = axis_ranges(facts.input_axes, ranges)
        self._given = {
            axis.dim: given
            for axis in facts.input_axes
            if (given := by_label.get(axis.label)) and given.is_bounded
        }
        # PyTorch names a dim `4*U + 1` if it takes only such sizes.
        self._steps: dict[str, DimRange] = {}
        for axis in facts.input_axes:
            formula = DimSum.parse(axis.declared or "")
            is_pinned = self._given.get(axis.dim, DimRange()).pinned
            if formula and len(formula.terms) == 1 and not is_pinned:
                ((_, step),) = formula.terms
                if step > 1:
                    self._steps[axis.dim] = DimRange(formula.constant % step, step=step)
        self._steps |= {name: given for name, given in self._given.items() if given.step > 1}
        # A range for a dim that follows from others, as `S = P + T` does, limits those too.
        self._derived = []
        for name, given in list(self._given.items()):
            parts = [s.name for s in symbols_of([facts.input_dims[name]])]
            if parts and name not in parts:
                self._derived.append((facts.input_dims[name], given))
                self._given = dict.fromkeys(parts, DimRange()) | self._given
        self._from_smallest = starting_from_smallest(facts, self._given)

    def fault(self, constraint: Constraint) -> tuple[FaultReason, Sizes] | None:
        """Why the constraint is a fault, and sizes of all dims at which it is the first to fail."""
        earlier = [c.simple for c in self._before(constraint)]
        for reason, trials in self._trials(constraint):
            others = [] if reason is FaultReason.NEVER_MET else self._ties
            kept = [*earlier, *(r for r in others if r is not constraint.without_broadcast)]
            meant = (s for s in trials if self._is_in_ranges(s) and self._is_on_steps(s))
            for failing in itertools.islice(meant, _MAX_TRIES):
                sizes = self._completed(failing, kept)
                if sizes is None or not self._is_in_ranges(sizes):
                    continue
                is_decided = all(s.name in sizes for s in constraint.exact.symbols)
                if is_decided and not is_met(constraint.exact, sizes):
                    return reason, sizes
        return None

    def _trials(self, constraint: Constraint) -> Iterator[tuple[FaultReason, Iterator[Sizes]]]:
        """Each reason that could make the constraint a fault, with the sizes that would show it."""
        tried = itertools.chain(constraint.trials(), self._across_ranges(constraint))
        failing = itertools.filterfalse(constraint.holds, tried)
        if not self._can_be_met(constraint):
            yield FaultReason.NEVER_MET, failing
        elif constraint.ties_inputs:
            return
        elif constraint.is_relation and constraint.simple.need is not Need.MULTIPLE:
            # Two inputs can always be given sizes that differ. The fault is a size with no match.
            yield FaultReason.NO_MATCH, (s for s in failing if _has_unmatched_side(constraint, s))
        else:
            yield FaultReason.GAP, self._gaps(constraint)
            if not constraint.names.isdisjoint(self._given):
                yield (
                    FaultReason.IN_RANGE,
                    (s for s in failing if self._fails_within_ranges(constraint, s)),
                )

    def can_fail(self, constraint: Constraint) -> bool:
        """Whether a trial size, or one from the ranges, breaks a constraint about inputs."""
        return constraint.can_fail or not all(
            map(constraint.holds, self._across_ranges(constraint))
        )

    def _across_ranges(self, constraint: Constraint) -> Iterator[Sizes]:
        """All sizes in the ranges, or a scatter where they are many."""
        if constraint.names.isdisjoint(self._given):
            return iter(())
        ranges = {s.name: self._on_steps(s.name, searched_range(s)) for s in constraint.symbols}
        return scattered(ranges, _MAX_WORK // (1 + sum(map(complexity, constraint.expressions))))

    def _on_steps(self, name: str, sizes: range) -> range:
        return self._steps.get(name, DimRange()).on_steps(sizes) or sizes

    def _can_be_met(self, constraint: Constraint) -> bool:
        """Whether it holds at some size, together with the earlier constraints on the same dims."""
        so_far = [*self._before(constraint), constraint]
        same = [r for c in so_far if c.names == constraint.names for r in self._requirements_of(c)]
        for sizes in constraint.trials():
            if all(is_met(requirement, sizes) for requirement in same):
                return True
        free = {s.name: self._allowed(s) for s in constraint.symbols}
        return find_sizes(same, dict.fromkeys(free, 1), free) is not None

    def _before(self, constraint: Constraint) -> list[Constraint]:
        earlier = set(self._case.constraints[: self._case.constraints.index(constraint)])
        return [other for other in self._constraints if other in earlier]

    def _requirements_of(self, constraint: Constraint) -> list[Requirement]:
        """An empty result does not count as working, unless an input is pinned to 0."""
        is_meant_empty = any(given.high == 0 for given in self._given.values())
        return [constraint.simple] if is_meant_empty else constraint.with_nonempty_result

    def _allowed(self, dim: Symbol) -> range:
        """The sizes of a dim, with 0 (a cache starts empty) unless a node or range excludes it."""
        may_be_empty = dim.lo == 1 and dim.name not in self._case.nonempty
        is_floor_given = self._given.get(dim.name, DimRange()).low > 0
        return range(0 if may_be_empty and not is_floor_given else dim.lo, dim.hi + 1)

    def _gaps(self, constraint: Constraint) -> Iterator[Sizes]:
        """Sizes that fail, where a smaller and a larger size of one dim work."""
        related = [c for c in self._constraints if c.names <= constraint.names]
        for sweep in _sweeps(constraint.symbols, related):
            good = [
                i
                for i, sizes in enumerate(sweep)
                if all(c.holds_without_broadcast(sizes) for c in related)
            ]
            if len(good) > 1:
                yield from itertools.filterfalse(constraint.holds, sweep[good[0] : good[-1]])

    def _fails_within_ranges(self, constraint: Constraint, sizes: Sizes) -> bool:
        """Whether the dims with a range fail at these sizes, whatever the other dims are.

        Where the ranges start from the smallest that works, a least length is no fault.
        """
        free = {}
        may_grow = constraint.names & self._from_smallest
        if any(self._given[name].low > 1 for name in constraint.names & self._given.keys()):
            may_grow = frozenset()
        for dim in constraint.symbols:
            if dim.name not in self._given:
                free[dim.name] = self._allowed(dim)
            elif constraint.simple.need is Need.AT_LEAST and dim.name in may_grow:
                free[dim.name] = range(sizes[dim.name], dim.hi + 1)
        return find_sizes(self._requirements_of(constraint), sizes, free) is None

    def _is_on_steps(self, sizes: Sizes) -> bool:
        return all(sizes[name] in steps for name, steps in self._steps.items() if name in sizes)

    def _is_in_ranges(self, sizes: Sizes) -> bool:
        return all(
            evaluate(size, sizes) in given
            for size, given in self._derived
            if all(s.name in sizes for s in symbols_of([size]))
        )

    def _completed(self, fixed: Sizes, requirements: Sequence[Requirement]) -> Sizes | None:
        """Small sizes for the other input dims, at which the requirements are met."""
        free: dict[str, range] = {}
        for requirement in requirements:
            for dim in requirement.symbols:
                if dim.name not in fixed:  # the first requirement sees the dim's widest range
                    free.setdefault(dim.name, self._on_steps(dim.name, range(dim.lo, dim.hi + 1)))
        sizes = find_sizes(requirements, dict.fromkeys(free, 1) | fixed, free)
        if sizes is None:
            return None
        for name, size in self._facts.input_dims.items():
            for dim in symbols_of([size]):  # one that no requirement has mentioned yet
                sizes.setdefault(dim.name, self._on_steps(dim.name, searched_range(dim))[0])
            sizes.setdefault(name, evaluate(size, sizes))
        return {name: sizes[name] for name in self._facts.input_dims}


def starting_from_smallest(facts: Analysis, given: Mapping[str, DimRange]) -> set[str]:
    """The dims whose range means "from the smallest that works", as one from 0 or 1 does.

    A batch is no such dim: whoever gives `B=1..8` does send one row.
    """
    others = {axis.dim for axis in facts.input_axes if axis.axis > 0}
    wide_inputs = {axis.input for axis in facts.input_axes if axis.axis > 0}
    batches = {a.dim for a in facts.input_axes if a.input in wide_inputs} - others
    return {name for name, r in given.items() if r.low <= 1 and not r.pinned} - batches


def _sweeps(symbols: Sequence[Symbol], constraints: Sequence[Constraint]) -> Iterator[list[Sizes]]:
    """Rising sizes of one dim while the others are fixed, and then of all dims together."""
    varied = dims_to_vary(symbols)
    for background in BACKGROUND_SIZES if len(symbols) > 1 else (1,):
        others = all_near(symbols, background)
        for dim in varied:
            yield [others | {dim.name: size} for size in sizes_to_try(dim, constraints, others)]
    if len(symbols) > 1:
        expressions = [x for constraint in constraints for x in constraint.expressions]
        yield [all_near(symbols, n) for n in trial_sizes(varied[0], expressions)]


def _has_unmatched_side(constraint: Constraint, sizes: Sizes) -> bool:
    """Whether one side has a size here that the other side can never have."""
    left, right = constraint.reduced_sides
    a, b = evaluate(left, sizes), evaluate(right, sizes)
    node = constraint.exact.node
    return min(a, b) > 0 and not (_can_equal(node, right, a) and _can_equal(node, left, b))


def _can_equal(node: ir.Node, side: Int, size: int) -> bool:
    """Whether any sizes of its dims give one side of a requirement this size."""
    free = {s.name: range(0 if s.lo == 1 else s.lo, s.hi + 1) for s in symbols_of([side])}
    equality = Requirement(node, Need.EQUAL, side, size)
    return find_sizes([equality], dict.fromkeys(free, 0), free) is not None
