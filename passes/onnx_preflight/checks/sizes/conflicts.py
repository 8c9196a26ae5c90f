"""Input sizes at which a node fails, and whether that is a fault or only a limit of the model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

import onnx_ir as ir

from onnx_preflight.analysis import (
    Analysis,
    Need,
    Origin,
    clash,
    evaluate,
    source_of,
    symbols_of,
)
from onnx_preflight.checks.findings import (
    Entry,
    Kind,
    finding,
    pinned_sizes,
    requirement,
    show_sizes,
    unproven,
)
from onnx_preflight.checks.sizes import wording
from onnx_preflight.dims import DimRange
from onnx_preflight.graph import is_op, label
from onnx_preflight.sizes import (
    Case,
    Constraint,
    FaultReason,
    FaultSearch,
    Sizes,
    are_input_dims,
    cases_of,
    working_sizes,
)

_LONGEST_RELATION = 120  # characters
_JOINING = ("Concat", "Gemm", "MatMul", "MatMulInteger", "QLinearMatMul", "Reshape")


def size_conflicts(
    model: ir.Model, facts: Analysis, ranges: Mapping[str, DimRange]
) -> Iterator[Entry]:
    """Report each constraint of the model as the first of these that applies.

    1. It depends on data: unproven, if it can be a fault.
    2. It is the first to fail at sizes where the model ought to work: a finding.
    3. It fails at other sizes: a requirement.

    Args:
        ranges: The sizes that the model is meant for.
    """
    cases = cases_of(model, facts)
    limits_by_case = []
    # Nodes that fail for one reason on the same dims share a finding.
    faults: dict[tuple[FaultReason, frozenset[str], ir.Node | None], Entry] = {}
    for case in cases:
        if case.skipped:
            message = f"{len(case.skipped):,} later size relations were not searched"
            yield unproven(case.skipped[0].exact.node, Kind.SIZE_CONFLICT, message)
        search = FaultSearch(case, facts, ranges)
        limits: dict[str, ir.Node] = {}
        for constraint in case.constraints:
            node = constraint.exact.node
            if not constraint.is_about_inputs:  # 1
                yield from _data_dependent(constraint)
            elif not constraint.can_fail:
                continue
            elif (found := search.fault(constraint)) is not None:  # 2
                reason, sizes = found
                key = reason, constraint.names, None if constraint.names else node
                if key not in faults:
                    faults[key] = _conflict(constraint, sizes, case, facts, ranges)
                first = faults[key].finding
                if label(node) not in (first.node, *first.also):
                    first.also.append(label(node))
            else:  # 3
                limits.setdefault(wording.sentence(constraint), node)
        for name, node in case.nonempty.items():
            if not any(text.startswith(f"{name} must be at least") for text in limits):
                limits[f"{name} must be at least 1"] = node
        limits_by_case.append(limits)
    yield from faults.values()
    for case, limits in zip(cases, limits_by_case):
        for text, node in limits.items():
            in_every_case = all(text in others for others in limits_by_case)
            message = text if in_every_case else f"{text}, if {case.when}"
            yield requirement(node, Kind.REQUIREMENT, message)


def _data_dependent(constraint: Constraint) -> Iterator[Entry]:
    """For a constraint whose sizes, or whether its node runs, depend on the inputs' values."""
    needed = constraint.simple
    sides = symbols_of((needed.left, needed.right))
    if sides and are_input_dims(sides):
        unguarded = Constraint(constraint.exact, replace(needed, guards=()))
        if not unguarded.can_fail:
            return
        message = f"{wording.sentence(unguarded)}, if this node runs"
        yield requirement(needed.node, Kind.REQUIREMENT, message)
        if unguarded.ties_inputs:
            return
    joins_operands = needed.need is Need.BROADCAST or is_op(needed.node, *_JOINING)
    if joins_operands and needed.need is not Need.AT_LEAST:
        relation = wording.Relation(needed.need, needed.left, needed.right).sentence()
        if len(relation) >= _LONGEST_RELATION:
            relation = "its operands must agree in size"
        message = f"{relation}, which depends on the values of the inputs"
        if any(symbol.origin is Origin.CAPPED for symbol in sides):
            message = "its operands must agree in size, but their formulas are too large to check"
        yield unproven(needed.node, Kind.SIZE_CONFLICT, message)


def _conflict(
    constraint: Constraint,
    sizes: Sizes,
    case: Case,
    facts: Analysis,
    ranges: Mapping[str, DimRange],
) -> Entry:
    needed = constraint.exact
    sides = needed.left, needed.right
    message = clash(needed, *(evaluate(side, sizes) for side in sides))
    shown = {s.name: sizes[s.name] for s in constraint.symbols} or pinned_sizes(ranges)
    setting = list(filter(None, (show_sizes(shown, ranges), case.when)))
    if setting:
        message = f"at {', '.join(setting)}, {message}"
    for side, operand in zip(sides, needed.operands):
        if operand is None or operand.axis is None:
            continue
        if trail := source_of(facts, operand.value, side, sizes):
            message += f"; {evaluate(side, sizes):,} comes from {trail}"
    fix = "Pad or trim the operands to one size just before they meet."
    if working := _what_works(constraint, case):
        message += f"; {working}"
        fix = "Give the model such sizes only, or pad its input to them."
    if needed.need is Need.AT_LEAST:
        fix = "Keep the inputs within the sizes that work, and narrow --dim to them."
    return finding(needed.node, Kind.SIZE_CONFLICT, message, fix, sizes)


def _what_works(constraint: Constraint, case: Case) -> str | None:
    if len(constraint.symbols) != 1:
        relation = wording.relation_of(constraint)
        return relation.sentence() if constraint.symbols and relation.is_upper_limit else None
    dim = constraint.symbols[0]
    sizes = working_sizes([c for c in case.on_inputs if c.names == constraint.names])
    if sizes is None:
        return None
    if not sizes.is_range:
        return f"for {dim}, {sizes} work"
    if sizes.high is None:
        return f"{dim} works from {sizes.low:,}"
    start = "up" if sizes.low <= dim.lo else f"from {sizes.low:,}"
    return f"{dim} works {start} to {sizes.high:,}"
