"""Fusions that a rewrite must not set off, or must not prevent."""

from __future__ import annotations

import itertools

import onnx_ir as ir

from onnx_preflight.analysis import Analysis, Expr
from onnx_preflight.dims import real_name
from onnx_preflight.graph import is_op, producer_of, stored_tensor, upstream
from onnx_preflight.targets.ort.inference import inferred_shapes

_NORMS = ("LayerNormalization", "SimplifiedLayerNormalization", "RMSNormalization", "ReduceMean")
_FUSED_RANK = 3


def unfused_residuals(
    model: ir.Model, facts: Analysis, *, only_input_dims: bool
) -> dict[Expr, set[ir.Node]]:
    """The dims that must stay unnamed, each with the nodes on whose results.

    Once ONNX Runtime sees that the operands of a residual Add have one shape, it fuses the Add and
    the layer norm after it into SkipLayerNormalization, which on a CPU is slower than the two. One
    dim without a name prevents that, if the runtime cannot get the name from an earlier value.
    Each unseen dim is listed, since a number that is added may yet show the runtime any of them.
    """
    adds = [node for node in model.graph if _is_residual(node, facts) and _lacks_name(node, facts)]
    if only_input_dims:  # since no other would get a name
        input_dims = {dim for dim in facts.input_dims.values() if isinstance(dim, Expr)}
        adds = [add for add in adds if not input_dims.isdisjoint(facts[add.inputs[0]].dims or ())]
    if not adds:
        return {}
    shapes = inferred_shapes(model, upstream(add.outputs[0] for add in adds))
    # ONNX invents names for unknown dims, and the runtime does not.
    values = (*model.graph.inputs, *(value for node in model.graph for value in node.outputs))
    stated_names = {real_name(dim) for value in values for dim in value.shape or ()} - {None}

    def is_seen_equal(add: ir.Node, axis: int) -> bool:
        left, right = (shapes.get(value) for value in add.inputs if value is not None)
        if left is None or right is None or not len(left) == len(right) == _FUSED_RANK:
            return False
        return left[axis] == right[axis] and real_name(left[axis]) in stated_names

    sums: dict[Expr, list[ir.Value]] = {}
    for add in adds:
        for axis, dim in enumerate(facts[add.inputs[0]].dims or ()):
            if isinstance(dim, Expr) and not is_seen_equal(add, axis):
                sums.setdefault(dim, []).append(add.outputs[0])
    return {dim: set(upstream(results)) for dim, results in sums.items()}


def fused_by_name(facts: Analysis) -> set[ir.Value]:
    """The operands of residual Adds that only the names from the exporter show to have one shape.

    ONNX Runtime fuses such an Add in the original, and does not without those names.
    """
    found: set[ir.Value] = set()
    for node in (node for graph in facts.graphs() for node in graph if node.op_type == "Add"):
        operands = [value for value in node.inputs if value is not None]
        if len(operands) != 2 or not _feeds_norm(node):
            continue
        left, right = operands
        stated = [dim if isinstance(dim, int) else real_name(dim) for dim in left.shape or ()]
        is_fused = len(stated) == _FUSED_RANK and None not in stated and left.shape == right.shape
        if is_fused and facts[left].dims != facts[right].dims:
            found.update(operands)
    return found


def _feeds_norm(node: ir.Node) -> bool:
    return any(is_op(user, *_NORMS) for value in node.outputs for user in value.consumers())


def _is_residual(node: ir.Node, facts: Analysis) -> bool:
    if not is_op(node, "Add") or len(node.inputs) != 2:
        return False
    dims = facts[node.inputs[0]].dims or ()
    if len(dims) != _FUSED_RANK or dims != facts[node.inputs[1]].dims:
        return False
    return _feeds_norm(node)


def _lacks_name(add: ir.Node, facts: Analysis) -> bool:
    """Whether an operand has a dynamic dim with no name so far."""
    for value in filter(None, add.inputs):
        names = [real_name(dim) for dim in value.shape or ()]
        pairs = itertools.zip_longest(facts[value].dims or (), names)
        if any(isinstance(dim, Expr) and not name for dim, name in pairs):
            return True
    return False


def may_gain_minus_one(node: ir.Node, facts: Analysis, model: ir.Model) -> bool:
    """Whether the optimizer may put a -1 into a Reshape's target, once part of that is folded.

    The Reshape would then fail on an empty tensor.
    """
    if not is_op(node, "Reshape") or len(node.inputs) != 2:
        return False
    elements, joined = facts[node.inputs[1]].elements or (), producer_of(node.inputs[1])
    if 0 in elements:
        return True
    if -1 in elements or joined is None or not is_op(joined, "Concat"):
        return False
    return any(facts[v].constant for v in joined.inputs if stored_tensor(v, model) is None)
