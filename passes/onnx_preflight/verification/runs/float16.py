"""Make ONNX Runtime round a true fp16 model in the same places whatever the graph's form.

Its CPU provider computes most fp16 ops in fp32, skips the rounding between two such ops, and also
widens an op that has an fp16 kernel if all its neighbours were widened. So removing a no-op or a
Shape changes the bits. Two Identities after each op end that: each is the other's fp16 neighbour,
so neither is widened, and every result is rounded to fp16 as the standard says.
"""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.analysis import MOVES, analyze
from onnx_preflight.copies import inline_functions
from onnx_preflight.graph import all_nodes, is_op

_NEVER_ROUND = (*MOVES, "Constant", "Transpose")


def rounded_values(model: ir.Model) -> list[ir.Value]:
    """The values that are rounded to fp16. Weights that are merely stored as fp16 are not."""
    facts = analyze(model)
    halves: dict[ir.Value, None] = {}

    def is_half(value: ir.Value | None) -> bool:
        return value in halves or facts[value].dtype == ir.DataType.FLOAT16

    for node in all_nodes(model):
        for value in node.outputs:
            fact = facts[value]
            dtype = fact.dtype or value.dtype
            may_be_half = dtype is None and any(map(is_half, node.inputs))
            if value.name and not fact.container and (dtype == ir.DataType.FLOAT16 or may_be_half):
                halves[value] = None
    return [value for value in halves if not is_op(value.producer(), *_NEVER_ROUND)]


def round_every_op(model: ir.Model) -> None:
    inline_functions(model)
    for number, value in enumerate(rounded_values(model)):
        node, uses = value.producer(), list(value.uses())
        assert node is not None and node.graph is not None
        held, rounded = ir.Value(name=f"fp16 held {number}"), ir.Value(name=f"fp16 {number}")
        first = ir.node("Identity", [value], outputs=[held], name=held.name)
        second = ir.node("Identity", [held], outputs=[rounded], name=rounded.name)
        node.graph.insert_after(node, [first, second])
        for user, index in uses:
            user.replace_input_with(index, rounded)
