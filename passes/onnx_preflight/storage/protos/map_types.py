"""onnx-ir has no map type, so the types of such values wait in the model's metadata.

A runtime infers the type of an output or an inner value, so `ir.save` still writes a model that
runs. An input must have its type, so it gets a `MapOrOpaqueType`, which `ir.save` refuses.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import onnx
import onnx_ir as ir
from google.protobuf import text_format

from onnx_preflight.errors import InputError
from onnx_preflight.storage.protos.traversal import bodies_in

_KEY = "onnx_preflight.type:"  # and the value's name


class MapOrOpaqueType(ir.TypeProtocol):
    """The type of an input that only `onnx_preflight.save` can write."""

    def __init__(self) -> None:
        self.denotation: str | None = None
        self.dtype: ir.DataType = ir.DataType.UNDEFINED
        self.elem_type: ir.TypeProtocol | ir.DataType = ir.DataType.UNDEFINED

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MapOrOpaqueType)

    def __hash__(self) -> int:
        return hash(MapOrOpaqueType)

    def __repr__(self) -> str:
        return "a map or opaque input; write this model with onnx_preflight.save"


def is_map_or_opaque(kind: ir.TypeProtocol | None) -> bool:
    return isinstance(kind, MapOrOpaqueType)


def deserialize_with_maps(proto: onnx.ModelProto) -> ir.Model:
    """The model of a proto, which loses its map types on the way."""
    graph, types = proto.graph, {}
    for value in (*graph.value_info, *graph.input, *graph.output):
        if _innermost(value.type) in ("map_type", "opaque_type"):
            types[_KEY + value.name] = text_format.MessageToString(value.type, as_one_line=True)
            value.ClearField("type")
    for body in bodies_in(proto):  # no standard op passes a map into or out of a subgraph
        for value in body.value_info:
            if _innermost(value.type) == "map_type":
                value.ClearField("type")
    model = ir.serde.deserialize_model(proto)
    model.metadata_props.update(types)
    for given in model.graph.inputs:
        if f"{_KEY}{given.name}" in types:
            given.type = MapOrOpaqueType()
    return model


def serialize_with_maps(model: ir.Model) -> onnx.ModelProto:
    """The proto of a model, with the map types that it came with."""
    with maps_untyped(model):
        proto = ir.serde.serialize_model(model)
    for entry in [entry for entry in proto.metadata_props if entry.key.startswith(_KEY)]:
        proto.metadata_props.remove(entry)
    restore_maps(proto.graph, model)
    return proto


def restore_maps(graph: onnx.GraphProto, model: ir.Model) -> None:
    """Give the values of a model's serialized main graph their map types."""
    for key, text in model.metadata_props.items():
        if key.startswith(_KEY):
            try:
                _set_type(graph, key.removeprefix(_KEY), text_format.Parse(text, onnx.TypeProto()))
            except text_format.ParseError:
                raise InputError(f"the metadata {key} holds no type; delete it") from None


def _set_type(graph: onnx.GraphProto, name: str, kind: onnx.TypeProto) -> None:
    values = [v for v in (*graph.value_info, *graph.input, *graph.output) if v.name == name]
    if not values and any(name in node.output for node in graph.node):
        values = [graph.value_info.add(name=name)]
    for value in values:
        value.type.CopyFrom(kind)


@contextmanager
def maps_untyped(model: ir.Model) -> Iterator[None]:
    """Let onnx-ir serialize the inputs in the block."""
    values = [value for value in model.graph.inputs if is_map_or_opaque(value.type)]
    try:
        for value in values:
            value.type = None
        yield
    finally:
        for value in values:
            value.type = MapOrOpaqueType()


def _innermost(kind: onnx.TypeProto) -> str:
    """What a type holds, inside any sequences and optionals."""
    while (field := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        kind = getattr(kind, field).elem_type
    return str(field)
