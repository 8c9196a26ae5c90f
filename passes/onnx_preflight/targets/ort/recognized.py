"""Forms that ONNX Runtime's fusions and quantizers rely on, and that cleanup therefore leaves."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.analysis import INTEGER_RANGES
from onnx_preflight.graph import is_op, producer_of

# Where the fusion of embeddings takes positions from, besides an input or a constant.
_POSITION_OPS = ("Cast", "Expand", "Reshape", "Slice", "Unsqueeze")


def is_fused_embedding(lookup: ir.Node) -> bool:
    """Whether a Gather's rows are added to those of a position table, as in BERT and GPT-2."""
    for add in lookup.outputs[0].consumers():
        others = map(producer_of, add.inputs) if is_op(add, "Add") else ()
        for other in others:
            if other is not None and other is not lookup and is_op(other, "Gather"):
                source = producer_of(other.inputs[-1])
                if source is None or is_op(source, "Constant", *_POSITION_OPS):
                    return True
    return False


def spreads_mask(inner: ir.Node, outer: ir.Node) -> bool:
    """Whether two nodes are `mask[:, None, None, :]`, by which attention is recognized."""
    if not (is_op(inner, "Unsqueeze") and is_op(outer, "Unsqueeze")):
        return False
    mask = inner.inputs[0]
    while (node := producer_of(mask)) is not None and is_op(node, "Cast", "Reshape"):
        mask = node.inputs[0]
    if mask is None or not mask.is_graph_input():
        return False
    return mask.dtype in INTEGER_RANGES and len(mask.shape or ()) == 2


def feeds_quantizer(node: ir.Node) -> bool:
    """Whether a runtime may match the node with a QuantizeLinear that must be its only user."""
    return any(is_op(use.node, "QuantizeLinear") for value in node.outputs for use in value.uses())
