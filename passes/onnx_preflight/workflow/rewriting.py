"""`rewrite`, and the order of its steps."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import onnx_ir as ir

from onnx_preflight import storage
from onnx_preflight.conditions import Condition, InputValues
from onnx_preflight.copies import independent_copy
from onnx_preflight.dims import (
    DimRange,
    DimSpecs,
    dim_labels,
    dim_names,
    parse_dims,
    resolve_dims,
    store_dims,
)
from onnx_preflight.errors import InputError
from onnx_preflight.folders import rewrites_folders
from onnx_preflight.graph import all_graphs
from onnx_preflight.memory import peaks_if_bounded
from onnx_preflight.presets import Weights, pipeline
from onnx_preflight.remarks import Remark, collect_remarks
from onnx_preflight.runtime import Libraries, Settings
from onnx_preflight.targets import Target, target_named
from onnx_preflight.units import parse_bytes
from onnx_preflight.value_ranges import RangeSpecs, resolve_value_ranges
from onnx_preflight.workflow.report import RewriteReport

# Verification is imported on use, so that `--no-verify` starts sooner.
if TYPE_CHECKING:
    from onnx_preflight.verification import Inputs, Verifier, VerifyOptions

# The step, and for "writing" the bytes done and their total.
Progress = Callable[[str, int, int], None]


@rewrites_folders
def rewrite(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    passes: Iterable[str] | None = None,
    skip: Iterable[str] = (),
    weights: str | None = None,
    single_file: bool = False,
    external_data: bool = False,
    data_file: str | None = None,
    shard_size: int | str | None = None,
    dims: DimSpecs = None,
    inputs: Inputs = None,
    range: RangeSpecs = None,
    verify: bool = True,
    progress: Progress | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    exact: bool = True,
    seed: int = 0,
    provider: str | None = None,
    custom_ops: Libraries = None,
    time_limit: float | None = None,
    memory_limit: int | str | None = None,
    prove_only: bool = False,
    target: str | None = None,
    set: InputValues = None,
    freeze_defaults: bool = False,
    outputs: Iterable[str] | None = None,
    strip: bool = False,
    fold_floats: bool = False,
    max_growth: int | str | None = None,
    merge_tied: bool = False,
    budget: int | str | None = None,
) -> RewriteReport:
    """Rewrite a model file, and write the result only if it gives the same bits.

    Args:
        source: A binary or text model. A folder gives a `FolderReport`, with each model's error.
        output: Where the result goes. It may be `source`, or end in `.ort`.
        passes: The passes to run, by name, in place of the default ones.
        skip: Passes to leave out.
        weights: `precast`, `prepacked`, `lazy` or `keep`. By default `precast`, or what a
            budget needs.
        single_file: Keep all weights in the model file.
        external_data: As in `save`, like `data_file` and `shard_size`.
        dims: Pins, which fix a dim, and ranges, which are stored and guide verification.
        inputs: Samples to verify on, in place of generated ones.
        range: Bounds for the values of generated inputs, as in `verify`. The result is the same.
        verify: Whether to compare the two under ONNX Runtime before publishing.
        progress: Called with the name of the step, the bytes written and their total.
        rtol: As in `verify`, like `atol`, `seed`, `provider`, `time_limit` and `memory_limit`.
        exact: Refuse any change of bits. Without it, a result that is `close` is written too.
        prove_only: Verify by proof alone, and run nothing.
        custom_ops: Paths of custom-op libraries, for verifying and for `.ort` and `prepacked`.
        target: A runtime, such as `tract`. Its hazards are mended. No finding for it may be
            left, and if it is installed the result must also be right there.
        set: As in `pipeline`, like `freeze_defaults`, `outputs` and `strip`. The result is
            verified against the original under the same condition.
        fold_floats: As in `pipeline`, like `max_growth` and `merge_tied`.
        budget: Bytes, or text such as `700MiB`, that the result's peak under ONNX Runtime must stay
            within at the pins and upper bounds.

    Raises:
        InputError: A file or an argument cannot be used.
        BudgetError: The model cannot be made to fit, and nothing was written.
        VerificationError: The results differ or could not be compared, and nothing was written.
            Its `rewrite_report` has the remarks.
    """
    if prove_only and not verify:
        raise InputError("--prove-only verifies, and --no-verify does not; drop one of them")
    notify = progress or _ignore_progress
    strategy = Weights.named(weights or "precast")
    budget_bytes = None if budget is None else parse_bytes(budget, "a budget")
    condition = Condition.parse(set, freeze_defaults, outputs)
    runtime = None if target is None else target_named(target)
    layout = storage.OutputLayout(
        path=output,
        single_file=single_file or (runtime is not None and runtime.single_file),
        external_data=external_data,
        data_file=data_file,
        shard_size=shard_size,
        prepacked=strategy is Weights.PREPACKED,
        custom_ops=custom_ops,
    )
    storage.check_not_a_sample(output, inputs)
    if runtime is not None and (layout.prepacked or Path(output).suffix.lower() == ".ort"):
        runtime.check_takes_saved_session()

    notify("loading", 0, 0)
    model, size = storage.load_with_size(source)
    value_ranges = resolve_value_ranges(model, range)
    given, of_data = parse_dims(dims), []
    if budget is not None:
        from onnx_preflight.budget import Limits, data_bounds, fit
        from onnx_preflight.pieces import without_pieces

        of_data = data_bounds(model, given)
    ranges = resolve_dims(model, [spec for spec in given if spec not in of_data])
    pipeline_for = partial(
        pipeline,
        passes=passes,
        skip=skip,
        dims=ranges,
        target=target,
        set=condition.values,
        freeze_defaults=freeze_defaults,
        outputs=condition.outputs,
        strip=strip,
        fold_floats=fold_floats,
        max_growth=max_growth,
        merge_tied=merge_tied,
    )

    def rewritten(bounds: dict[str, DimRange], *, keeps_casts: bool) -> ir.Model:
        # The pieces of an earlier budget are undone first, since the passes change their form.
        again = storage.load(source)
        store_dims(again := without_pieces(again) or again, bounds)
        chosen = Weights.KEEP if keeps_casts else strategy
        return pipeline_for(dims=bounds, weights=chosen.value)(again).model

    manager = pipeline_for(weights=strategy.value)
    report = RewriteReport(
        weights=strategy.value,
        passes=_pass_names(manager),
        nodes_before=_count_nodes(model),
        bytes_before=size,
    )

    with collect_remarks() as remarks, ExitStack() as workers:
        report.remarks = remarks
        if verify:
            from onnx_preflight.verification import VerifyOptions
            from onnx_preflight.workflow.release_gate import raise_unless_verified, verify_in_target

            options = VerifyOptions(
                dims=ranges,
                condition=condition,
                inputs=inputs,
                range=range,
                rtol=rtol,
                atol=atol,
                exact=exact,
                seed=seed,
                provider=provider,
                custom_ops=custom_ops,
                time_limit=time_limit,
                memory_limit=memory_limit,
                prove_only=prove_only,
            )
            verifier = workers.enter_context(_verifier(source, options, model, size))
            verifier.run_a_ahead()
        notify("rewriting", 0, 0)
        report.memory_before = _estimated_peak(model, [*ranges.items(), *of_data])
        store_dims(model, ranges)
        model = manager(model).model
        if budget_bytes is not None:
            notify("fitting the budget", 0, 0)
            may_be_lazy = _has_cast_weights(remarks) and weights in (None, Weights.LAZY.value)
            settings = Settings(provider, custom_ops, time_limit, memory_limit, seed)
            limits = Limits(
                budget_bytes,
                ranges,
                of_data,
                settings,
                runtime,
                rewritten,
                may_be_lazy,
                value_ranges,
            )
            fitted, report.budget = fit(model, layout, limits)
            model, layout = fitted.model, fitted.layout
            _note_budget(report, is_lazy=fitted.is_lazy)
        _note_result(report, model, ranges, runtime)

        with storage.staged(model, layout, partial(notify, "writing")) as staged:
            _note_files(report, model, staged)
            if verify:
                notify("verifying", 0, 0)
                with workers:
                    report.verification = verifier.verify(staged.path)
                raise_unless_verified(source, manager, report, options)
                if runtime is not None:
                    verify_in_target(source, staged.path, runtime, report, options)
            notify("publishing", 0, 0)
            report.files = staged.publish()
    if runtime is not None and runtime.data_files_line is not None and report.files[1:]:
        report.data_files_line = runtime.data_files_line([file.name for file in report.files[1:]])
    return report


def _verifier(
    source: str | os.PathLike[str], options: VerifyOptions, model: ir.Model, size: int
) -> Verifier:
    """One that has a copy of the model as it was loaded, and so need not read the file again."""
    from onnx_preflight.verification import Verifier

    try:
        copy = independent_copy(model)
    except RuntimeError:  # a graph that reads an undefined value cannot be copied
        return Verifier(source, options)
    return Verifier(source, options, (copy, size))


def _note_result(
    report: RewriteReport, model: ir.Model, ranges: dict[str, DimRange], target: Target | None
) -> None:
    report.nodes_after = _count_nodes(model)
    if any(bounds.pinned for bounds in ranges.values()):
        report.open_dims, report.dim_labels = dim_names(model), dim_labels(model)
    if target is not None:
        from onnx_preflight.checks import target_findings

        report.findings = target_findings(model, target)


def _note_files(report: RewriteReport, model: ir.Model, staged: storage.StagedModel) -> None:
    report.bytes_after = staged.size
    report.files_before = staged.files_before
    report.packed_for = staged.packed_for
    if report.budget is not None:
        report.memory_after = report.budget.after.peak_bytes
    elif report.memory_before is not None or report.open_dims == []:
        # Where the weights lie decides what the load copies. A .ort file holds them all.
        is_ort = storage.OutputFormat.of(staged.path) is storage.OutputFormat.ORT
        report.memory_after = _estimated_peak(model if is_ort else storage.load(staged.path))


def _has_cast_weights(remarks: list[Remark]) -> bool:
    return any(r.applied and r.pass_name in ("precast-weights", "lazy-weights") for r in remarks)


def _note_budget(report: RewriteReport, *, is_lazy: bool) -> None:
    """Add the steps to the remarks, and drop the remarks that they have made untrue."""
    assert report.budget is not None
    steps = report.budget.steps
    outdated = {step.pass_name for step in steps} | ({"precast-weights"} if is_lazy else set())
    kept = [remark for remark in report.remarks if remark.pass_name not in outdated]
    report.remarks[:] = [*kept, *steps]
    if is_lazy:
        report.weights = Weights.LAZY.value


def _estimated_peak(model: ir.Model, dims: DimSpecs = None) -> int | None:
    peaks = peaks_if_bounded(model, dims)
    return peaks.ort_peak_bytes if peaks and peaks.complete else None


def _pass_names(manager: ir.passes.PassManager) -> list[str]:
    """Each name once, in order. A pass that is not ours goes by its class."""
    names = [getattr(step, "name", type(step).__name__) for step in manager.passes]
    return list(dict.fromkeys(names))


def _count_nodes(model: ir.Model) -> int:
    return sum(len(graph) for graph in all_graphs(model))


def _ignore_progress(step: str, done: int, total: int) -> None:
    pass
