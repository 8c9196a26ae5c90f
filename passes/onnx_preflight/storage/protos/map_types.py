"""Map and opaque types pass through onnx-ir, which lacks them, in disguise.

Each becomes a sparse tensor type with no element type, whose denotation spells the real one out.
"""

from __future__ import annotations

from collections.abc import Iterator

import onnx
import onnx_ir as ir
from google.protobuf import text_format

from onnx_preflight.storage.protos.traversal import Body, attributes_in, bodies_in

_MARK = "onnx_preflight.type:"


def hide_maps(model: onnx.ModelProto) -> None:
    for kind in _innermost_types(model, "map_type", "opaque_type"):
        kind.denotation = _MARK + text_format.MessageToString(kind, as_one_line=True)
        kind.sparse_tensor_type.elem_type = onnx.TensorProto.UNDEFINED


def restore_maps(model: onnx.ModelProto) -> None:
    for kind in _innermost_types(model, "sparse_tensor_type"):
        if kind.denotation.startswith(_MARK):
            kind.CopyFrom(text_format.Parse(kind.denotation.removeprefix(_MARK), onnx.TypeProto()))


def is_map_or_opaque(kind: ir.TypeProtocol | None) -> bool:
    return isinstance(kind, ir.SparseTensorType) and kind.dtype is ir.DataType.UNDEFINED


def _innermost_types(model: onnx.ModelProto, *wanted: str) -> Iterator[onnx.TypeProto]:
    """The model's types of these kinds, also inside sequences and optionals."""
    for body in bodies_in(model):
        for kind in _types_in(body):
            while (field := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
                kind = getattr(kind, field).elem_type
            if field in wanted:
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
