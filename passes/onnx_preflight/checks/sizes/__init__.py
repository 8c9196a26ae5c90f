"""The input sizes at which a model works, and those at which it should but does not."""

from onnx_preflight.checks.sizes.conflicts import size_conflicts
from onnx_preflight.checks.sizes.contract import contract_of
from onnx_preflight.checks.sizes.fixed_axes import split_off_fixed
from onnx_preflight.checks.sizes.sampling import run_samples

__all__ = ["contract_of", "run_samples", "size_conflicts", "split_off_fixed"]
