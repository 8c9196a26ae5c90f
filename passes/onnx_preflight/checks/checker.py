"""`check`: run every check on one analysis."""

from __future__ import annotations

from collections.abc import Iterable

from onnx_preflight.analysis import Analysis, ModelSource, analyze, as_model
from onnx_preflight.checks.conflicts import check_conflicts
from onnx_preflight.checks.findings import KINDS, CheckReport, Finding
from onnx_preflight.checks.hazards import cast_weights, poisoned_annotations, sentinel_slices
from onnx_preflight.checks.overflows import check_overflows
from onnx_preflight.checks.portability import check_target
from onnx_preflight.dims import DimSpecs, effective_dims
from onnx_preflight.errors import InputError
from onnx_preflight.targets import target_named


def check(
    model: ModelSource,
    *,
    dims: DimSpecs = None,
    int32: bool = False,
    ignore: Iterable[str] = (),
    target: str | None = None,
    strict: bool = False,
) -> CheckReport:
    """Find what will break in a model, without changing or running it.

    Args:
        model: A path, an `ir.Model` or a `ModelProto`.
        dims: The sizes that the model will meet. The default is the ranges stored in it.
        int32: Also report what overflows on runtimes that narrow int64 to int32.
        ignore: Kinds of finding to leave out.
        target: A runtime, such as `openvino`: also report what will fail or be wrong there.
        strict: Let warnings fail the check too, as `CheckReport.ok` tells.
    """
    ignored = {ignore} if isinstance(ignore, str) else set(ignore)
    if unknown := sorted(ignored - KINDS.keys()):
        choices = ", ".join(KINDS)
        raise InputError(f"there is no kind of finding {unknown[0]}; choose from {choices}")
    runtime = None if target is None else target_named(target)
    model = as_model(model)
    ranges, facts = effective_dims(model, dims), analyze(model)
    # What is stored is judged at every size; what is computed, at the sizes that the user means.
    report = CheckReport([*sentinel_slices(facts), *poisoned_annotations(facts)], strict=strict)
    report.findings += cast_weights(model, facts)
    within = Analysis(model, ranges) if ranges else facts
    if runtime is not None:
        check_target(model, within, runtime, report)
        int32 = int32 or runtime.int32
    check_overflows(within, ranges, report, int32=int32)
    check_conflicts(within, ranges, report)
    report.findings = _by_kind(report.findings, ignored)
    report.unproven = _by_kind(report.unproven, ignored)
    report.warnings = _by_kind(report.warnings, ignored)
    return report


def _by_kind(entries: list[Finding], ignored: set[str]) -> list[Finding]:
    kinds = [kind for kind in KINDS if kind not in ignored]
    return [entry for kind in kinds for entry in entries if entry.kind == kind]
