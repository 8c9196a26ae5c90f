"""`check`: run every check on one analysis."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from onnx_preflight.analysis import MAX_DIM, Analysis, ModelSource, analyze, as_model, first_failure
from onnx_preflight.checks.findings import KINDS, MODEL, CheckReport, Finding, Kind, grouped
from onnx_preflight.checks.float16 import float16_hazards
from onnx_preflight.checks.hazards import cast_weights, poisoned_annotations, sentinel_slices
from onnx_preflight.checks.loading import check_loading, load_settings
from onnx_preflight.checks.memory import check_memory
from onnx_preflight.checks.overflows import check_overflows
from onnx_preflight.checks.packaging import (
    duplicate_weights,
    shared_dim_names,
    source_paths,
    weights_as_inputs,
)
from onnx_preflight.checks.portability import check_target
from onnx_preflight.checks.sizes import check_conflicts, contract_of
from onnx_preflight.conditions import InputValues, with_values
from onnx_preflight.dims import (
    DimRange,
    DimSpecs,
    dim_labels,
    effective_dims,
    parse_dims,
    resolve_dims,
    unread_ranges,
    with_labels,
)
from onnx_preflight.errors import InputError
from onnx_preflight.folders import checks_folders
from onnx_preflight.graph import label
from onnx_preflight.runtime import Libraries, Runtime
from onnx_preflight.sizes import find_sizes
from onnx_preflight.targets import Target, target_named


@checks_folders
def check(
    model: ModelSource,
    *,
    dims: DimSpecs = None,
    int32: bool = False,
    ignore: Iterable[str] = (),
    target: str | None = None,
    strict: bool = False,
    custom_ops: Libraries = None,
    set: InputValues = None,
) -> CheckReport:
    """Find what will break in a model, and the sizes at which it works, without running it.

    Args:
        model: A path, an `ir.Model` or a `ModelProto`. A folder gives a `FolderReport`.
        dims: The sizes that the model will meet. The default is the ranges stored in it.
        set: Values that take the place of inputs, such as `{"sr": 16000}`.
        int32: Also report what overflows on runtimes that narrow int64 to int32.
        ignore: Kinds of finding to leave out.
        target: A runtime, such as `openvino`: also report what will fail or be wrong there.
        strict: Let warnings fail the check too, as `CheckReport.ok` tells.
        custom_ops: Libraries that the model needs in order to load.
    """
    ignored = {ignore} if isinstance(ignore, str) else {*ignore}
    if unknown := sorted(ignored - KINDS.keys()):
        choices = ", ".join(KINDS)
        raise InputError(f"there is no kind of finding {unknown[0]}; choose from {choices}")
    runtime = None if target is None else target_named(target)
    model = with_values(as_model(model), set)
    dims = parse_dims(dims)
    report = CheckReport(strict=strict)
    asks_runtime = not ignored.issuperset((Kind.LOAD.value, Kind.SPEC.value))
    with Runtime(load_settings(model, custom_ops)) as worker:
        if asks_runtime:
            worker.start_worker()
        facts = analyze(model)
        _check_what_is_stored(model, facts, report, ignored)
        if set:
            report.findings = _outside_dead_branches(report.findings, facts)
        _check_what_is_computed(model, facts, dims, runtime, report, int32=int32)
        if Kind.MEMORY.value not in ignored:
            check_memory(model, dims, report)
        if asks_runtime:
            _withdraw_rewrite(report, check_loading(model, facts, worker, report))
    report.findings = _by_kind(report.findings, ignored)
    report.unproven = grouped(_by_kind(report.unproven, ignored), loosely=True)
    report.warnings = grouped(_by_kind(report.warnings, ignored))
    report.requirements = grouped(report.requirements)
    _label_dims(model, dims, report)
    return report


def _label_dims(model: ir.Model, dims: DimSpecs, report: CheckReport) -> None:
    """Call made-up dim names by their input and axis, in all text."""
    labels = dim_labels(model)
    report.contract = [with_labels(line, labels) for line in report.contract]
    labels |= dim_labels(model, apart=effective_dims(model, dims))
    for entries in (report.findings, report.unproven, report.warnings, report.requirements):
        for index, entry in enumerate(entries):
            # These are about the names themselves, as the file has them.
            if entry.kind not in (Kind.SHARED_DIM_NAME.value, Kind.POISONED_SHAPE.value):
                message, fix = with_labels(entry.message, labels), with_labels(entry.fix, labels)
                entries[index] = replace(entry, message=message, fix=fix)


def _check_what_is_stored(
    model: ir.Model, facts: Analysis, report: CheckReport, ignored: set[str]
) -> None:
    """These are judged at every size."""
    report.findings += sentinel_slices(facts)
    report.findings += poisoned_annotations(facts)
    report.findings += cast_weights(model, facts)
    report.warnings += shared_dim_names(model, facts.with_declared_ranks())
    report.warnings += weights_as_inputs(model)
    report.warnings += source_paths(model)
    if Kind.DUPLICATE_WEIGHTS.value not in ignored:  # the one check that reads weights
        report.warnings += duplicate_weights(model)


def _check_what_is_computed(
    model: ir.Model,
    facts: Analysis,
    dims: DimSpecs,
    target: Target | None,
    report: CheckReport,
    *,
    int32: bool,
) -> None:
    """These are judged at the sizes that the user means."""
    specs = parse_dims(dims)
    ranges, given = effective_dims(model, specs), resolve_dims(model, specs)
    within = Analysis(model, ranges) if ranges else facts
    if target is not None:
        check_target(model, within, target, report)
        int32 = int32 or target.int32
    within = _as_named(within, ranges)
    check_overflows(within, ranges, report, int32=int32)
    report.warnings += float16_hazards(model, within)
    # An exporter stores "3 or more" for a dim whose limit nobody gave.
    meant = {name: r for name, r in ranges.items() if name in given or r.high is not None}
    check_conflicts(model, within, meant, report)
    if text := unread_ranges(model):
        message = f"PyTorch's ranges {text} match no input dims, and are not used"
        report.unproven.append(Finding(Kind.SIZE_CONFLICT.value, MODEL, message, "Give --dim."))

    # The contract is the model's own, whatever ranges it is checked in.
    relations = {name: DimRange(equals=r.equals) for name, r in ranges.items() if r.equals}
    if relations != ranges:
        within = _as_named(Analysis(model, relations) if relations else facts, relations)
    report.contract = contract_of(model, within)


def _outside_dead_branches(findings: list[Finding], facts: Analysis) -> list[Finding]:
    """What is stored in a branch that is never taken goes with `rewrite --set`."""
    live = {label(node) for graph in filter(facts.may_run, facts.graphs()) for node in graph}
    dead = {label(node) for graph in facts.graphs() for node in graph} - live
    return [finding for finding in findings if finding.node not in dead]


def _withdraw_rewrite(report: CheckReport, refused: Sequence[ir.Node]) -> None:
    """A true annotation does not mend a node that gets the wrong type."""
    producers = (value.producer() for node in refused for value in node.inputs if value is not None)
    feeding = {label(node) for node in (*refused, *producers) if node is not None}
    for index, finding in enumerate(report.findings):
        if finding.kind == Kind.POISONED_SHAPE.value and finding.node in feeding:
            fix = "Make the node give what it is annotated with; the model does not load as it is."
            report.findings[index] = replace(finding, fix=fix)


def _as_named(facts: Analysis, ranges: Mapping[str, DimRange]) -> Analysis:
    """The facts for a caller who keeps to the names of the dims, if the model can run so."""
    named = facts.as_declared(apart=ranges)
    if named is facts:
        return facts
    wanted = dict.fromkeys(named.input_dims, 4)
    free = {name: range(2, MAX_DIM) for name in wanted}
    can_run = find_sizes(named.requirements, wanted, free) is not None
    return named if can_run and not first_failure(named) else facts.with_declared_ranks()


def _by_kind(entries: list[Finding], ignored: set[str]) -> list[Finding]:
    kinds = [kind for kind in KINDS if kind not in ignored]
    return [entry for kind in kinds for entry in entries if entry.kind == kind]
