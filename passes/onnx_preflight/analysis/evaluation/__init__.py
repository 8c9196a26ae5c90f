"""Computing nodes on constant arrays, where every runtime would get the same bits."""

from onnx_preflight.analysis.evaluation.limits import (
    MAX_LIVE_BYTES,
    MAX_READ_BYTES,
    MAX_STEP_BYTES,
    stored_tensors,
    work_limit,
    work_of,
)
from onnx_preflight.analysis.evaluation.nodes import (
    Evaluation,
    Overflow,
    can_evaluate,
    evaluate_call,
    evaluate_node,
    only_moves_data,
)

__all__ = [
    "MAX_LIVE_BYTES",
    "MAX_READ_BYTES",
    "MAX_STEP_BYTES",
    "Evaluation",
    "Overflow",
    "can_evaluate",
    "evaluate_call",
    "evaluate_node",
    "only_moves_data",
    "stored_tensors",
    "work_limit",
    "work_of",
]
