"""`check`: run every check on one analysis."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from onnx_preflight.analysis import (
    MAX_DIM,
    Analysis,
    ModelSource,
    analyze,
    as_model,
    find_sizes,
    first_failure,
)
from onnx_preflight.checks.conflicts import check_conflicts
from onnx_preflight.checks.findings import KINDS, CheckReport, Finding
from onnx_preflight.checks.hazards import cast_weights, poisoned_annotations, sentinel_slices
from onnx_preflight.checks.overflows import check_overflows
from onnx_preflight.checks.portability import check_target
from onnx_preflight.conditions import InputValues, with_values
from onnx_preflight.dims import DimRange, DimSpecs, effective_dims
from onnx_preflight.errors import InputError
from onnx_preflight.folders import checks_folders
from onnx_preflight.graph import label
from onnx_preflight.targets import target_named


@checks_folders
def check(
    model: ModelSource,
    *,
    dims: DimSpecs = None,
    int32: bool = False,
    ignore: Iterable[str] = (),
    target: str | None = None,
    strict: bool = False,
    set: InputValues = None,
) -> CheckReport:
    """Find what will break in a model, without changing or running it.

    Args:
        model: A path, an `ir.Model` or a `ModelProto`. A folder gives a `FolderReport`.
        dims: The sizes that the model will meet. The default is the ranges stored in it.
        set: Values that take the place of inputs, such as `{"sr": 16000}`.
        int32: Also report what overflows on runtimes that narrow int64 to int32.
        ignore: Kinds of finding to leave out.
        target: A runtime, such as `openvino`: also report what will fail or be wrong there.
        strict: Let warnings fail the check too, as `CheckReport.ok` tells.
    """
    ignored = {ignore} if isinstance(ignore, str) else {*ignore}
    if unknown := sorted(ignored - KINDS.keys()):
        choices = ", ".join(KINDS)
        raise InputError(f"there is no kind of finding {unknown[0]}; choose from {choices}")
    runtime = None if target is None else target_named(target)
    model = with_values(as_model(model), set)
    ranges, facts = effective_dims(model, dims), analyze(model)
    # What is stored is judged at every size; what is computed, at the sizes that the user means.
    report = CheckReport([*sentinel_slices(facts), *poisoned_annotations(facts)], strict=strict)
    report.findings += cast_weights(model, facts)
    if set:
        report.findings = _outside_dead_branches(report.findings, facts)
    within = Analysis(model, ranges) if ranges else facts
    if runtime is not None:
        check_target(model, within, runtime, report)
        int32 = int32 or runtime.int32
    within = _as_named(within, ranges)
    check_overflows(within, ranges, report, int32=int32)
    check_conflicts(within, ranges, report)
    report.findings = _by_kind(report.findings, ignored)
    report.unproven = _by_kind(report.unproven, ignored)
    report.warnings = _by_kind(report.warnings, ignored)
    return report


def _outside_dead_branches(findings: list[Finding], facts: Analysis) -> list[Finding]:
    """What is stored in a branch that is never taken goes with `rewrite --set`."""
    live = {label(node) for graph in filter(facts.may_run, facts.graphs()) for node in graph}
    dead = {label(node) for graph in facts.graphs() for node in graph} - live
    return [finding for finding in findings if finding.node not in dead]


def _as_named(facts: Analysis, ranges: Mapping[str, DimRange]) -> Analysis:
    """The facts for a caller who keeps to the names of the dims, if the model can run so."""
    named = facts.as_declared(apart=ranges)
    if named is facts:
        return facts
    wanted = dict.fromkeys(named.input_dims, 4)
    free = {name: range(2, MAX_DIM) for name in wanted}
    can_run = find_sizes(named.requirements, wanted, free) is not None
    return named if can_run and not first_failure(named) else facts


def _by_kind(entries: list[Finding], ignored: set[str]) -> list[Finding]:
    kinds = [kind for kind in KINDS if kind not in ignored]
    return [entry for kind in kinds for entry in entries if entry.kind == kind]
