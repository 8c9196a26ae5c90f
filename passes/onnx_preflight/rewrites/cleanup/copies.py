"""Removing the nodes that only copy their input."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.analysis import Fact
from onnx_preflight.graph import is_op, stored_tensor
from onnx_preflight.rewrites.support import PassContext, same_dims
from onnx_preflight.targets import (
    feeds_quantizer,
    is_neutral,
    may_be_neutral,
    may_be_normalized,
    may_round,
    shields_weight,
)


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


def remove_neutral(context: PassContext, node: ir.Node) -> None:
    """Remove arithmetic whose constant operand changes neither the bits nor the dims."""
    facts = context.facts
    if len(node.inputs) != 2 or len(node.outputs) != 1:
        return
    for index, (constant, source) in enumerate(zip(node.inputs, node.inputs[::-1])):
        tensor = stored_tensor(constant, context.model)
        if tensor is None or source is None or not may_be_neutral(node, index, facts[constant]):
            continue
        keeps_dims = same_dims(facts[source].dims, facts[node.outputs[0]].dims)
        if not keeps_dims or not is_neutral(node, index, tensor.numpy()):
            continue
        if may_be_normalized(source) or feeds_quantizer(node):
            context.left(node, "it does nothing, but runtimes may fuse it with its neighbours")
        elif context.edit.bypass(node, source):
            context.applied(node, f"removed a {node.op_type} that does nothing")
        return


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
