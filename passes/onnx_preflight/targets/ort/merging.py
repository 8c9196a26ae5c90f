"""ONNX Runtime's search for equal nodes, which takes quadratic time on a long chain."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.graph import all_nodes, is_op, stored_tensor

_MANY_NODES = 2000  # on fewer, the search takes no time


def merges_in_vain(model: ir.Model) -> bool:
    """Whether the search may be slow, and no two nodes of one op read the same computed values."""
    if model.functions:  # two calls may hold equal nodes
        return False
    nodes = [node for node in all_nodes(model) if not is_op(node, "Constant")]
    if len(nodes) < _MANY_NODES:
        return False
    keys = set()
    for node in nodes:
        # Equal constants become one first, so which of them a node reads says nothing.
        computed = [value for value in node.inputs if stored_tensor(value, model) is None]
        keys.add((node.op_identifier(), frozenset(computed)))
    return len(keys) == len(nodes)
