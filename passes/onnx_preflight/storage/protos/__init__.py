"""ONNX's protobuf messages and their bytes, below onnx-ir."""

from onnx_preflight.storage.protos import wire
from onnx_preflight.storage.protos.declarations import settle_declarations
from onnx_preflight.storage.protos.map_types import (
    deserialize_with_maps,
    is_map_or_opaque,
    maps_untyped,
    restore_maps,
    serialize_with_maps,
)
from onnx_preflight.storage.protos.messages import EXPORT_AGAIN, root_cause
from onnx_preflight.storage.protos.tensor_fields import (
    byte_count,
    check_location,
    check_size,
    declared_bytes,
    external_entries,
    normalize_bools,
)
from onnx_preflight.storage.protos.tokens import Tokens
from onnx_preflight.storage.protos.traversal import Body, bodies_in, tensors_in

__all__ = [
    "EXPORT_AGAIN",
    "Body",
    "Tokens",
    "bodies_in",
    "byte_count",
    "check_location",
    "check_size",
    "declared_bytes",
    "deserialize_with_maps",
    "external_entries",
    "is_map_or_opaque",
    "maps_untyped",
    "normalize_bools",
    "restore_maps",
    "root_cause",
    "serialize_with_maps",
    "settle_declarations",
    "tensors_in",
    "wire",
]
