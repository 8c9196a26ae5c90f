"""A sound forward analysis of types, dims and small integer tensors, kept in a side table."""

from onnx_preflight.analysis.call import Call, register_rule
from onnx_preflight.analysis.facts import Fact
from onnx_preflight.analysis.result import Analysis, analyze

__all__ = ["Analysis", "Call", "Fact", "analyze", "register_rule"]
