"""Walks over a ModelProto that need not be valid."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

import onnx

Body = onnx.GraphProto | onnx.FunctionProto


def bodies_in(model: onnx.ModelProto) -> Iterator[Body]:
    """Every graph and function, outer ones first."""
    pending: deque[Body] = deque([model.graph, *model.functions])
    while pending:
        body = pending.popleft()
        yield body
        for attribute in attributes_in(body):
            if attribute.HasField("g"):
                pending.append(attribute.g)
            else:
                pending.extend(attribute.graphs)


def tensors_in(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Every initializer and tensor attribute."""
    for body in bodies_in(model):
        if isinstance(body, onnx.GraphProto):
            yield from body.initializer
            for sparse in body.sparse_initializer:
                yield sparse.values
                yield sparse.indices
        for attribute in attributes_in(body):
            if attribute.HasField("t"):
                yield attribute.t
            else:
                yield from attribute.tensors


def attributes_in(body: Body) -> Iterator[onnx.AttributeProto]:
    for node in body.node:
        yield from node.attribute
    if isinstance(body, onnx.FunctionProto):
        yield from body.attribute_proto
