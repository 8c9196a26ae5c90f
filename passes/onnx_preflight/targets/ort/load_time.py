"""Nodes that must stay, because ONNX Runtime would act otherwise if it could infer more about them.

- Its load-time inference is stricter than its kernels, and at times wrong. It refuses a model over
  sizes that clash in a branch that never runs, or in an empty operand of Concat, once it sees them.
- After zero iterations it gives a Loop's scan output the dims that it inferred for the body's
  output, and 0 for the rest.

Such a node is a *reason*. It and all that feeds it stay as they are, annotations included, so the
runtime infers of it just what it did before.

Some nodes stay by themselves, without what feeds them, such as the scales by which attention is
recognized, and the guards of a model that was narrowed for some sizes.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

import onnx_ir as ir

from onnx_preflight.analysis import Analysis, Visit
from onnx_preflight.graph import all_nodes, is_op, is_size_guard, subgraphs, upstream
from onnx_preflight.targets.ort.attention import attention_scales
from onnx_preflight.targets.ort.buffer_reuse import hiding_nodes
from onnx_preflight.targets.ort.empty_loops import open_loops
from onnx_preflight.targets.ort.inference import Shapes, inferred_shapes, is_hidden, is_misjudged
from onnx_preflight.targets.ort.misinference import Dispute, disputes

_MODEST_RANK = 32


def fragile_nodes(
    model: ir.Model, facts: Analysis, *, with_slices: bool = False
) -> dict[ir.Node, ir.Node]:
    """Each node that must stay as it is, with the node that is the reason.

    The facts may go beyond the model as it stands, as those under a pin do.

    Args:
        with_slices: Also list a Slice that is a reason. It may be edited, but must learn nothing.
    """
    found: dict[ir.Node, ir.Node] = {}
    feeders = functools.cache(lambda: _feeders(model))
    for visit in _reasons(model, facts):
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
    guards = [node for node in all_nodes(model) if is_size_guard(node)]
    guarding = dict.fromkeys(guards, guards[0]) if guards else {}
    scales = {node: node for node in attention_scales(model)}
    return guarding | scales | hiding_nodes(model) | found


def _feeders(model: ir.Model) -> dict[ir.Value | None, ir.Node]:
    """For each input of a subgraph, the Loop or Scan that feeds it."""
    bodies = ((node, body) for node in all_nodes(model) for body in subgraphs(node))
    return {value: node for node, body in bodies for value in body.inputs}


def why_fragile(reason: ir.Node) -> str:
    if is_size_guard(reason):
        return "it stays, to make the model fail beyond the sizes that it was rewritten for"
    if is_op(reason, "Sqrt"):
        return "ONNX Runtime's transformer optimizer needs it to fuse this attention"
    if is_op(reason, "Size"):
        return "this hides sizes from ONNX Runtime, which would else keep dead buffers for reuse"
    if is_op(reason, "Loop"):
        return (
            "what feeds this Loop stays: with no iteration, ONNX Runtime shapes its scan outputs "
            "by what it can infer; annotate them in the body to allow rewrites"
        )
    return "what feeds this node stays: made evident, its sizes could stop the model from loading"


def _reasons(model: ir.Model, facts: Analysis) -> Iterator[Visit]:
    # The whole model is inferred only if some node is in doubt, which in most models none is.
    seen_now = functools.cache(lambda: inferred_shapes(model, _of_modest_rank(model, facts)))
    yield from open_loops(facts, seen_now)
    disputed: list[ir.Node] = []
    for visit, dispute in disputes(facts):
        if visit.node.graph is None:  # an edit has removed it since
            continue
        # Where the runtime has all its numbers already, there is nothing left to give away.
        if dispute is Dispute.CERTAIN or visit.callers or _hides_inputs(visit, facts, seen_now()):
            yield visit
        if dispute is Dispute.CERTAIN and not is_op(visit.node, "Slice"):
            disputed += [visit.node, *visit.callers]
    if disputed:  # a false size travels on, and would clash with the true one if that were folded
        misled = _misled_nodes(disputed, facts, seen_now())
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
    """The nodes before the first huge rank. ONNX has no cap, and each Gather can double one."""

    def is_modest(node: ir.Node) -> bool:
        return all(len(facts[value].dims or ()) <= _MODEST_RANK for value in node.outputs)

    return set(itertools.takewhile(is_modest, model.graph))


def _exposed_values(reason: ir.Node, facts: Analysis) -> list[ir.Value | None]:
    """The values of which the runtime must learn nothing new."""
    graph = reason.graph
    assert graph is not None
    if is_op(reason, "If"):  # itself it may go, once its condition is constant
        return [value for branch in subgraphs(reason) for value in branch.outputs]
    # An ambiguous Slice itself still needs its warning, and its other axes their rewrite.
    values = list(reason.inputs if is_op(reason, "Slice") else reason.outputs)
    if facts.fails(graph):  # past a failure we know too little to see the next dispute
        values.extend(graph.outputs)
    return values


def _hides_inputs(visit: Visit, facts: Analysis, seen: Shapes) -> bool:
    for value in filter(None, visit.node.inputs):
        if value.is_initializer() or is_op(value.producer(), "Constant"):
            continue
        if facts[value].constant is not None or is_hidden(facts[value], seen.get(value)):
            return True
    return False
