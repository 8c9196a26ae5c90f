"""Copies of a model that share its weights and nothing that an edit could change."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from onnx_preflight.graph import all_graphs, all_nodes


def snapshot(model: ir.Model) -> ir.Model:
    """A copy with its own graphs, nodes, values and types."""
    try:
        copy = model.clone()
    except RuntimeError:  # cloning needs sorted nodes, and ONNX Runtime does not
        model.graph.sort()
        copy = model.clone()
    copy.meta.update(model.meta)
    for graph in all_graphs(copy):
        outputs = (value for node in graph for value in node.outputs)
        for value in (*graph.inputs, *graph.initializers.values(), *outputs):
            if isinstance(value.type, ir.TensorType):  # clones share it, and `dtype =` edits it
                value.type = ir.TensorType(value.type.dtype, denotation=value.type.denotation)
    return copy


def independent_copy(model: ir.Model) -> ir.Model:
    """A snapshot that is also safe from a pass that writes into a weight's array."""
    copy = snapshot(model)
    convert_tensors(copy, _own_array)
    return copy


def _own_array(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """The tensor, copied if a pass could write into its array."""
    raw = tensor.raw if type(tensor) is ir.Tensor else None
    if not isinstance(raw, np.ndarray) or not raw.flags.writeable:
        return tensor
    return ir.Tensor(
        raw.copy(),
        tensor.dtype,
        name=tensor.name,
        doc_string=tensor.doc_string,
        metadata_props=dict(tensor.metadata_props),
    )


def inlined(model: ir.Model) -> ir.Model:
    """The model, or a copy without functions, for reading."""
    if not model.functions:
        return model
    try:
        return InlinePass()(snapshot(model)).model
    except (RuntimeError, ValueError):  # ONNX Runtime will say what is wrong with it
        return model


def convert_tensors(
    model: ir.Model, convert: Callable[[ir.TensorProtocol], ir.TensorProtocol]
) -> None:
    for graph in all_graphs(model):
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = convert(value.const_value)
    for node in all_nodes(model):
        for name, attr in list(node.attributes.items()):
            if attr.type is ir.AttributeType.TENSOR and not attr.is_ref():
                node.attributes[name] = ir.AttrTensor(name, convert(attr.value), attr.doc_string)
