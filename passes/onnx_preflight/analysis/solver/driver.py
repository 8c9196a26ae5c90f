"""Walking a whole model, and one node of it again after an edit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnx_preflight.analysis.facts import Fact
from onnx_preflight.analysis.rules import callers_choice
from onnx_preflight.analysis.solver.control import CONTROL_FLOW
from onnx_preflight.analysis.solver.functions import analyze_bodies, follow_call
from onnx_preflight.analysis.solver.knowledge import Knowledge
from onnx_preflight.analysis.solver.walk import Walk
from onnx_preflight.dims import DimRange


def new_walk(model: ir.Model, ranges: Mapping[str, DimRange], *, for_report: bool = False) -> Walk:
    return Walk(model, Knowledge(ranges, for_report=for_report), CONTROL_FLOW, follow_call)


def solve(walk: Walk, inputs: Sequence[Fact]) -> None:
    """Derive the facts about every value from those about the model's inputs."""
    for fact in inputs:
        walk.knowledge.saw_input(fact.dims or ())
    if walk.knowledge.for_report:
        inputs = [fact._replace(span=callers_choice(fact.dtype)) for fact in inputs]
    walk.run(walk.model.graph, inputs, walk.root)
    if walk.model.functions:
        analyze_bodies(walk)


def revisit(walk: Walk, node: ir.Node) -> None:
    """Derive the facts about one node's outputs, and about its subgraphs, anew.

    An exact edit makes no run fail or succeed, so the requirements stay as they are, and the
    scope keeps the node from narrowing any symbol that exists already.
    """
    assert node.graph is not None
    before = [walk.fact(value) for value in node.outputs]
    failing = walk.always_fails.copy()
    requirements, visits = len(walk.requirements), len(walk.visits)
    first_new = walk.knowledge.mark().symbols
    walk.reset_budget()
    with walk.knowledge.scope():
        walk.visit(node, walk.frames[node.graph])
    for value, old in zip(node.outputs, before):
        new = walk.fact(value)
        walk.facts[value] = _merged(old, new, walk.knowledge.without_symbols_since(new, first_new))
    # Following a call leaves the facts of that one call in the function's body.
    if any(visit.frame.callers for visit in walk.visits[visits:]):
        analyze_bodies(walk)
    del walk.requirements[requirements:]
    walk.always_fails |= failing


def _merged(old: Fact, new: Fact, derived: Fact) -> Fact:
    """The new fact, with the old dims where it has new symbols. `derived` has None in those.

    A NonZero that is visited again gets a second symbol for the same length. The facts downstream
    are in terms of the first, so that one stays.
    """
    if old.container is not None:
        return new if derived == new else old
    if old.dims is None or new.dtype not in (old.dtype, None):
        return new
    if derived.dims is None:
        return old
    if len(derived.dims) != len(old.dims):
        return new
    dims = tuple(was if now is None else now for was, now in zip(old.dims, derived.dims))
    if derived.elements is None and old.elements is not None and dims == old.dims:
        return old
    return new._replace(dims=dims)
