"""Show under ONNX Runtime, in a worker process, whether two models give the same results."""

from onnx_preflight.runtime import RunError
from onnx_preflight.verification.blaming import Verified, blame
from onnx_preflight.verification.options import VerifyOptions
from onnx_preflight.verification.probing import Probe
from onnx_preflight.verification.report import Difference, Verification, VerificationError
from onnx_preflight.verification.samples import Inputs
from onnx_preflight.verification.verifier import verify, verify_with

__all__ = [
    "Difference",
    "Inputs",
    "Probe",
    "RunError",
    "Verification",
    "VerificationError",
    "Verified",
    "VerifyOptions",
    "blame",
    "verify",
    "verify_with",
]
