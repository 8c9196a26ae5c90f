"""What keeps a staged model from being published, and the way out that the user is given."""

from __future__ import annotations

import os
from pathlib import Path

import onnx_ir as ir

from onnx_preflight import storage
from onnx_preflight.targets import Target
from onnx_preflight.verification import VerificationError, VerifyOptions, blame, with_target_verdict
from onnx_preflight.workflow.report import RewriteReport


def raise_unless_verified(
    source: str | os.PathLike[str],
    manager: ir.passes.PassManager,
    report: RewriteReport,
    options: VerifyOptions,
) -> None:
    """Raise, with the way out, unless the staged model may be published."""
    verification = report.verification
    assert verification is not None
    if verification.ok:
        return
    if verification.verdict == "unverified":
        way_out = "To write it unverified, give --no-verify"
    elif culprit := blame(storage.load(source), manager, verification, options):
        way_out = f"Rerun with --skip {culprit}, and please report this as a bug"
    else:
        way_out = "Try fewer passes with --passes, or --weights keep, and please report this"
    message = f"{str(verification).rstrip('.')}. Nothing was written. {way_out}."
    raise VerificationError(verification, message, rewrite_report=report)


def verify_in_target(
    source: str | os.PathLike[str],
    staged: Path,
    target: Target,
    report: RewriteReport,
    options: VerifyOptions,
) -> None:
    """Raise if the staged model is shown or known to be wrong there. A missing target is noted."""
    assert report.verification is not None
    report.verification = verification = with_target_verdict(
        report.verification, source, staged, target, options, required=False
    )
    # A failed run shows the effect, and a finding names the cause.
    faults = [] if verification.ok else [str(verification.first_difference)]
    faults += [f"{first.node}: {first.message}" for first in report.findings[:1]]
    if faults:
        offer = "gives the fix" if report.findings else "may know the cause"
        message = (
            f"{'. '.join(faults)}. Nothing was written. `check --target {target.name}` "
            f"{offer}; to write it all the same, give --no-verify."
        )
        raise VerificationError(verification, message, rewrite_report=report)
