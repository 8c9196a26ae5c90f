"""Nodes of which ONNX Runtime must not be able to infer more than it can in the original.

- Its load-time inference is stricter than its kernels, and at times wrong. It refuses a model over
  sizes that clash in a branch that never runs, or in an empty operand of Concat, once it sees them.
- After zero iterations it gives a Loop's scan output the dims that it inferred for the body's
  output, and 0 for the rest.

Such a node is a *cause*. It and all that feeds it stay as they are, annotations included, so the
runtime infers of it just what it did before.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

import onnx_ir as ir

from onnx_preflight.analysis import Analysis, Visit
from onnx_preflight.graph import all_nodes, is_op, subgraphs, upstream
from onnx_preflight.targets.ort.empty_loops import open_loops
from onnx_preflight.targets.ort.inference import Shapes, inferred_shapes, is_hidden, is_misjudged
from onnx_preflight.targets.ort.misinference import Misinference, misinferences

_MODEST_RANK = 32


def inference_sensitive_nodes(
    model: ir.Model, facts: Analysis, *, with_slices: bool = False
) -> dict[ir.Node, ir.Node]:
    """Each node that must stay as it is, with the node that is the cause.

    `facts` may be those that will hold after a change, such as a pin.

    Args:
        with_slices: Also list a Slice that is a cause. It may be edited, but its input's
            sizes must stay hidden.
    """
    found: dict[ir.Node, ir.Node] = {}
    feeders = functools.cache(lambda: _feeders(model))
    for visit in _causes(model, facts):
        pending = _exposed_values(visit.node, facts)
        if with_slices and is_op(visit.node, "Slice"):
            pending += visit.node.outputs
        for caller in visit.callers:
            pending += caller.outputs
        while pending:
            nodes = upstream(pending, skip=found)
            found |= dict.fromkeys(nodes, visit.node)
            operands = [*pending, *(value for node in nodes for value in node.inputs)]
            owners = {feeders().get(value) for value in operands}
            pending = [v for owner in owners if owner and owner not in found for v in owner.outputs]
            for node in nodes:
                if (function := model.functions.get(node.op_identifier())) is not None:
                    pending.extend(function.outputs)
    return found


def _feeders(model: ir.Model) -> dict[ir.Value | None, ir.Node]:
    """For each input of a subgraph, the Loop or Scan that feeds it."""
    bodies = ((node, body) for node in all_nodes(model) for body in subgraphs(node))
    return {value: node for node, body in bodies for value in body.inputs}


def _causes(model: ir.Model, facts: Analysis) -> Iterator[Visit]:
    # The whole model is inferred only if some node is in doubt, which in most models none is.
    seen_now = functools.cache(lambda: inferred_shapes(model, _of_modest_rank(model, facts)))
    yield from open_loops(facts, seen_now)
    misjudged: list[ir.Node] = []
    for visit, kind in misinferences(facts):
        if visit.node.graph is None:  # an edit has removed it since
            continue
        # If the runtime already infers all its inputs' sizes, no rewrite can show it more.
        if kind is Misinference.CERTAIN or visit.callers or _hides_inputs(visit, facts, seen_now()):
            yield visit
        if kind is Misinference.CERTAIN and not is_op(visit.node, "Slice"):
            misjudged += [visit.node, *visit.callers]
    if misjudged:  # a false size travels on, and would clash with the true one if that were folded
        misled = _misled_nodes(misjudged, facts, seen_now())
        yield from (visit for visit in facts.visits if visit.node in misled)


def _misled_nodes(sources: list[ir.Node], facts: Analysis, seen: Shapes) -> set[ir.Node]:
    """The nodes after `sources` that read a value whose size the runtime misjudges."""
    found: set[ir.Node] = set()
    pending = [output for node in sources for output in node.outputs]
    while pending:
        value = pending.pop()
        if is_misjudged(facts[value], seen.get(value)):
            readers = set(value.consumers()) - found
            found |= readers
            pending += [output for node in readers for output in node.outputs]
    return found


def _of_modest_rank(model: ir.Model, facts: Analysis) -> set[ir.Node]:
    """The nodes before the first huge rank, on which ONNX's inference would run out of memory."""

    def is_modest(node: ir.Node) -> bool:
        return all(len(facts[value].dims or ()) <= _MODEST_RANK for value in node.outputs)

    return set(itertools.takewhile(is_modest, model.graph))


def _exposed_values(cause: ir.Node, facts: Analysis) -> list[ir.Value | None]:
    """The values of which the runtime must learn nothing new."""
    graph = cause.graph
    assert graph is not None
    if is_op(cause, "If"):  # the If itself may go, once its condition is constant
        return [value for branch in subgraphs(cause) for value in branch.outputs]
    # An ambiguous Slice itself still needs its warning, and its other axes their rewrite.
    values = list(cause.inputs if is_op(cause, "Slice") else cause.outputs)
    if facts.fails(graph):  # past a failure we know too little to see the next clash
        values.extend(graph.outputs)
    return values


def _hides_inputs(visit: Visit, facts: Analysis, seen: Shapes) -> bool:
    for value in filter(None, visit.node.inputs):
        if value.is_initializer() or is_op(value.producer(), "Constant"):
            continue
        if facts[value].constant is not None or is_hidden(facts[value], seen.get(value)):
            return True
    return False
