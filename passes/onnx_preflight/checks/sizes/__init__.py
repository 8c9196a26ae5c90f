"""The input sizes at which a model works, and those at which it should but does not."""

from onnx_preflight.checks.sizes.conflicts import check_conflicts
from onnx_preflight.checks.sizes.contract import contract_of

__all__ = ["check_conflicts", "contract_of"]
