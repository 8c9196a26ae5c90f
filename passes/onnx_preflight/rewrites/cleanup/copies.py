"""Removing the nodes that only copy their input."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.analysis import Fact
from onnx_preflight.graph import is_op
from onnx_preflight.rewrites.support import PassContext
from onnx_preflight.targets import may_round, shields_weight


def remove_copy(context: PassContext, node: ir.Node) -> None:
    """Remove an Identity or a Dropout, where nothing depends on its being there."""
    edit, source, output = context.edit, node.inputs[0], node.outputs[0]
    assert source is not None
    if is_op(node, "Dropout") and not _is_copy(context, node):
        return
    if may_round(node, context.facts):
        context.left(node, "ONNX Runtime may round float16 math here")
        return
    if is_op(node, "Dropout"):
        node.resize_outputs(1)
        edit.become(node, "Identity", [source])
        context.applied(node, "removed a Dropout that is not training")
    elif len(node.outputs) != 1 or shields_weight(node):
        return
    if not edit.is_used_by_name(output):
        edit.bypass(node, source)
        context.applied(node, "removed an Identity")
    elif _can_be_output(context, source, output):
        edit.replace_output(output, source)
        edit.remove(node)
        context.applied(node, "removed an Identity; its input is now the output")


def _is_copy(context: PassContext, dropout: ir.Node) -> bool:
    """Whether a Dropout is in inference mode, and nothing reads its mask."""
    if any(mask.uses() or context.edit.is_used_by_name(mask) for mask in dropout.outputs[1:]):
        return False
    training = dropout.inputs[2] if len(dropout.inputs) > 2 else None
    is_inference = training is None or context.facts[training].constant == (0,)
    return is_inference and context.edit.opset(dropout.graph) >= 7


def _can_be_output(context: PassContext, source: ir.Value, output: ir.Value) -> bool:
    """Whether a value can take over the name and the annotation of a graph's output."""
    if not output.is_graph_output() or context.edit.is_used_by_name(source):
        return False
    if source.producer() is None or source.graph is not output.graph:
        return False
    if not context.may_annotate(source):
        return False
    # The runtime believes what an output declares, and would infer from that for other users.
    return len(source.uses()) == 1 or _is_proven(output.shape, context.facts[source])


def _is_proven(declared: ir.Shape | None, fact: Fact) -> bool:
    if declared is None:
        return True
    if fact.dims is None or len(fact.dims) != len(declared):
        return False
    stated = (dim if isinstance(dim, int) else dim.value for dim in declared)
    return all(dim is None or str(dim) == str(proven) for dim, proven in zip(stated, fact.dims))
