"""A very deep graph in overlapping parts, for trial loads.

ONNX Runtime's optimizer takes quadratic time on a long chain: its search for equal nodes and its
fusion of Reshapes both do. What it can fail on is a pattern of neighbouring nodes.
"""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.graph import is_op, producer_of

_DEEP = 8000  # nodes on one path; a decoder has about 70 for each layer
_LENGTH, _OVERLAP = 2000, 200


def stretches(graph: ir.Graph) -> list[list[ir.Node]]:
    """Runs of nodes in order, each with the Constants that it reads. Empty unless it is deep."""
    if len(graph) <= _DEEP or _depth(graph) <= _DEEP:
        return []
    nodes = [node for node in graph if not is_op(node, "Constant")]
    starts = range(0, len(nodes), _LENGTH)
    return [_with_constants(nodes[max(at - _OVERLAP, 0) : at + _LENGTH]) for at in starts]


def _depth(graph: ir.Graph) -> int:
    depths: dict[ir.Node | None, int] = {}
    for node in graph:
        before = (depths.get(producer_of(value), 0) for value in node.inputs)
        depths[node] = 1 + max(before, default=0)
    return max(depths.values())


def _with_constants(nodes: list[ir.Node]) -> list[ir.Node]:
    sources = dict.fromkeys(producer_of(value) for node in nodes for value in node.inputs)
    return [source for source in sources if source and is_op(source, "Constant")] + nodes
