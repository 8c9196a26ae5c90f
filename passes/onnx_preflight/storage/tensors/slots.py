"""The places in an ir.Model that hold a tensor."""

from __future__ import annotations

from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from onnx_preflight.graph import all_graphs, is_op

_Attributes = MutableMapping[str, ir.Attr]


@dataclass(frozen=True, eq=False)
class Slot:
    """A place for a tensor.

    Attributes:
        tensor: What it held when it was found.
        put: Puts a tensor there.
        name: The tensor's name as it is written to the file.
        is_weight: An initializer or a Constant. Runtimes read nothing else from external data.
    """

    tensor: ir.TensorProtocol
    put: Callable[[ir.TensorProtocol], None]
    name: str | None
    is_weight: bool


def tensor_slots(model: ir.Model) -> Iterator[Slot]:
    """Every initializer with data, tensor attribute and tensor default of a function."""
    for graph in all_graphs(model):
        for value in graph.initializers.values():
            if value.const_value is not None:
                put = partial(_put_initializer, value)
                yield Slot(value.const_value, put, value.name, is_weight=True)
        for node in graph:
            if node.attributes:
                yield from _in_attributes(node.attributes, is_weight=is_op(node, "Constant"))
    for function in model.functions.values():
        yield from _in_attributes(function.attributes, is_weight=False)


def _in_attributes(attributes: _Attributes, *, is_weight: bool) -> Iterator[Slot]:
    for key, attr in list(attributes.items()):  # the caller may put a tensor meanwhile
        if attr.type is ir.AttributeType.TENSOR and attr.value is not None:
            put = partial(_put_attribute, attributes, key)
            yield Slot(attr.value, put, attr.value.name, is_weight)
        elif attr.type is ir.AttributeType.TENSORS:
            for index, tensor in enumerate(attr.value or ()):
                put = partial(_put_in_list, attributes, key, index)
                yield Slot(tensor, put, tensor.name, is_weight=False)


def _put_initializer(value: ir.Value, tensor: ir.TensorProtocol) -> None:
    value.const_value = tensor


def _put_attribute(attributes: _Attributes, key: str, tensor: ir.TensorProtocol) -> None:
    attributes[key] = ir.AttrTensor(key, tensor, doc_string=attributes[key].doc_string)


def _put_in_list(attributes: _Attributes, key: str, index: int, tensor: ir.TensorProtocol) -> None:
    tensors = list(attributes[key].value)
    tensors[index] = tensor
    attributes[key] = ir.AttrTensors(key, tensors, doc_string=attributes[key].doc_string)
