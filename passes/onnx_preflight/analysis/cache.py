"""Telling whether a model has changed since it was analyzed, whoever changed it."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.analysis.call import RULES
from onnx_preflight.analysis.facts import MAX_ELEMENTS
from onnx_preflight.graph import subgraphs

_TENSOR, _GRAPH, _GRAPHS = ir.AttributeType.TENSOR, ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS


def fingerprint(model: ir.Model) -> list[object]:
    """All that the analysis reads. Two are equal only if its result would be."""
    parts: list[object] = [model.ir_version, tuple(RULES.values()), tuple(model.functions)]
    pending = [model.graph]
    for function in model.functions.values():
        parts.append([(attr, attr.value) for attr in function.attributes.values()])
        pending.append(function.graph)
    while pending:
        graph = pending.pop()
        parts += graph, dict(graph.opset_imports), tuple(graph.outputs)
        parts += [_declared(value) for value in graph.inputs]
        for value in graph.initializers.values():
            tensor = value.const_value
            parts += value, value.name, _declared(value) if tensor is None else _contents(tensor)
        for node in graph:
            outputs = node.outputs
            parts += node, node.op_identifier(), node.inputs, outputs
            for value in outputs:
                parts.append(value.name)
            for attr in node.attributes.data.values():
                held, kind = attr.value, attr.type
                if kind is _TENSOR and held is not None:
                    held = _contents(held)
                elif kind is _GRAPH or kind is _GRAPHS:
                    pending += [g for g in subgraphs(node) if g is held or kind is _GRAPHS]
                    if node.op_type == "Loop" and held is not None:
                        parts += [_declared(value) for value in held.outputs]
                parts += attr, attr.name, tuple(held) if type(held) is list else held
    return parts


def _declared(value: ir.Value) -> tuple[object, ...]:
    return value, value.name, str(value.type), None if value.shape is None else value.shape.dims


def _contents(tensor: ir.TensorProtocol) -> object:
    # An in-memory array can be written to behind the tensor's back.
    if type(tensor) is ir.Tensor and tensor.size <= MAX_ELEMENTS:
        return tensor, tensor.tobytes()
    return tensor
