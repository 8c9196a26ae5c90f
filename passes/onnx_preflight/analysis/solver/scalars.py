"""Whether an input that is declared as a scalar has to be one.

ONNX Runtime takes any shape for it. But an exporter writes `x[:n]` as a Slice that ends at
`Unsqueeze(n)`, which must be a vector, so that model only runs on a true scalar.
"""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.analysis.solver.walk import Walk
from onnx_preflight.graph import is_op, stored_tensor

# The operands that a kernel refuses unless they have rank 1.
_VECTORS = {"Reshape": (1,), "Slice": (1, 2), "Tile": (1,), "TopK": (1,)}
# Ops whose result has at least the rank of each operand.
_KEEP_RANK = ("Identity", "Cast", "Neg", "Add", "Sub", "Mul", "Div", "Min", "Max", "Concat")


def is_held_to_rank_0(port: ir.Value, walk: Walk) -> bool:
    """Whether a node that always runs needs rank 1 of a value whose rank is above the input's."""
    if port.shape is None or len(port.shape) > 0:
        return False
    pending, seen = [(port, False)], set()
    while pending:
        value, is_raised = pending.pop()
        for node, index in value.uses():
            if node.graph is not port.graph or node.domain or node not in walk.live:
                continue
            if is_raised and index in _VECTORS.get(node.op_type, ()):
                return True
            raises = index == 0 and _adds_axis(node, walk.model)
            if (raises or is_op(node, *_KEEP_RANK)) and node not in seen:
                seen.add(node)
                pending += [(result, is_raised or raises) for result in node.outputs]
    return False


def _adds_axis(node: ir.Node, model: ir.Model) -> bool:
    if not is_op(node, "Unsqueeze"):
        return False
    if len(node.inputs) == 1:
        return "axes" in node.attributes
    axes = stored_tensor(node.inputs[1], model)
    return axes is not None and axes.size > 0
