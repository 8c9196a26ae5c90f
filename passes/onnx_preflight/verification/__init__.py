"""Show under ONNX Runtime, in a worker process, whether two models give the same results.

`verifier` is the entry. `observer` takes the steps: it chooses inputs (`inputs/`), runs both models
(`runs/`), compares their results (`compare`) and looks into a difference (`diagnose/`). From what
it saw, `verdict.decide` alone gives the verdict.
"""

from onnx_preflight.runtime import FailureKind, RunError
from onnx_preflight.verification.compare import is_float, magnitudes
from onnx_preflight.verification.in_target import with_target_verdict
from onnx_preflight.verification.inputs import (
    InputGenerator,
    Inputs,
    InputSearch,
    Sample,
    read_samples,
    unused_note,
)
from onnx_preflight.verification.interface import fixed_dims
from onnx_preflight.verification.options import VerifyOptions
from onnx_preflight.verification.probe import Measurement, Probe
from onnx_preflight.verification.report import (
    Cause,
    Difference,
    Verdict,
    Verification,
    VerificationError,
)
from onnx_preflight.verification.runs import ModelUnderTest, rounded_values, seed_alike
from onnx_preflight.verification.tracing import StepwiseRun, Tracer, as_array, operands
from onnx_preflight.verification.verified import Verified, blame
from onnx_preflight.verification.verifier import Verifier, verify, verify_with

__all__ = [
    "Cause",
    "Difference",
    "FailureKind",
    "InputGenerator",
    "InputSearch",
    "Inputs",
    "Measurement",
    "ModelUnderTest",
    "Probe",
    "RunError",
    "Sample",
    "StepwiseRun",
    "Tracer",
    "Verdict",
    "Verification",
    "VerificationError",
    "Verified",
    "Verifier",
    "VerifyOptions",
    "as_array",
    "blame",
    "fixed_dims",
    "is_float",
    "magnitudes",
    "operands",
    "read_samples",
    "rounded_values",
    "seed_alike",
    "unused_note",
    "verify",
    "verify_with",
    "with_target_verdict",
]
