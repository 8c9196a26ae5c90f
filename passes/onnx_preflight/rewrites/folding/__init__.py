"""Constant folding: the pass, its limit on growth, and its use of ONNX Runtime's kernels."""

from onnx_preflight.rewrites.folding.fold_constants import GuardedFoldConstantsPass

__all__ = ["GuardedFoldConstantsPass"]
