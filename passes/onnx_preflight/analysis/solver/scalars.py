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


def must_be_scalar(declared: ir.Value, walk: Walk) -> bool:
    """Whether the input, with an axis added, reaches an operand that must have rank 1."""
    if declared.shape is None or len(declared.shape) > 0:
        return False
    pending, seen = [(declared, False)], set()
    while pending:
        value, has_new_axis = pending.pop()
        for node, index in value.uses():
            if node.graph is not declared.graph or node.domain or node not in walk.live:
                continue
            if has_new_axis and index in _VECTORS.get(node.op_type, ()):
                return True
            adds_axis = index == 0 and _adds_axis(node, walk.model)
            if (adds_axis or is_op(node, *_KEEP_RANK)) and node not in seen:
                seen.add(node)
                pending += [(result, has_new_axis or adds_axis) for result in node.outputs]
    return False


def _adds_axis(node: ir.Node, model: ir.Model) -> bool:
    if not is_op(node, "Unsqueeze"):
        return False
    if len(node.inputs) == 1:
        return "axes" in node.attributes
    axes = stored_tensor(node.inputs[1], model)
    return axes is not None and axes.size > 0
