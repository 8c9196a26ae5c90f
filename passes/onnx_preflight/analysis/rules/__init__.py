"""Shape rules by op family. Importing a family registers its rules."""

from onnx_preflight.analysis.rules import (  # noqa: F401
    attention,
    control,
    elementwise,
    functions,
    indexing,
    layout,
    linear,
    reductions,
    sequences,
    windows,
)
from onnx_preflight.analysis.rules.fallback import infer_with_onnx
from onnx_preflight.analysis.rules.sources import tensor_fact

__all__ = ["infer_with_onnx", "tensor_fact"]
