"""The pass that writes a model's stored types and shapes."""

from onnx_preflight.rewrites.value_info.repair_shapes import RepairShapesPass

__all__ = ["RepairShapesPass"]
