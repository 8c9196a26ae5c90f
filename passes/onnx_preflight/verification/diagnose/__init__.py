"""Why runs differ: the smallest input, the first node, and what optimizations do to each model."""

from onnx_preflight.verification.diagnose.divergence import find_divergence, narrowed_interface
from onnx_preflight.verification.diagnose.optimizations import check_optimized, measure_noise

__all__ = ["check_optimized", "find_divergence", "measure_noise", "narrowed_interface"]
