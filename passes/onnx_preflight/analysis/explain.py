"""Requirements in words."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import onnx_ir as ir

from onnx_preflight.analysis.facts import INTEGER_RANGES, Fact, Need, Requirement, SizeSource
from onnx_preflight.analysis.result import Analysis
from onnx_preflight.analysis.symbolic import Expr, Int, evaluate
from onnx_preflight.graph import label

_LONGEST_TRAIL = 2000


class _Size(NamedTuple):
    """A size that a value has as a dim, or else as an element."""

    value: ir.Value
    size: Expr
    is_dim: bool


def first_failure(facts: Analysis) -> str | None:
    """Why the model fails in every run, if that is proven."""
    broken = [found for found in facts.requirements if found.constant_verdict is False]
    causes = [found for found in broken if not found.guards]
    if not causes and facts.fails(next(facts.graphs())):  # each branch of an If fails
        causes = broken
    if not causes:
        return None
    first = causes[0]
    assert isinstance(first.left, int) and isinstance(first.right, int)
    return f"at {label(first.node)}, {clash(first, first.left, first.right)}"


def clash(requirement: Requirement, left: int, right: int) -> str:
    """What goes wrong when the two sides have these sizes."""
    op = requirement.node.op_type
    here, there = map(_describe_source, requirement.operands)
    if requirement.need is Need.AT_LEAST:
        return f"{op} needs at least {right:,} and gets {left:,}{here}"
    if requirement.need is Need.MULTIPLE:
        return f"{op} needs a multiple of {right:,} and gets {left:,}{here}"
    return f"{left:,}{here} meets {right:,}{there} in {op}"


def _describe_source(source: SizeSource | None) -> str:
    if source is None:
        return ""
    if source.axis is None:
        return f" ({source.value.name})"
    return f" (axis {source.axis} of {source.value.name})"


def source_of(facts: Analysis, value: ir.Value, dim: Int, sizes: Mapping[str, int]) -> str | None:
    """The input that a dim comes from, and each node on the way that changes it."""
    steps: list[str] = []
    for _ in range(_LONGEST_TRAIL):
        node = value.producer()
        if node is None or not isinstance(dim, Expr):
            break
        related = [
            _Size(operand, size, is_dim=size in (facts[operand].dims or ()))
            for operand in node.inputs
            if operand is not None
            for size in _sizes_in(facts[operand])
            if not dim.symbols.isdisjoint(size.symbols)
            and all(s.name in sizes for s in size.symbols)
        ]
        if not related:
            break
        # Follow a tensor that has the size as a dim, if there is one, not shape arithmetic.
        value, earlier, _ = max(related, key=lambda found: (found.is_dim, found.size is dim))
        if earlier is not dim:
            steps.append(f"{evaluate(dim, sizes):,} after {label(node)}")
        dim = earlier
    if not isinstance(dim, Expr):
        return None
    steps = steps if len(steps) <= 4 else [*steps[:2], "...", steps[-1]]
    return ", ".join([f"{value.name} ({evaluate(dim, sizes):,})", *reversed(steps)])


def _sizes_in(fact: Fact) -> list[Expr]:
    integers = fact.elements if fact.dtype in INTEGER_RANGES else None
    return [x for x in (*(fact.dims or ()), *(integers or ())) if isinstance(x, Expr)]
