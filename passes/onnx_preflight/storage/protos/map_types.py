"""Map types, which onnx-ir lacks, pass through it as opaque types that spell them out."""

from __future__ import annotations

from collections.abc import Iterator

import onnx
from google.protobuf import text_format

from onnx_preflight.storage.protos.traversal import Body, attributes_in, bodies_in

_DOMAIN = "onnx_preflight.map"


def hide_maps(model: onnx.ModelProto) -> None:
    for kind in _innermost_types(model, "map_type"):
        spelled = text_format.MessageToString(kind.map_type, as_one_line=True)
        kind.opaque_type.CopyFrom(onnx.TypeProto.Opaque(domain=_DOMAIN, name=spelled))


def restore_maps(model: onnx.ModelProto) -> None:
    for kind in _innermost_types(model, "opaque_type"):
        if kind.opaque_type.domain == _DOMAIN:
            kind.map_type.CopyFrom(text_format.Parse(kind.opaque_type.name, onnx.TypeProto.Map()))


def _innermost_types(model: onnx.ModelProto, wanted: str) -> Iterator[onnx.TypeProto]:
    """The model's types of one kind, also inside sequences and optionals."""
    for body in bodies_in(model):
        for kind in _types_in(body):
            while (field := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
                kind = getattr(kind, field).elem_type
            if field == wanted:
                yield kind


def _types_in(body: Body) -> Iterator[onnx.TypeProto]:
    yield from (value.type for value in body.value_info)
    if isinstance(body, onnx.GraphProto):
        yield from (value.type for value in (*body.input, *body.output))
    for attribute in attributes_in(body):
        if attribute.type == attribute.TYPE_PROTO:
            yield attribute.tp
        elif attribute.type == attribute.TYPE_PROTOS:
            yield from attribute.type_protos
