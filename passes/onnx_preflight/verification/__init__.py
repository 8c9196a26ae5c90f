"""Show under ONNX Runtime, in a worker process, whether two models give the same results.

`verifier` is the entry. `observer` takes the steps: it chooses inputs (`inputs/`), runs both models
(`runs/`), compares their results (`compare`) and looks into a difference (`diagnose/`). From what
it saw, `verdict.decide` alone gives the verdict.
"""

from onnx_preflight.runtime import FailureKind, RunError
from onnx_preflight.verification.in_target import with_target_verdict
from onnx_preflight.verification.inputs import Inputs
from onnx_preflight.verification.options import VerifyOptions
from onnx_preflight.verification.probe import Measurement, Probe
from onnx_preflight.verification.report import (
    Cause,
    Difference,
    Verdict,
    Verification,
    VerificationError,
)
from onnx_preflight.verification.verified import Verified, blame
from onnx_preflight.verification.verifier import Verifier, verify, verify_with

__all__ = [
    "Cause",
    "Difference",
    "FailureKind",
    "Inputs",
    "Measurement",
    "Probe",
    "RunError",
    "Verdict",
    "Verification",
    "VerificationError",
    "Verified",
    "Verifier",
    "VerifyOptions",
    "blame",
    "verify",
    "verify_with",
    "with_target_verdict",
]
