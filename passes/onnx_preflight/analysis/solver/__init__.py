"""The walk over a model: it applies the rules, and follows control flow and functions itself."""

from onnx_preflight.analysis.solver.driver import new_walk, rename_dims, revisit, solve
from onnx_preflight.analysis.solver.input_facts import declared_fact, given_fact
from onnx_preflight.analysis.solver.inputs import InputSymbols
from onnx_preflight.analysis.solver.query import Inference, infer
from onnx_preflight.analysis.solver.walk import Visit, Walk

__all__ = [
    "Inference",
    "InputSymbols",
    "Visit",
    "Walk",
    "declared_fact",
    "given_fact",
    "infer",
    "new_walk",
    "rename_dims",
    "revisit",
    "solve",
]
