"""Input sizes at which a node gets operands that disagree."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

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
    distinct_requirements,
    evaluate,
    find_sizes,
    source_of,
    symbols_in,
    symbols_of,
)
from onnx_preflight.checks import size_wording, trial_sizes
from onnx_preflight.checks.findings import (
    CheckReport,
    Finding,
    Kind,
    finding_at,
    pinned_sizes,
    show_sizes,
)
from onnx_preflight.dims import DimRange
from onnx_preflight.graph import is_op

MAX_REQUIREMENTS = 256  # distinct ones that are searched
_MAX_TRIES = 32  # failing sizes to try for one at which no earlier node fails first
_LONGEST_RELATION = 120  # characters
_JOINING = ("Concat", "Gemm", "MatMul", "MatMulInteger", "QLinearMatMul", "Reshape")


def check_conflicts(facts: Analysis, ranges: Mapping[str, DimRange], report: CheckReport) -> None:
    """Sort the relations that nodes need. Each is the first of these that applies.

    1. What any model may ask of its inputs, such as a least length: a requirement.
    2. One that depends on data: unproven, if it can be a fault.
    3. One that is the first to fail at some input sizes: a finding.
    4. One between unrelated inputs, which can always be matched: a requirement.
    """
    distinct = distinct_requirements(facts.requirements)
    if skipped := distinct[MAX_REQUIREMENTS:]:
        message = f"{len(skipped):,} later size relations were not searched"
        report.unproven.append(finding_at(skipped[0].node, Kind.SIZE_CONFLICT, message))
    searched = distinct[:MAX_REQUIREMENTS]
    decidable = [r for r in searched if _are_input_dims(symbols_in(r))]
    reported: set[tuple[ir.Node, tuple[Symbol, ...]]] = set()
    for requirement in searched:
        symbols = tuple(symbols_of(_sides(requirement)))
        is_ordinary = not _can_be_fault(requirement) or _is_plain_agreement(requirement)
        if symbols and _are_input_dims(symbols) and is_ordinary:  # 1
            report.requirements += _statement(requirement)
        elif requirement not in decidable:  # 2
            if _can_be_fault(requirement):
                report.unproven.append(_depends_on_data(requirement))
        elif (sizes := _witness(requirement, decidable, facts)) is not None:  # 3
            if (requirement.node, symbols) not in reported:
                reported.add((requirement.node, symbols))
                report.findings.append(_conflict(requirement, sizes, decidable, facts, ranges))
        elif _are_sides_independent(requirement):  # 4
            report.requirements += _statement(requirement)


def _sides(requirement: Requirement) -> tuple[Int, Int]:
    return requirement.left, requirement.right


def _are_input_dims(symbols: Iterable[Symbol]) -> bool:
    return all(symbol.origin is Origin.INPUT for symbol in symbols)


def _can_be_fault(requirement: Requirement) -> bool:
    """A least length, as of a Conv's input, is something to know and not a conflict."""
    if requirement.need is Need.AT_LEAST:
        return False
    return requirement.need is Need.BROADCAST or is_op(requirement.node, *_JOINING)


def _are_sides_independent(requirement: Requirement) -> bool:
    a, b = _sides(requirement)
    return isinstance(a, Expr) and isinstance(b, Expr) and a.symbols.isdisjoint(b.symbols)


def _is_plain_agreement(requirement: Requirement) -> bool:
    """Whether it only says how the size of one input follows from others, as `S = P + T` does."""
    if requirement.need is Need.MULTIPLE:
        return False
    a, b = _sides(requirement)
    if _is_defined_by(a, b) or _is_defined_by(b, a):
        return True
    if not _are_sides_independent(requirement):
        return False
    are_polynomials = all(isinstance(x, Expr) and x.nested <= x.symbols for x in (a, b))
    return are_polynomials or size_wording.about_dims(requirement) is not None


def _is_defined_by(side: Int, other: Int) -> bool:
    return isinstance(side, Symbol) and side not in symbols_of([other])


def _statement(requirement: Requirement) -> list[Finding]:
    """A requirement in words, unless it only fails at sizes that nobody has."""
    left, right = _sides(requirement)
    symbols = symbols_of((left, right))
    least = {s.name: s.lo for s in symbols}
    tried = itertools.chain([least], trial_sizes.assignments(symbols, (left, right)))
    if all(requirement.met_by(evaluate(left, sizes), evaluate(right, sizes)) for sizes in tried):
        return []
    message = size_wording.about_dims(requirement) or size_wording.literally(requirement)
    if not _are_input_dims(symbols_of(requirement.guards)):
        message += ", if this node runs"
    return [finding_at(requirement.node, Kind.REQUIREMENT, message)]


def _depends_on_data(requirement: Requirement) -> Finding:
    relation = size_wording.literally(requirement)
    if len(relation) >= _LONGEST_RELATION:
        relation = "its operands must agree in size"
    message = f"{relation}, which depends on the values of the inputs"
    return finding_at(requirement.node, Kind.SIZE_CONFLICT, message)


def _witness(
    requirement: Requirement, in_order: Sequence[Requirement], facts: Analysis
) -> dict[str, int] | None:
    """Sizes of all input dims at which this is the first requirement to fail."""
    earlier = in_order[: in_order.index(requirement)]
    for failing in itertools.islice(_failing_sizes(requirement), _MAX_TRIES):
        sizes = _completed(failing, earlier, facts.input_dims)
        if sizes is not None:
            return sizes
    return None


def _failing_sizes(requirement: Requirement) -> Iterator[dict[str, int]]:
    # Two inputs can always be given sizes that differ. The fault is a size with no match.
    is_about_matching = (
        _are_sides_independent(requirement) and requirement.need is not Need.MULTIPLE
    )
    for sizes in trial_sizes.assignments(symbols_in(requirement), _sides(requirement)):
        if requirement.holds(sizes):
            continue
        if not is_about_matching or _has_unmatched_side(requirement, sizes):
            yield sizes


def _has_unmatched_side(requirement: Requirement, sizes: Mapping[str, int]) -> bool:
    left, right = (evaluate(side, sizes) for side in _sides(requirement))
    if left <= 0 or right <= 0:
        return False
    can_match_left = _can_equal(requirement, requirement.right, left)
    return not can_match_left or not _can_equal(requirement, requirement.left, right)


def _completed(
    fixed: Mapping[str, int], requirements: Sequence[Requirement], dims: Mapping[str, Int]
) -> dict[str, int] | None:
    """Small sizes for the other input dims, at which the requirements are met."""
    free: dict[str, range] = {}
    for requirement in requirements:
        for symbol in symbols_in(requirement):
            if symbol.name not in fixed:  # later mentions are narrowed by the nodes in between
                free.setdefault(symbol.name, range(symbol.lo, symbol.hi + 1))
    sizes = find_sizes(requirements, dict.fromkeys(free, 1) | dict(fixed), free)
    if sizes is None:
        return None
    for name, dim in dims.items():  # one that no requirement has mentioned yet
        sizes = trial_sizes.alike(symbols_of([dim]), 1) | sizes
        sizes.setdefault(name, evaluate(dim, sizes))
    return {name: sizes[name] for name in dims}


def _can_equal(requirement: Requirement, side: Int, size: int) -> bool:
    """Whether any sizes of its dims give one side of a requirement this size."""
    free = {symbol.name: range(symbol.lo, symbol.hi + 1) for symbol in symbols_of([side])}
    equality = Requirement(requirement.node, Need.EQUAL, side, size)
    return find_sizes([equality], dict.fromkeys(free, 0), free) is not None


def _conflict(
    requirement: Requirement,
    sizes: dict[str, int],
    every: Sequence[Requirement],
    facts: Analysis,
    ranges: Mapping[str, DimRange],
) -> Finding:
    symbols = symbols_of(_sides(requirement))
    message = clash(requirement, *(evaluate(side, sizes) for side in _sides(requirement)))
    if shown := {symbol.name: sizes[symbol.name] for symbol in symbols} or pinned_sizes(ranges):
        message = f"at {show_sizes(shown, ranges)}, {message}"
    for side, operand in zip(_sides(requirement), requirement.operands):
        if operand is None:
            continue
        value, axis = operand
        if axis is not None and (trail := source_of(facts, value, side, sizes)):
            message += f"; {evaluate(side, sizes):,} comes from {trail}"
    fix = "Pad or trim the operands to one size just before they meet."
    if working := _working_sizes(requirement, sizes, every):
        message += f"; {working}"
        fix = "Give the model such sizes only, or pad its input to them."
    return finding_at(requirement.node, Kind.SIZE_CONFLICT, message, fix, sizes)


def _working_sizes(
    failing: Requirement, sizes: Mapping[str, int], every: Sequence[Requirement]
) -> str | None:
    """For a conflict that one dim decides, the sizes of that dim at which there is none."""
    symbols = symbols_of(_sides(failing))
    if len(symbols) != 1:
        return None
    name = symbols[0].name
    on_this_dim = [r for r in every if [s.name for s in symbols_of(_sides(r))] == [name]]
    faults = [r for r in on_this_dim if _can_be_fault(r)]

    def works(size: int) -> bool:
        return all(r.holds({**sizes, name: size}) for r in faults)

    return size_wording.working_sizes(symbols[0], works, failing, on_this_dim)
