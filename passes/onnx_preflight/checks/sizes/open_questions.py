"""What the sizes alone do not decide: failures that depend on data, and gaps in the analysis."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from onnx_preflight.analysis import (
    Analysis,
    Certainty,
    Origin,
    Requirement,
    clash,
    evaluate,
    opaque_depth,
    symbols_of,
)
from onnx_preflight.checks.findings import Entry, Kind, requirement, unproven, warning
from onnx_preflight.checks.sizes import wording
from onnx_preflight.graph import is_op, label
from onnx_preflight.sizes import (
    Case,
    Constraint,
    Origins,
    all_near,
    are_input_dims,
    constants_in,
    constraints_of,
    is_met,
)

_LONGEST_RELATION = 120  # characters
_ORDINARY_SIZE = 64


def open_questions(model: ir.Model, facts: Analysis, cases: list[Case]) -> Iterator[Entry]:
    """Report each of these.

    1. A node that fails if too few or too many elements pass a test: a warning.
    2. A table that is too short for some values, at every size: a warning.
    3. A relation between sizes that are not known: unproven.
    4. Indices that are computed from sizes, and may lie outside their table: unproven.
    5. A value of unknown rank, since nothing after it is checked: unproven.
    6. A Reshape to sizes that the analysis cannot follow, such as a square root: unproven.
    """
    origins = Origins(model, facts)
    warned: set[ir.Node] = set()
    for found in facts.possible_requirements:
        entry = _after_filter(found, origins) or _for_some_values(found)  # 1 and 2
        if entry and found.node not in warned:
            warned.add(found.node)
            yield entry
    for case in cases:
        if case.skipped:
            message = f"{len(case.skipped):,} later size relations were not searched"
            yield unproven(case.skipped[0].exact.node, Kind.SIZE_CONFLICT, message)
        for constraint in case.constraints:
            if not constraint.is_about_inputs and constraint.exact.node not in warned:
                yield from _unknown_sizes(constraint, origins)  # 3
    yield from _open_indices(facts, origins)  # 4
    yield from _unknown_ranks(facts)  # 5
    yield from _unknown_targets(facts, origins)  # 6


def _after_filter(needed: Requirement, origins: Origins) -> Entry | None:
    unknown = [s for s in needed.symbols if s.origin is not Origin.INPUT]
    if needed.certainty is Certainty.AT_MOST or len(unknown) != 1:
        return None
    (count,) = unknown
    test = origins.filters.get(count.name)
    if test is None or count not in symbols_of((needed.left, needed.right)):
        return None
    sizes = all_near(needed.symbols, _ORDINARY_SIZE)
    fewest = max(count.lo, int(is_op(test, "Unique")))
    near = {
        n + step for n in (1, *constants_in((needed.left, needed.right))) for step in (-1, 0, 1)
    }
    # More than a dim's size may not be possible, if that dim is what the test runs over.
    most = min([count.hi, *(sizes[s.name] for s in needed.symbols if s is not count)])
    counts = sorted(n for n in near if fewest <= n <= most)
    failing = next((n for n in counts if not is_met(needed, sizes | {count.name: n})), None)
    if failing is None:
        return None
    sizes[count.name] = failing
    what = clash(needed, evaluate(needed.left, sizes), evaluate(needed.right, sizes))
    message = f"it fails for some inputs: if {label(test)} finds {failing or 'nothing'}, {what}"
    fix = f"Take the size from the result of {test.op_type}, or pad that result."
    if is_op(needed.node, "TopK"):
        fix = "Limit k to the number of elements that are left, or take the top k first."
    return warning(needed.node, Kind.DATA_DEPENDENT, message, fix)


def _for_some_values(needed: Requirement) -> Entry | None:
    if needed.certainty is not Certainty.SOME_VALUES or needed.constant_verdict is not False:
        return None
    what = clash(needed, evaluate(needed.left, {}), evaluate(needed.right, {}))
    message = f"it fails for some inputs: without padding, {what}"
    return warning(needed.node, Kind.DATA_DEPENDENT, message, "Export it with shorter inputs.")


def _unknown_sizes(constraint: Constraint, origins: Origins) -> Iterator[Entry]:
    """For a constraint whose sizes, or whether its node runs, the input dims do not decide."""
    needed = constraint.simple
    sides = symbols_of((needed.left, needed.right))
    if are_input_dims(sides):
        unguarded = Constraint(constraint.exact, replace(needed, guards=()))
        if sides and not unguarded.can_fail:
            return
        if sides:
            message = f"{wording.sentence(unguarded)}, if this node runs"
            yield requirement(needed.node, Kind.REQUIREMENT, message)
        if sides and unguarded.ties_inputs:
            return
    unknown = [s for s in needed.symbols if s.origin is not Origin.INPUT]
    by_data = all(s.name in origins.by_data for s in unknown) or are_input_dims(sides)
    if by_data and sides and all(s.origin is Origin.VALUE for s in sides):
        return  # it only says which values an input may have
    relation = wording.Relation(needed.need, needed.left, needed.right).sentence()
    if len(relation) >= _LONGEST_RELATION or opaque_depth(needed.left - needed.right):
        relation = "its operands must agree in size"
    message = f"{relation}, and the analysis does not know these sizes"
    if by_data:
        message = f"{relation}, which depends on the values of the inputs"
    elif any(symbol.origin is Origin.CAPPED for symbol in sides):
        message = "its operands must agree in size, but their formulas are too large to check"
    yield unproven(needed.node, Kind.SIZE_CONFLICT, message)


def _open_indices(facts: Analysis, origins: Origins) -> Iterator[Entry]:
    def depends_on_sizes(bound: Requirement) -> bool:
        indices = bound.operands[1] and bound.operands[1].value
        is_stored = indices not in origins.data and bool(symbols_of([bound.left]))
        return is_stored or indices in origins.counted

    possible = facts.possible_requirements
    bounds = [r for r in possible if r.certainty is Certainty.AT_MOST and depends_on_sizes(r)]
    for constraint in constraints_of(bounds):
        if not constraint.is_about_inputs or constraint.can_fail:
            message = "at some sizes, its indices may lie outside the table"
            yield unproven(constraint.exact.node, Kind.SIZE_CONFLICT, message)


def _unknown_ranks(facts: Analysis) -> Iterator[Entry]:
    def is_lost(value: ir.Value | None) -> bool:
        return value is not None and facts[value].dims is None and not facts[value].container

    if not facts.input_dims:
        return
    for node in facts.running_nodes():
        is_first = not any(map(is_lost, node.inputs))
        if is_first and any(is_lost(value) and value.uses() for value in node.outputs):
            message = "the shape of its result is not known, so later nodes were not checked"
            yield unproven(node, Kind.SIZE_CONFLICT, message)


def _unknown_targets(facts: Analysis, origins: Origins) -> Iterator[Entry]:
    for node in facts.running_nodes():
        target = node.inputs[-1] if is_op(node, "Reshape") else None
        symbols = symbols_of(facts[target].elements or ()) if target else ()
        if any(s.origin is Origin.VALUE and s.name in origins.by_sizes for s in symbols):
            message = "its target must hold all elements, and the analysis does not know it"
            yield unproven(node, Kind.SIZE_CONFLICT, message)
