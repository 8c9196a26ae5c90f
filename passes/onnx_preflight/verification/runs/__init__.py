"""Running the two models in the worker, on the same inputs and seeds."""

from onnx_preflight.verification.runs.comparison import Comparison, EarlyTrials
from onnx_preflight.verification.runs.float16 import rounded_values
from onnx_preflight.verification.runs.model_under_test import (
    ModelUnderTest,
    is_ort_file,
    restrict_alike,
)
from onnx_preflight.verification.runs.random_ops import Seeding
from onnx_preflight.verification.runs.seeds import seed_alike, seed_original
from onnx_preflight.verification.runs.stages import (
    drop_unrepeatable,
    ignore_unwritten,
    load_original,
    measure_fp16_error,
    round_fp16_alike,
    run_b,
    runs_of_b_ahead,
)
from onnx_preflight.verification.runs.trial import Outcome, Trial, affordable, record_trial

__all__ = [
    "Comparison",
    "EarlyTrials",
    "ModelUnderTest",
    "Outcome",
    "Seeding",
    "Trial",
    "affordable",
    "drop_unrepeatable",
    "ignore_unwritten",
    "is_ort_file",
    "load_original",
    "measure_fp16_error",
    "record_trial",
    "restrict_alike",
    "round_fp16_alike",
    "rounded_values",
    "run_b",
    "runs_of_b_ahead",
    "seed_alike",
    "seed_original",
]
