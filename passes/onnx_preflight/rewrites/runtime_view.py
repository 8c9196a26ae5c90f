"""What a runtime's load-time inference sees, where that decides what it does."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from onnx_preflight.analysis import Analysis
from onnx_preflight.analysis.expr import Expr
from onnx_preflight.analysis.facts import MAX_ELEMENTS
from onnx_preflight.dims import real_name
from onnx_preflight.graph import all_graphs, all_nodes, is_op, stored_tensor

_NORMS = ("LayerNormalization", "SimplifiedLayerNormalization", "RMSNormalization", "ReduceMean")


def inferred_twins(model: ir.Model) -> dict[ir.Node, ir.Node]:
    """Each node's copy in a model that ONNX's inference has annotated. No weight is read."""
    copy = model.clone()
    twins = dict(zip(all_nodes(model), all_nodes(copy)))
    for graph in list(all_graphs(copy)):
        made = (node.outputs[0] for node in graph if is_op(node, "Constant"))
        for value in (*graph.initializers.values(), *made):
            tensor = stored_tensor(value, copy) if value.const_value is None else value.const_value
            if tensor is None or tensor.size <= MAX_ELEMENTS:
                continue
            value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
            if (producer := value.producer()) is not None:
                producer.attributes.clear()  # inference then fails there, and keeps the annotation
            else:
                del graph.initializers[str(value.name)]
                if not value.is_graph_input() and graph is copy.graph:
                    graph.inputs.append(value)
    ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(copy)
    return twins


def unfused_residuals(model: ir.Model, facts: Analysis, nodes: Iterable[ir.Node]) -> set[ir.Value]:
    """Operands of residual Adds whose sameness ONNX Runtime does not see yet.

    Once it does, it fuses the Add and the layer norm after it into SkipLayerNormalization, which
    on a CPU is slower than the two.
    """
    open_ = {node: side for node in nodes if (side := _unnamed_operand(node, facts)) is not None}
    if not open_:
        return set()
    twins = inferred_twins(model)
    # ONNX invents names for unknown dims, and the runtime does not.
    values = (*model.graph.inputs, *(value for node in model.graph for value in node.outputs))
    names = {real_name(dim) for value in values for dim in value.shape or ()} - {None}

    def evident(node: ir.Node) -> bool:
        a, b = (None if value is None else value.shape for value in twins[node].inputs)
        return a is not None and a == b and all(isinstance(d, int) or d.value in names for d in a)

    return {side for node, side in open_.items() if not evident(node)}


def _unnamed_operand(node: ir.Node, facts: Analysis) -> ir.Value | None:
    if not is_op(node, "Add") or len(node.inputs) != 2:
        return None
    dims = facts[node.inputs[0]].dims or ()
    if len(dims) != 3 or dims != facts[node.inputs[1]].dims:
        return None
    if not any(is_op(user, *_NORMS) for user in node.outputs[0].consumers()):
        return None
    for value in node.inputs:
        if value is not None and value.producer() is not None and len(value.uses()) == 1:
            stated = value.shape if value.shape is not None and len(value.shape) == 3 else [0] * 3
            if any(
                isinstance(dim, Expr) and not real_name(name) for dim, name in zip(dims, stated)
            ):
                return value
    return None
