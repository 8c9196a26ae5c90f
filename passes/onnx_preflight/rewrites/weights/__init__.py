"""The passes for 16-bit weights behind Casts."""

from onnx_preflight.rewrites.weights.lazy_weights import LazyWeightsPass
from onnx_preflight.rewrites.weights.precast_weights import PrecastWeightsPass

__all__ = ["LazyWeightsPass", "PrecastWeightsPass"]
