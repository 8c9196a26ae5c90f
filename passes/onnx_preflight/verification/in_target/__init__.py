"""Run B in a target runtime, against A under ONNX Runtime."""

from onnx_preflight.verification.in_target.verdict import with_target_verdict

__all__ = ["with_target_verdict"]
