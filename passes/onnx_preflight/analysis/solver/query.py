"""Applying one rule to given facts, outside the walk."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_preflight.analysis.call import RULES, Call, Detached, Frame, Operand
from onnx_preflight.analysis.facts import UNKNOWN, Fact, Need, Requirement
from onnx_preflight.analysis.rules import contents, infer_with_onnx, result_span
from onnx_preflight.analysis.solver.walk import Walk, apply_rule, requirement_of
from onnx_preflight.analysis.symbolic import Int, Unknown


class Inference(NamedTuple):
    """What holds for a node's outputs wherever it runs, and what its rule says that it needs."""

    outputs: list[Fact]
    requirements: list[Requirement]
    call: Call


class _Collector:
    """A context that uses what a walk knows, and collects requirements instead of learning them."""

    def __init__(self, walk: Walk) -> None:
        self.fresh, self.current, self.fits = walk.fresh, walk.current, walk.fits
        self.requirements: list[Requirement] = []

    def require(
        self,
        call: Call,
        need: Need,
        a: Int,
        b: Int,
        operands: Sequence[Operand],
        only_if: Sequence[Int],
    ) -> None:
        requirement = requirement_of(call, need, a, b, operands, only_if)
        met = isinstance(a, int) and isinstance(b, int) and requirement.met_by(a, b)
        if not met and 0 not in requirement.guards:
            self.requirements.append(requirement)


def infer(
    walk: Walk, node: ir.Node, inputs: Sequence[Fact | None], opsets: Mapping[str, int]
) -> Inference:
    """The walk keeps nothing but the names of the new symbols, so that none is used twice."""
    collector, frame = _Collector(walk), Frame(opsets)
    with walk.knowledge.scope():
        found = _apply(Call(node, inputs, frame, collector))
        outputs = [
            walk.finish(found[index] if index < len(found) else UNKNOWN, value)
            for index, value in enumerate(node.outputs)
        ]
    return Inference(outputs, collector.requirements, Call(node, inputs, frame, Detached()))


def _apply(call: Call) -> Sequence[Fact]:
    rule = RULES.get((call.node.domain, call.node.op_type))
    if rule is None:
        return infer_with_onnx(call, rank_only=False)
    try:
        found = apply_rule(rule, call)
    except Unknown:
        return infer_with_onnx(call, rank_only=True)
    if not isinstance(found, Fact):
        return found
    if found.elements is None:
        found = found._replace(elements=contents(call, found).elements)
    if found.elements is None:
        found = found._replace(span=result_span(call, found))
    return (found,)
