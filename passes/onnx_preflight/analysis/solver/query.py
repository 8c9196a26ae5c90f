"""Applying one rule to given facts, outside the walk."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_preflight.analysis.call import RULES, Call, Context, Frame
from onnx_preflight.analysis.facts import UNKNOWN, Fact, Requirement
from onnx_preflight.analysis.rules import infer_with_onnx
from onnx_preflight.analysis.solver.walk import Walk, apply_rule
from onnx_preflight.analysis.symbolic import Int, Origin, Unknown


class Inference(NamedTuple):
    """What holds for a node's outputs wherever it runs, and what its rule says that it needs."""

    outputs: list[Fact]
    requirements: list[Requirement]
    call: Call


class _Collector(Context):
    """A context that uses what a walk knows, and collects requirements instead of learning them."""

    def __init__(self, walk: Walk) -> None:
        self._walk = walk
        self.requirements: list[Requirement] = []

    def fresh(self, name: str, lo: int, hi: int, origin: Origin) -> Int:
        return self._walk.fresh(name, lo, hi, origin)

    def current(self, x: Int) -> Int:
        return self._walk.current(x)

    def fits(self, x: Int, lo: int, hi: int) -> bool:
        return self._walk.fits(x, lo, hi)

    def require(self, call: Call, requirement: Requirement, only_if: tuple[Int, ...]) -> None:
        if not requirement.constant_verdict and 0 not in requirement.guards:
            self.requirements.append(requirement)


def infer(
    walk: Walk, node: ir.Node, inputs: Sequence[Fact | None], opsets: Mapping[str, int]
) -> Inference:
    """Apply a node's rule. The walk only remembers the new symbols' names, to keep them unique."""
    collector, frame = _Collector(walk), Frame(opsets)
    with walk.knowledge.scope():
        found = _apply(Call(node, inputs, frame, collector))
        outputs = [
            walk.finish(found[index] if index < len(found) else UNKNOWN, value)
            for index, value in enumerate(node.outputs)
        ]
    return Inference(outputs, collector.requirements, Call(node, inputs, frame, Context()))


def _apply(call: Call) -> Sequence[Fact]:
    rule = RULES.get((call.node.domain, call.node.op_type))
    if rule is not None:
        with contextlib.suppress(Unknown):
            return apply_rule(rule, call)[0]
    return infer_with_onnx(call, rank_only=rule is not None)
