"""The input sizes at which a model works, and those at which it should but does not."""

from onnx_preflight.checks.sizes.conflicts import size_conflicts
from onnx_preflight.checks.sizes.contract import contract_of

__all__ = ["contract_of", "size_conflicts"]
