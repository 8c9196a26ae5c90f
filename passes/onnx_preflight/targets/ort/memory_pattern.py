"""ONNX Runtime's memory pattern, and the one kind of graph that gets none.

From the second run on, the runtime takes one block for all of a graph's activations, on top of what
the first run left in its arena. It makes no such block for a subgraph whose node reads a sequence.
"""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.graph import is_op, producer_of

# What makes the condition, from the If back to a graph input. The sequence has one item.
CONDITION_OPS = ("Cast", "SequenceLength", "SequenceConstruct", "Size")


def patternless_branch(model: ir.Model) -> list[ir.Node]:
    """The If that holds the whole graph in a branch, and the nodes of its condition. Or nothing."""
    if len(model.graph) != 1 + len(CONDITION_OPS):
        return []
    found = [model.graph[-1]]
    for op_type in CONDITION_OPS:
        operands = found[-1].inputs
        node = producer_of(operands[0]) if len(operands) == 1 else None
        if node is None or not is_op(node, op_type):
            return []
        found.append(node)
    return found if is_op(found[0], "If") else []
