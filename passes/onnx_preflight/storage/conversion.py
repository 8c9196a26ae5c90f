"""Between a ModelProto in memory and an ir.Model."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from onnx_preflight.storage.protos import hide_maps, restore_maps


def from_proto(proto: onnx.ModelProto) -> ir.Model:
    """A model that shares nothing with the proto. onnx-ir's own writes new names into it."""
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    hide_maps(copy)
    return ir.serde.deserialize_model(copy)


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """The model as a proto, with the map types that it came with."""
    proto = ir.serde.serialize_model(model)
    restore_maps(proto)
    return proto
