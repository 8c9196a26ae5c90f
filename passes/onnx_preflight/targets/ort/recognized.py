"""The forms by which ONNX Runtime recognizes a transformer's parts, in order to fuse them."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from onnx_preflight.analysis import INTEGER_RANGES
from onnx_preflight.graph import is_op, producer_of, stored_tensor

_MAX_NODES = 16  # exporters take fewer to count positions
# Where the fusion of embeddings takes positions from, besides an input or a constant.
_POSITION_OPS = ("Cast", "Expand", "Reshape", "Slice", "Unsqueeze")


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


def position_id_nodes(model: ir.Model) -> dict[ir.Node, ir.Node]:
    """The nodes that make `positions` from the shape of `ids` in `words[ids] + places[positions]`.

    ONNX Runtime and its transformer optimizer fuse that sum into EmbedLayerNormalization only if
    they find these nodes as an exporter writes them, such as Shape, Gather, Unsqueeze and Slice.
    Each comes with the Add. An Identity among them may go, so it is not listed.
    """
    found: dict[ir.Node, ir.Node] = {}
    for node in model.graph:
        if is_op(node, "Add") and len(node.inputs) == 2:
            for words, places in (node.inputs, node.inputs[::-1]):
                positions = _looked_up(places)
                for ids in _summed_lookups(words) if positions is not None else ():
                    found |= dict.fromkeys(_from_shape_of(ids, positions, model), node)
    return {node: add for node, add in found.items() if not is_op(node, "Identity")}


def _looked_up(rows: ir.Value | None) -> ir.Value | None:
    node = producer_of(rows)
    return node.inputs[-1] if node is not None and is_op(node, "Gather") and node.inputs else None


def _summed_lookups(total: ir.Value | None) -> list[ir.Value]:
    """The indices of one lookup, or of two that are added, as words and segments are."""
    node = producer_of(total)
    terms = node.inputs if node is not None and is_op(node, "Add") else [total]
    return [indices for indices in map(_looked_up, terms) if indices is not None]


def _from_shape_of(ids: ir.Value, result: ir.Value | None, model: ir.Model) -> set[ir.Node]:
    """The nodes that compute a result, if they are few and read only constants and that shape."""
    nodes: set[ir.Node] = set()
    pending = [result]
    while pending:
        value = pending.pop()
        node = producer_of(value)
        if value is None or node in nodes or stored_tensor(value, model) is not None:
            continue
        if node is None or len(nodes) == _MAX_NODES:
            return set()
        nodes.add(node)
        if not is_op(node, "Shape") or ids not in node.inputs:
            pending += node.inputs
    return nodes if any(ids in node.inputs for node in nodes) else set()
