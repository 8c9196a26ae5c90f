"""The walk over a model: it applies the rules, and follows control flow and functions itself."""

from onnx_preflight.analysis.solver.driver import new_walk, revisit, solve
from onnx_preflight.analysis.solver.walk import Visit, Walk

__all__ = ["Visit", "Walk", "new_walk", "revisit", "solve"]
