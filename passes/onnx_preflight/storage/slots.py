"""The places in an ir.Model that hold a tensor."""

from __future__ import annotations

from collections.abc import Callable, Iterator, MutableMapping
from functools import partial
from typing import NamedTuple

import onnx_ir as ir

from onnx_preflight.graph import all_graphs, is_op


class Slot(NamedTuple):
    """A tensor, and the way to put another in its place."""

    tensor: ir.TensorProtocol
    put: Callable[[ir.TensorProtocol], None]
    name: str | None  # as it is written to the file
    is_weight: bool  # an initializer or a Constant: all that runtimes read from external data


def tensor_slots(model: ir.Model) -> Iterator[Slot]:
    for graph in all_graphs(model):
        for value in graph.initializers.values():
            if value.const_value is not None:
                put = partial(setattr, value, "const_value")
                yield Slot(value.const_value, put, value.name, True)
        for node in graph:
            if node.attributes:
                yield from _in_attributes(node.attributes, is_op(node, "Constant"))
    for function in model.functions.values():
        yield from _in_attributes(function.attributes, False)


def _in_attributes(attributes: MutableMapping[str, ir.Attr], is_weight: bool) -> Iterator[Slot]:
    for key, attr in list(attributes.items()):
        if attr.type is ir.AttributeType.TENSOR and attr.value is not None:
            yield Slot(attr.value, partial(_put, attributes, key, None), attr.value.name, is_weight)
        elif attr.type is ir.AttributeType.TENSORS:
            for index, tensor in enumerate(attr.value or ()):
                yield Slot(tensor, partial(_put, attributes, key, index), tensor.name, False)


def _put(
    attributes: MutableMapping[str, ir.Attr], key: str, index: int | None, tensor: ir.TensorProtocol
) -> None:
    old = attributes[key]
    value = tensor if index is None else (*old.value[:index], tensor, *old.value[index + 1 :])
    attributes[key] = ir.Attr(key, old.type, value, doc_string=old.doc_string)
