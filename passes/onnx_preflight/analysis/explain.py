"""Requirements in words."""

from __future__ import annotations

from onnx_preflight.analysis.facts import Need, Requirement
from onnx_preflight.analysis.result import Analysis
from onnx_preflight.graph import label


def first_failure(facts: Analysis) -> str | None:
    """Why the model fails in every run, if that is proven."""
    fixed = [r for r in facts.requirements if isinstance(r.left, int) and isinstance(r.right, int)]
    certain = [r for r in fixed if not r.guards]
    for found in certain or (fixed if facts.fails(next(facts.graphs())) else []):
        assert isinstance(found.left, int) and isinstance(found.right, int)
        return f"at {label(found.node)}, {clash(found, found.left, found.right)}"
    return None


def clash(requirement: Requirement, left: int, right: int) -> str:
    """What goes wrong when the two sides have these sizes."""
    op, (a, b) = requirement.node.op_type, requirement.operands
    here, there = (
        ""
        if end is None
        else f" ({end[0].name})"
        if end[1] is None
        else f" (axis {end[1]} of {end[0].name})"
        for end in (a, b)
    )
    if requirement.need is Need.AT_LEAST:
        return f"{op} needs at least {right:,} and gets {left:,}{here}"
    if requirement.need is Need.MULTIPLE:
        return f"{op} needs a multiple of {right:,} and gets {left:,}{here}"
    return f"{left:,}{here} meets {right:,}{there} in a {op}"
