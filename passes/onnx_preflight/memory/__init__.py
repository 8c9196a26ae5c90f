"""How much memory a model needs at given sizes, without running it or reading its weights."""

from onnx_preflight.memory.planner import plan
from onnx_preflight.memory.report import Plan

__all__ = ["Plan", "plan"]
