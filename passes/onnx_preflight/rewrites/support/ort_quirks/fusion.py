"""A fusion that better annotations would set off, and that makes a model slower."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.analysis import Analysis, Expr
from onnx_preflight.dims import real_name
from onnx_preflight.graph import is_op, upstream
from onnx_preflight.rewrites.support.ort_quirks.inference import inferred_shapes

_NORMS = ("LayerNormalization", "SimplifiedLayerNormalization", "RMSNormalization", "ReduceMean")
_FUSED_RANK = 3


def unfused_residuals(model: ir.Model, facts: Analysis) -> set[ir.Value]:
    """An operand of each residual Add whose operands ONNX Runtime does not yet see as one shape.

    Once it does, it fuses the Add and the layer norm after it into SkipLayerNormalization, which
    on a CPU is slower than the two.
    """
    candidates: dict[ir.Node, ir.Value] = {}
    for node in model.graph:
        if _is_residual(node, facts) and (operand := _unnamed_operand(node, facts)):
            candidates[node] = operand
    if not candidates:
        return set()
    shapes = inferred_shapes(model, upstream(add.outputs[0] for add in candidates))
    # ONNX invents names for unknown dims, and the runtime does not.
    values = (*model.graph.inputs, *(value for node in model.graph for value in node.outputs))
    stated_names = {real_name(dim) for value in values for dim in value.shape or ()} - {None}

    def is_fused_already(add: ir.Node) -> bool:
        left, right = (shapes.get(value) for value in add.inputs if value is not None)
        if left is None or left != right:
            return False
        return all(isinstance(dim, int) or dim.value in stated_names for dim in left)

    return {operand for add, operand in candidates.items() if not is_fused_already(add)}


def _is_residual(node: ir.Node, facts: Analysis) -> bool:
    if not is_op(node, "Add") or len(node.inputs) != 2:
        return False
    dims = facts[node.inputs[0]].dims or ()
    if len(dims) != _FUSED_RANK or dims != facts[node.inputs[1]].dims:
        return False
    return any(is_op(user, *_NORMS) for user in node.outputs[0].consumers())


def _unnamed_operand(add: ir.Node, facts: Analysis) -> ir.Value | None:
    """An operand that only this Add reads, with a dynamic dim that has no name so far."""
    for value in add.inputs:
        if value is None or value.producer() is None or len(value.uses()) != 1:
            continue
        names: list[str | None] = [None] * _FUSED_RANK
        if value.shape is not None and len(value.shape) == _FUSED_RANK:
            names = [real_name(dim) for dim in value.shape]
        dims = facts[value].dims or ()
        if any(isinstance(dim, Expr) and not name for dim, name in zip(dims, names)):
            return value
    return None
