"""ONNX's protobuf messages and their bytes, below onnx-ir."""

from onnx_preflight.storage.protos import wire
from onnx_preflight.storage.protos.map_types import hide_maps, is_map_or_opaque, restore_maps
from onnx_preflight.storage.protos.messages import EXPORT_AGAIN, root_cause
from onnx_preflight.storage.protos.tensor_fields import (
    byte_count,
    check_location,
    check_size,
    declared_bytes,
    external_entries,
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
    "external_entries",
    "hide_maps",
    "is_map_or_opaque",
    "restore_maps",
    "root_cause",
    "tensors_in",
    "wire",
]
