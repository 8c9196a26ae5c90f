"""The walk over a model: it applies the rules, and follows control flow and functions itself."""

from onnx_preflight.analysis.solver.driver import new_walk, revisit, solve
from onnx_preflight.analysis.solver.query import Inference, infer
from onnx_preflight.analysis.solver.walk import Visit, Walk

__all__ = ["Inference", "Visit", "Walk", "infer", "new_walk", "revisit", "solve"]
