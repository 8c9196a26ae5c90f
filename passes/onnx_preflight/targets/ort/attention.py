"""The nodes by which ONNX Runtime's transformer optimizer recognizes PyTorch's SDPA."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from onnx_preflight.graph import is_op, producer_of


def attention_scales(model: ir.Model) -> Iterator[ir.Node]:
    """The Sqrts in `Softmax(MatMul(q * Sqrt(s), k * Sqrt(s)) + mask)`.

    The optimizer fuses this into Attention only if it finds both, and only if `q` and `k` come
    straight from projections with a bias. Each layer must keep its own, since fusing removes them.
    """
    for node in model.graph:
        if is_op(node, "Softmax"):
            for product in _ancestors(node, "Add", "MatMul"):
                scaled = [mul for mul in _ancestors(product, "Mul") if _scales_a_projection(mul)]
                if len(scaled) == 2:
                    yield from (root for mul in scaled for root in _ancestors(mul, "Sqrt"))


def _scales_a_projection(mul: ir.Node) -> bool:
    return bool(_ancestors(mul, "Transpose", "Reshape", "Add", "MatMul"))


def _ancestors(node: ir.Node, *path: str) -> list[ir.Node]:
    """The nodes that are reached by going back through these ops, one after the other."""
    nodes = [node]
    for op_type in path:
        producers = (producer_of(value) for each in nodes for value in each.inputs)
        nodes = [found for found in producers if found is not None and is_op(found, op_type)]
    return nodes
