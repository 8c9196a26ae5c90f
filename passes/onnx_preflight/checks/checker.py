"""`check`: run every check on one analysis."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from onnx_preflight.analysis import MAX_DIM, Analysis, ModelSource, analyze, first_failure
from onnx_preflight.checks.batches import mixed_batches
from onnx_preflight.checks.findings import (
    KINDS,
    MODEL,
    CheckReport,
    Entry,
    Finding,
    Kind,
    Section,
    grouped,
    in_section,
    unproven,
)
from onnx_preflight.checks.float16 import float16_hazards
from onnx_preflight.checks.hazards import cast_weights, poisoned_annotations, sentinel_slices
from onnx_preflight.checks.loading import load_errors, load_settings
from onnx_preflight.checks.memory import memory_warnings
from onnx_preflight.checks.node_list import read_in_order
from onnx_preflight.checks.overflows import integer_overflows
from onnx_preflight.checks.packaging import (
    duplicate_weights,
    shared_dim_names,
    source_paths,
    weights_as_inputs,
)
from onnx_preflight.checks.portability import target_hazards
from onnx_preflight.checks.releases import oldest_runtime
from onnx_preflight.checks.saturation import saturating_products
from onnx_preflight.checks.sizes import contract_of, run_samples, size_conflicts, split_off_fixed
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
from onnx_preflight.memory import Peaks, peaks_if_bounded
from onnx_preflight.runtime import Libraries, Runtime
from onnx_preflight.sizes import find_sizes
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
    custom_ops: Libraries = None,
    set: InputValues = None,
) -> CheckReport:
    """Find what will break in a model, and the sizes at which it works.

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
    model, listing_faults = read_in_order(model)
    dims, on_fixed_axes = split_off_fixed(model, parse_dims(dims))
    model = with_values(model, set)
    tries_loading = not ignored.issuperset((Kind.LOAD.key, Kind.SPEC.key))
    with Runtime(load_settings(model, custom_ops)) as worker:
        if tries_loading:
            worker.start_worker()  # it starts while the analysis runs
        facts = analyze(model)
        ranges = effective_dims(model, dims)
        within = Analysis(model, ranges) if ranges else facts
        named = _with_equal_names(within, ranges)
        entries = [] if runtime is None else list(target_hazards(model, within, runtime))
        entries += integer_overflows(named, ranges, int32=int32 or bool(runtime and runtime.int32))
        entries += float16_hazards(model, named)
        entries += mixed_batches(model, named)
        promised = _promised(model, dims)
        entries += size_conflicts(model, named, promised)
        contract = _contract(model, named, ranges)
        memory = None if Kind.MEMORY.key in ignored else peaks_if_bounded(model, dims)
        load_entries, refused = (
            load_errors(model, facts, worker, runtime) if tries_loading else ([], [])
        )
    settings = worker.settings if tries_loading and not refused else None
    sampled = run_samples(model, named, promised, entries, settings)
    entries += sampled.entries
    hazards = [
        *sentinel_slices(facts),
        *poisoned_annotations(facts, refused),
        *cast_weights(model, facts),
    ]
    entries += _outside_dead_branches(hazards, facts) if set else hazards
    entries += [*listing_faults, *load_entries, *memory_warnings(model, dims, memory)]
    entries += [*on_fixed_axes, *_unread_ranges(model)]
    entries += _packaging(model, facts, ignored)
    report = _report(model, dims, entries, contract, memory, ignored, strict=strict)
    is_refused = any(found.kind == Kind.LOAD.key for found in report.findings)
    oldest = oldest_runtime(model, facts, is_refused=is_refused)
    return replace(report, oldest_runtime=oldest, ran_at=sampled.ran)


def _report(
    model: ir.Model,
    dims: DimSpecs,
    entries: Sequence[Entry],
    contract: Sequence[str],
    memory: Peaks | None,
    ignored: set[str],
    *,
    strict: bool,
) -> CheckReport:
    """Sort the entries by kind, merge repeats, and replace dim names that an exporter made up."""
    contract_labels = dim_labels(model)
    labels = contract_labels | dim_labels(model, apart=effective_dims(model, dims))
    kinds = [kind.key for kind in Kind if kind.key not in ignored]

    def listed(section: Section) -> list[Finding]:
        found = in_section(entries, section)
        found = [each for kind in kinds for each in found if each.kind == kind]
        if section is not Section.FINDINGS:
            found = grouped(found, ignore_numbering=section is Section.UNPROVEN)
        return [_labelled(each, labels) for each in found]

    return CheckReport(
        findings=listed(Section.FINDINGS),
        unproven=listed(Section.UNPROVEN),
        requirements=listed(Section.REQUIREMENTS),
        warnings=listed(Section.WARNINGS),
        strict=strict,
        contract=[with_labels(line, contract_labels) for line in contract],
        memory=memory,
    )


def _labelled(found: Finding, labels: Mapping[str, str]) -> Finding:
    if found.kind in (Kind.SHARED_DIM_NAME.key, Kind.POISONED_SHAPE.key):
        return found  # these are about the names as the file has them
    message, fix = with_labels(found.message, labels), with_labels(found.fix, labels)
    return replace(found, message=message, fix=fix)


def _packaging(model: ir.Model, facts: Analysis, ignored: set[str]) -> Iterator[Entry]:
    yield from shared_dim_names(model, facts.with_declared_ranks())
    yield from weights_as_inputs(model)
    yield from source_paths(model)
    # These two read weights.
    if Kind.INT8_SATURATION.key not in ignored:
        yield from saturating_products(facts)
    if Kind.DUPLICATE_WEIGHTS.key not in ignored:
        yield from duplicate_weights(model)


def _promised(model: ir.Model, dims: DimSpecs) -> dict[str, DimRange]:
    """The ranges in which the model must work. PyTorch's default, "3 or more", is not one."""
    given = resolve_dims(model, dims)
    ranges = effective_dims(model, dims)
    return {name: r for name, r in ranges.items() if name in given or r.high is not None}


def _unread_ranges(model: ir.Model) -> Iterator[Entry]:
    if text := unread_ranges(model):
        message = f"PyTorch's ranges {text} match no input dims, and are not used"
        yield unproven(MODEL, Kind.SIZE_CONFLICT, message, "Give --dim.")


def _contract(model: ir.Model, named: Analysis, ranges: Mapping[str, DimRange]) -> list[str]:
    """The contract does not depend on ranges, only on the relations given between dims."""
    relations = {name: DimRange(equals=r.equals) for name, r in ranges.items() if r.equals}
    if relations != ranges:
        facts = Analysis(model, relations) if relations else analyze(model)
        named = _with_equal_names(facts, relations)
    return contract_of(model, named)


def _outside_dead_branches(entries: list[Entry], facts: Analysis) -> list[Entry]:
    """Leave out the branches that are never taken, since `rewrite --set` removes them."""
    live = set(map(label, facts.running_nodes()))
    dead = {label(node) for graph in facts.graphs() for node in graph} - live
    return [entry for entry in entries if entry.finding.node not in dead]


def _with_equal_names(facts: Analysis, ranges: Mapping[str, DimRange]) -> Analysis:
    """The facts if axes with the same name have the same size, unless the model then fails."""
    named = facts.for_report(apart=ranges)
    if named.input_axes == facts.input_axes and not facts.expression_names:
        return named
    wanted = dict.fromkeys(named.input_dims, 4)
    free = {name: range(2, MAX_DIM) for name in wanted}
    can_run = find_sizes(named.requirements, wanted, free) is not None
    return named if can_run and not first_failure(named) else facts.for_report(equal_names=False)
