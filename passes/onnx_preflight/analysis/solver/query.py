"""Applying one rule to given facts, outside the walk."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_preflight.analysis.call import RULES, Call, Frame
from onnx_preflight.analysis.facts import UNKNOWN, Fact, Requirement
from onnx_preflight.analysis.solver.fallback import infer_with_onnx
from onnx_preflight.analysis.solver.walk import Walk, apply_rule
from onnx_preflight.analysis.symbolic import Unknown


class Inference(NamedTuple):
    """What holds for a node's outputs wherever it runs, and what its rule says that it needs.

    Attributes:
        stated: The outputs as the rule gave them. In `outputs`, a size that is too long to write
            down is a symbol, or what a later node has shown that symbol to equal.
    """

    outputs: list[Fact]
    stated: list[Fact]
    requirements: list[Requirement]
    call: Call


def infer(
    walk: Walk, node: ir.Node, inputs: Sequence[Fact | None], opsets: Mapping[str, int]
) -> Inference:
    """Apply a node's rule. The walk only remembers the new symbols' names, to keep them unique."""
    call = Call(node, inputs, Frame(opsets), walk.knowledge)
    with walk.knowledge.scope():
        stated = [*_apply(call), *[UNKNOWN] * len(node.outputs)][: len(node.outputs)]
        outputs = list(map(walk.finish, stated, node.outputs))
    requirements = [each for each in call.requirements if 0 not in each.guards]
    return Inference(outputs, stated, requirements, Call(node, inputs, call.frame))


def _apply(call: Call) -> Sequence[Fact]:
    rule = RULES.get((call.node.domain, call.node.op_type))
    if rule is not None:
        with contextlib.suppress(Unknown):
            return apply_rule(rule, call)[0]
    return infer_with_onnx(call, rank_only=rule is not None)
