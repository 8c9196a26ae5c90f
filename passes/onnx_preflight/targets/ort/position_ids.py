"""The shape work by which a transformer's position embedding is recognized."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.graph import is_op, producer_of, stored_tensor

_MAX_NODES = 16  # exporters take fewer to count positions


def position_id_nodes(model: ir.Model) -> set[ir.Node]:
    """The nodes that make `positions` from the shape of `ids` in `words[ids] + places[positions]`.

    ONNX Runtime and its transformer optimizer fuse that sum into EmbedLayerNormalization only if
    they find these nodes as an exporter writes them, such as Shape, Gather, Unsqueeze and Slice.
    """
    found: set[ir.Node] = set()
    for node in model.graph:
        if is_op(node, "Add") and len(node.inputs) == 2:
            for words, places in (node.inputs, node.inputs[::-1]):
                positions = _looked_up(places)
                for ids in _summed_lookups(words) if positions is not None else ():
                    found |= _from_shape_of(ids, positions, model)
    return found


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
