"""Input sizes at which a node fails, and whether that is a fault or only a limit of the model."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from onnx_preflight.analysis import (
    Analysis,
    Expr,
    Int,
    Need,
    Origin,
    Requirement,
    Symbol,
    clash,
    evaluate,
    source_of,
    symbols_of,
)
from onnx_preflight.checks.findings import (
    CheckReport,
    Finding,
    Kind,
    finding_at,
    pinned_sizes,
    show_sizes,
)
from onnx_preflight.checks.sizes import wording
from onnx_preflight.dims import DimRange, DimSum, axis_ranges
from onnx_preflight.graph import is_op, label
from onnx_preflight.sizes import (
    RESTING_SIZES,
    Case,
    Constraint,
    all_near,
    are_input_dims,
    cases_of,
    find_sizes,
    is_met,
    sizes_to_try,
    some_of,
    symbols_in,
    trial_assignments,
    trial_sizes,
    working_sizes,
)

MAX_CONSTRAINTS = 256  # distinct ones that are searched
_MAX_TRIES = 32  # failing sizes to try for one at which no earlier node fails first
_LONGEST_RELATION = 120  # characters
_JOINING = ("Concat", "Gemm", "MatMul", "MatMulInteger", "QLinearMatMul", "Reshape")

_Sizes = dict[str, int]


class _Reason(enum.Enum):
    """Why sizes that fail are a fault."""

    NEVER_MET = "no size works"
    GAP = "they lie between sizes that work"
    IN_RANGE = "they lie in a range that was given"
    NO_MATCH = "no size of the other input goes with them"


def check_conflicts(
    model: ir.Model, facts: Analysis, ranges: Mapping[str, DimRange], report: CheckReport
) -> None:
    """Sort what nodes need. Each constraint is the first of these that applies.

    1. One that depends on data: unproven, if it can be a fault.
    2. One that is the first to fail at some sizes, for a `_Reason`: a finding.
    3. One that fails at other sizes: a requirement.

    Args:
        ranges: The sizes that the model is meant for.
    """
    cases = cases_of(model, facts)
    statements = []
    faults: dict[tuple[_Reason, frozenset[str], ir.Node | None], Finding] = {}
    for case in cases:
        if skipped := case.constraints[MAX_CONSTRAINTS:]:
            message = f"{len(skipped):,} later size relations were not searched"
            report.unproven.append(finding_at(skipped[0].exact.node, Kind.SIZE_CONFLICT, message))
        search = _Search(case, facts, ranges)
        stated: dict[str, ir.Node] = {}
        for constraint in case.constraints[:MAX_CONSTRAINTS]:
            node = constraint.exact.node
            if not constraint.is_about_inputs:  # 1
                _note_data_dependence(constraint, report)
            elif not constraint.can_fail:
                continue
            elif (found := search.fault(constraint)) is not None:  # 2
                reason, sizes = found
                key = reason, constraint.names, None if constraint.names else node
                if key not in faults:
                    faults[key] = search.finding(constraint, sizes)
                elif label(node) not in (faults[key].node, *faults[key].also):
                    faults[key].also.append(label(node))
            else:  # 3
                stated.setdefault(wording.sentence(constraint), node)
        for name, node in case.nonempty.items():
            if not any(text.startswith(f"{name} must be at least") for text in stated):
                stated[f"{name} must be at least 1"] = node
        statements.append(stated)
    report.findings += faults.values()
    for case, stated in zip(cases, statements):
        for text, node in stated.items():
            is_common = all(text in others for others in statements)
            message = text if is_common else f"{text}, if {case.when}"
            report.requirements.append(finding_at(node, Kind.REQUIREMENT, message))


def _note_data_dependence(constraint: Constraint, report: CheckReport) -> None:
    requirement = constraint.simple
    sides = symbols_of((requirement.left, requirement.right))
    unguarded = Constraint(constraint.exact, replace(requirement, guards=()))
    if sides and are_input_dims(sides):
        if unguarded.can_fail:
            message = f"{wording.sentence(unguarded)}, if this node runs"
            report.requirements.append(finding_at(requirement.node, Kind.REQUIREMENT, message))
        if not unguarded.can_fail or _is_plain_agreement(unguarded):
            return
    if _joins_operands(requirement):
        relation = wording.literally(requirement)
        if len(relation) >= _LONGEST_RELATION:
            relation = "its operands must agree in size"
        message = f"{relation}, which depends on the values of the inputs"
        if any(symbol.origin is Origin.CAPPED for symbol in sides):
            message = "its operands must agree in sizes that are too involved to follow"
        report.unproven.append(finding_at(requirement.node, Kind.SIZE_CONFLICT, message))


def _joins_operands(requirement: Requirement) -> bool:
    if requirement.need is Need.AT_LEAST:
        return False
    return requirement.need is Need.BROADCAST or is_op(requirement.node, *_JOINING)


def _is_plain_agreement(constraint: Constraint) -> bool:
    """Whether it only says how the size of one input follows from others, as `S = P + T` does."""
    if not constraint.is_relation:
        return False
    sides = constraint.net_sides
    if constraint.simple.need is Need.AT_LEAST or any(isinstance(x, Symbol) for x in sides):
        return True
    if all(isinstance(x, Expr) and x.nested <= x.symbols for x in sides):  # polynomials
        return True
    return wording.same_function_of(*sides) is not None


class _Search:
    """The search for sizes that show a fault, in one case."""

    def __init__(self, case: Case, facts: Analysis, ranges: Mapping[str, DimRange]) -> None:
        self._case, self._facts, self._ranges = case, facts, ranges
        searched = case.constraints[:MAX_CONSTRAINTS]
        self._constraints = [c for c in searched if c.is_about_inputs and c.can_fail]
        self._agreements = [c.in_full for c in self._constraints if _is_plain_agreement(c)]
        by_label = axis_ranges(facts.input_axes, ranges)
        self._given = {
            axis.dim: given
            for axis in facts.input_axes
            if (given := by_label.get(axis.label)) and (given.low or given.high is not None)
        }
        # PyTorch names a dim `4*U` if it takes only multiples of 4. Each has a step and an offset.
        self._steps = {
            axis.dim: (spelled.terms[0][1], spelled.constant)
            for axis in facts.input_axes
            if (spelled := DimSum.parse(axis.declared or "")) and len(spelled.terms) == 1
            if spelled.terms[0][1] > 1 and not self._given.get(axis.dim, DimRange()).pinned
        }
        # A range for a dim that follows from others, as `S = P + T` does, is a range for those.
        self._derived = []
        for name, given in list(self._given.items()):
            parts = [s.name for s in symbols_of([facts.input_dims[name]])]
            if parts and name not in parts:
                self._derived.append((facts.input_dims[name], given))
                self._given = dict.fromkeys(parts, DimRange()) | self._given

    def fault(self, constraint: Constraint) -> tuple[_Reason, _Sizes] | None:
        """Why the constraint is a fault, and sizes of all dims at which it is the first to fail."""
        earlier = [c.simple for c in self._constraints[: self._constraints.index(constraint)]]
        for reason, trials in self._trials(constraint):
            others = [] if reason is _Reason.NEVER_MET else self._agreements
            kept = [*earlier, *(r for r in others if r is not constraint.in_full)]
            meant = (s for s in trials if self._is_in_ranges(s) and self._is_as_named(s))
            for failing in itertools.islice(meant, _MAX_TRIES):
                sizes = _completed(failing, kept, self._facts.input_dims)
                if sizes is None or not self._is_in_ranges(sizes):
                    continue
                is_decided = all(s.name in sizes for s in symbols_in(constraint.exact))
                if is_decided and not is_met(constraint.exact, sizes):
                    return reason, sizes
        return None

    def _trials(self, constraint: Constraint) -> Iterator[tuple[_Reason, Iterator[_Sizes]]]:
        def failing() -> Iterator[_Sizes]:
            tried = trial_assignments(constraint.symbols, constraint.expressions)
            return itertools.filterfalse(constraint.holds, tried)

        if not self._can_be_met(constraint):
            yield _Reason.NEVER_MET, failing()
        elif _is_plain_agreement(constraint):
            return
        elif constraint.is_relation and constraint.simple.need is not Need.MULTIPLE:
            # Two inputs can always be given sizes that differ. The fault is a size with no match.
            yield _Reason.NO_MATCH, (s for s in failing() if _has_unmatched_side(constraint, s))
        else:
            yield _Reason.GAP, self._gaps(constraint)
            if not constraint.names.isdisjoint(self._given):
                yield _Reason.IN_RANGE, (s for s in failing() if self._is_promised(constraint, s))

    def _can_be_met(self, constraint: Constraint) -> bool:
        """Whether it holds at some size, together with the earlier constraints on the same dims."""
        position = self._constraints.index(constraint)
        so_far = self._constraints[: position + 1]
        same = [r for c in so_far if c.names == constraint.names for r in self._needs(c)]
        for sizes in trial_assignments(constraint.symbols, constraint.expressions):
            if all(is_met(requirement, sizes) for requirement in same):
                return True
        free = {s.name: self._allowed(s) for s in constraint.symbols}
        return find_sizes(same, dict.fromkeys(free, 1), free) is not None

    def _needs(self, constraint: Constraint) -> list[Requirement]:
        """A run that only gives an empty result does not work, unless an input is pinned to 0."""
        is_meant_empty = any(given.high == 0 for given in self._given.values())
        return [constraint.simple] if is_meant_empty else constraint.with_data

    def _allowed(self, dim: Symbol) -> range:
        """With 0, unless a node or a range rules it out. A cache starts empty."""
        may_be_empty = dim.lo == 1 and dim.name not in self._case.nonempty
        is_floor_given = self._given.get(dim.name, DimRange()).low > 0
        return range(0 if may_be_empty and not is_floor_given else dim.lo, dim.hi + 1)

    def _gaps(self, constraint: Constraint) -> Iterator[_Sizes]:
        """Sizes that fail, where a smaller and a larger size of one dim work."""
        related = [c for c in self._constraints if c.names <= constraint.names]
        for line in _lines(constraint.symbols, related):
            good = [
                i for i, sizes in enumerate(line) if all(c.holds_in_full(sizes) for c in related)
            ]
            if len(good) > 1:
                yield from itertools.filterfalse(constraint.holds, line[good[0] : good[-1]])

    def _is_promised(self, constraint: Constraint, sizes: _Sizes) -> bool:
        """Whether the dims with a range fail at these sizes, whatever the other dims are.

        A range that starts at 0 or 1 means "from the smallest", so a least length is no fault.
        """
        free = {}
        for dim in constraint.symbols:
            if dim.name not in self._given:
                free[dim.name] = self._allowed(dim)
            elif constraint.simple.need is Need.AT_LEAST and self._given[dim.name].low <= 1:
                free[dim.name] = range(sizes[dim.name], dim.hi + 1)
        return find_sizes(self._needs(constraint), sizes, free) is None

    def _is_as_named(self, sizes: _Sizes) -> bool:
        return all(
            (sizes[name] - offset) % step == 0
            for name, (step, offset) in self._steps.items()
            if name in sizes
        )

    def _is_in_ranges(self, sizes: _Sizes) -> bool:
        return all(
            evaluate(size, sizes) in given
            for size, given in self._derived
            if all(s.name in sizes for s in symbols_of([size]))
        )

    def finding(self, constraint: Constraint, sizes: _Sizes) -> Finding:
        requirement = constraint.exact
        sides = requirement.left, requirement.right
        message = clash(requirement, *(evaluate(side, sizes) for side in sides))
        shown = {s.name: sizes[s.name] for s in constraint.symbols} or pinned_sizes(self._ranges)
        setting = list(filter(None, (show_sizes(shown, self._ranges), self._case.when)))
        if setting:
            message = f"at {', '.join(setting)}, {message}"
        for side, operand in zip(sides, requirement.operands):
            if operand is None or operand.axis is None:
                continue
            if trail := source_of(self._facts, operand.value, side, sizes):
                message += f"; {evaluate(side, sizes):,} comes from {trail}"
        fix = "Pad or trim the operands to one size just before they meet."
        if working := self._what_works(constraint):
            message += f"; {working}"
            fix = "Give the model such sizes only, or pad its input to them."
        if requirement.need is Need.AT_LEAST:
            fix = "Keep the inputs within the sizes that work, and narrow --dim to them."
        return finding_at(requirement.node, Kind.SIZE_CONFLICT, message, fix, sizes)

    def _what_works(self, constraint: Constraint) -> str | None:
        if len(constraint.symbols) != 1:
            rule = wording.rule_of(constraint)
            return rule.sentence() if constraint.symbols and rule.is_upper_limit else None
        dim = constraint.symbols[0]
        sizes = working_sizes([c for c in self._constraints if c.names == constraint.names])
        if sizes is None:
            return None
        if not sizes.is_range:
            return f"for {dim}, {sizes} work"
        if sizes.high is None:
            return f"{dim} works from {sizes.low:,}"
        start = "up" if sizes.low <= dim.lo else f"from {sizes.low:,}"
        return f"{dim} works {start} to {sizes.high:,}"


def _lines(symbols: Sequence[Symbol], constraints: Sequence[Constraint]) -> Iterator[list[_Sizes]]:
    """Rising sizes of one dim while the others stay put, and then of all dims together."""
    varied = some_of(symbols)
    for resting in RESTING_SIZES if len(symbols) > 1 else (1,):
        others = all_near(symbols, resting)
        for dim in varied:
            yield [others | {dim.name: size} for size in sizes_to_try(dim, constraints, others)]
    if len(symbols) > 1:
        expressions = [x for constraint in constraints for x in constraint.expressions]
        yield [all_near(symbols, n) for n in trial_sizes(varied[0], expressions)]


def _has_unmatched_side(constraint: Constraint, sizes: _Sizes) -> bool:
    left, right = constraint.net_sides
    a, b = evaluate(left, sizes), evaluate(right, sizes)
    node = constraint.exact.node
    return min(a, b) > 0 and not (_can_equal(node, right, a) and _can_equal(node, left, b))


def _can_equal(node: ir.Node, side: Int, size: int) -> bool:
    """Whether any sizes of its dims give one side of a requirement this size."""
    free = {s.name: range(0 if s.lo == 1 else s.lo, s.hi + 1) for s in symbols_of([side])}
    equality = Requirement(node, Need.EQUAL, side, size)
    return find_sizes([equality], dict.fromkeys(free, 0), free) is not None


def _completed(
    fixed: _Sizes, requirements: Sequence[Requirement], dims: Mapping[str, Int]
) -> _Sizes | None:
    """Small sizes for the other input dims, at which the requirements are met."""
    free: dict[str, range] = {}
    for requirement in requirements:
        for symbol in symbols_in(requirement):
            if symbol.name not in fixed:  # later mentions are narrowed by the nodes in between
                free.setdefault(symbol.name, range(symbol.lo, symbol.hi + 1))
    sizes = find_sizes(requirements, dict.fromkeys(free, 1) | fixed, free)
    if sizes is None:
        return None
    for name, dim in dims.items():  # one that no requirement has mentioned yet
        sizes = all_near(symbols_of([dim]), 1) | sizes
        sizes.setdefault(name, evaluate(dim, sizes))
    return {name: sizes[name] for name in dims}
