"""Input sizes at which a node fails, and whether that is a fault or only a limit of the model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import onnx_ir as ir

from onnx_preflight.analysis import (
    Analysis,
    Certainty,
    Need,
    clash,
    evaluate,
    source_of,
)
from onnx_preflight.checks.findings import (
    Entry,
    Kind,
    finding,
    pinned_sizes,
    requirement,
    show_sizes,
)
from onnx_preflight.checks.sizes import wording
from onnx_preflight.checks.sizes.open_questions import open_questions
from onnx_preflight.dims import DimRange
from onnx_preflight.graph import label
from onnx_preflight.sizes import (
    Case,
    Constraint,
    FaultReason,
    FaultSearch,
    Sizes,
    WorkingSizes,
    cases_of,
    working_sizes,
)


def size_conflicts(
    model: ir.Model, facts: Analysis, ranges: Mapping[str, DimRange]
) -> Iterator[Entry]:
    """Report each constraint of the model as the first of these that applies.

    1. The input dims do not decide it: see `open_questions`.
    2. It is the first to fail at sizes where the model ought to work: a finding.
       If the sizes that work follow a rule, such as multiples of 8, that is a requirement too.
    3. It fails at other sizes: a requirement.

    Args:
        ranges: The sizes that the model is meant for.
    """
    cases = cases_of(model, facts)
    yield from open_questions(model, facts, cases)
    limits_by_case = []
    # Nodes that fail for one reason on the same dims share a finding.
    faults: dict[tuple[FaultReason, frozenset[str], ir.Node | None], Entry] = {}
    for case in cases:
        search = FaultSearch(case, facts, ranges)
        limits: dict[str, ir.Node] = {}
        for constraint in case.constraints:
            node = constraint.exact.node
            if not constraint.is_about_inputs or not search.can_fail(constraint):  # 1
                continue
            if (found := search.fault(constraint)) is not None:  # 2
                reason, sizes = found
                key = reason, constraint.names, None if constraint.names else node
                if key not in faults:
                    faults[key] = _conflict(constraint, sizes, case, facts, ranges)
                    if (working := _working_sizes(constraint, case)) and not working.is_range:
                        limits[f"{constraint.symbols[0]} works at {working}"] = node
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
    if needed.certainty is Certainty.SOME_VALUES:
        setting.append("without padding")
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


def _working_sizes(constraint: Constraint, case: Case) -> WorkingSizes | None:
    """For a constraint on one dim, the sizes that all constraints on that dim allow."""
    own = [other for other in case.on_inputs if other.names == constraint.names]
    return working_sizes(own) if own and len(constraint.symbols) == 1 else None


def _what_works(constraint: Constraint, case: Case) -> str | None:
    if len(constraint.symbols) != 1:
        relation = wording.relation_of(constraint)
        return relation.sentence() if constraint.symbols and relation.is_upper_limit else None
    dim = constraint.symbols[0]
    sizes = _working_sizes(constraint, case)
    if sizes is None:
        return None
    if not sizes.is_range:
        return f"for {dim}, {sizes} work"
    if sizes.high is None:
        return f"{dim} works from {sizes.low:,}"
    start = "up" if sizes.low <= dim.lo else f"from {sizes.low:,}"
    return f"{dim} works {start} to {sizes.high:,}"
