"""The passes that take out what a model does not need, and change no bit of its results."""

from onnx_preflight.rewrites.cleanup.lift_constants import LiftConstantsPass
from onnx_preflight.rewrites.cleanup.merge_weights import MergeWeightsPass
from onnx_preflight.rewrites.cleanup.remove_unused import RemoveUnusedPass
from onnx_preflight.rewrites.cleanup.simplify_graph import SimplifyGraphPass
from onnx_preflight.rewrites.cleanup.simplify_shapes import SimplifyShapesPass

__all__ = [
    "LiftConstantsPass",
    "MergeWeightsPass",
    "RemoveUnusedPass",
    "SimplifyGraphPass",
    "SimplifyShapesPass",
]
