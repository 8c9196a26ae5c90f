"""The walk over a model: it applies the rules, and follows control flow and functions itself."""

from onnx_preflight.analysis.solver.driver import new_walk, revisit, solve
from onnx_preflight.analysis.solver.fallback import infer_with_onnx
from onnx_preflight.analysis.solver.input_facts import declared_fact, given_fact
from onnx_preflight.analysis.solver.inputs import InputSymbols
from onnx_preflight.analysis.solver.query import Inference, infer
from onnx_preflight.analysis.solver.scalars import must_be_scalar
from onnx_preflight.analysis.solver.walk import Visit, Walk

__all__ = [
    "Inference",
    "InputSymbols",
    "Visit",
    "Walk",
    "declared_fact",
    "given_fact",
    "infer",
    "infer_with_onnx",
    "must_be_scalar",
    "new_walk",
    "revisit",
    "solve",
]
