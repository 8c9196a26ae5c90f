"""Run two models on the same inputs, one model at a time, and reach a verdict."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.analysis import ModelSource
from onnx_preflight.dims import (
    PINS_KEY,
    DimRange,
    DimSpecs,
    effective_dims,
    input_axes,
    resolve_dims,
    stored_dims,
)
from onnx_preflight.errors import InputError
from onnx_preflight.runtime import Libraries, RunError, Runtime
from onnx_preflight.verification.branches import branches_not_run
from onnx_preflight.verification.comparing import Grade, interface_difference
from onnx_preflight.verification.explaining import explain, output_difference, trial_difference
from onnx_preflight.verification.generating import Generator
from onnx_preflight.verification.geometry import Geometry
from onnx_preflight.verification.optimized import check_optimized, measure_noise
from onnx_preflight.verification.options import VerifyOptions
from onnx_preflight.verification.report import Difference, Verification, show_sizes
from onnx_preflight.verification.samples import Inputs, Sample, read_samples
from onnx_preflight.verification.searching import Search
from onnx_preflight.verification.seeding import seed_alike
from onnx_preflight.verification.subjects import Subject
from onnx_preflight.verification.trials import Bench

_LIMIT_FLAGS = {"time": "raise --time-limit", "memory": "raise --memory-limit"}


def verify(
    a: ModelSource,
    b: ModelSource,
    *,
    dims: DimSpecs = None,
    inputs: Inputs = None,
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
    exact: bool = False,
    provider: str | None = None,
    custom_ops: Libraries = None,
    time_limit: float | None = None,
    memory_limit: int | str | None = None,
) -> Verification:
    """Compare model B with the original A under ONNX Runtime, wherever A runs.

    Args:
        a: A path, an `ir.Model` or a `ModelProto`.
        b: Likewise. If it fixes dims that A leaves open, pin them in `dims`.
        dims: Pins and ranges for generated inputs, as `["N=1..512"]` or `{"N": (1, 512)}`.
        inputs: Samples to run in place of generated ones: .npz files, folders of them,
            `test_data_set_*` folders, or dicts of arrays.
        rtol: With `atol`, `close` means `|a - b| <= atol + rtol * |a|`. Both default by dtype.
        atol: See `rtol`.
        seed: Decides the generated values and the seeds of random ops.
        exact: Call any change of bits `different`.
        provider: An execution provider, such as `CUDA`. The default is the CPU.
        custom_ops: Paths of custom-op libraries.
        time_limit: Seconds for one run.
        memory_limit: Bytes for the worker process, or text such as `4GiB`.

    Raises:
        InputError: A model, sample or argument cannot be used. A verdict is never an exception.
    """
    options = VerifyOptions(
        dims=dims,
        inputs=inputs,
        rtol=rtol,
        atol=atol,
        seed=seed,
        exact=exact,
        provider=provider,
        custom_ops=custom_ops,
        time_limit=time_limit,
        memory_limit=memory_limit,
    )
    return verify_with(a, b, options)


def verify_with(a: ModelSource, b: ModelSource, options: VerifyOptions) -> Verification:
    """`verify`, with its keywords in one object."""
    settings, tolerance = options.settings, options.tolerance
    report = Verification(exact=options.exact, seed=options.seed)
    with Runtime(settings) as runtime:
        bench = Bench(Subject(a, runtime), Subject(b, runtime), tolerance, options.exact)
        try:
            _judge(bench, options.dims, options.inputs, report)
        except RunError as error:
            report.verdict, report.reason = "unverified", _advice(error)
    return report


def _judge(bench: Bench, dims: DimSpecs, inputs: Inputs, report: Verification) -> None:
    """Fill in the report. A RunError says why there can be no verdict."""
    a, b = bench.a, bench.b
    ranges = stored_dims(b.model) | effective_dims(a.model, dims)
    # A dim that B fixes unasked is a bug like any other. PinDimsPass says which it was asked for.
    fixed, asked = _fixed_dims(a.model, b.model), set(b.model.meta.get(PINS_KEY, {}))
    ranges |= resolve_dims(a.model, {name: fixed[name] for name in fixed.keys() & asked})
    samples = read_samples(inputs, a.model)
    if mismatch := interface_difference(a.model, b.model):
        report.verdict = "different"
        report.first_difference = output_difference(mismatch[0], {}, mismatch[1], "interface")
        return

    pairings = seed_alike(a, b, a.runtime.settings.seed)
    next(pairings)
    bench.open_original()
    if a.bare:
        report.notes.append("A ran without its stored shapes, with which it does not load")
    geometry = Geometry(a.model)
    if samples:
        _run_samples(bench, samples, ranges, report)
    else:
        generator = Generator(geometry, a.runtime.settings.seed)
        search = Search(generator, geometry, ranges, a.runtime, bench.record)
        search.explore(Geometry(b.model))
        report.notes += search.notes
        if not bench.trials:
            raise _nothing_ran("any generated input", search.error)
    report.rejected = bench.rejected

    bench.compare_all(pairings)
    if bench.failing():
        report.notes += bench.drop_unrepeatable()
    _count(bench, report)
    if any(trial.gap.grade > Grade.SAME and not trial.failure for trial in bench.trials):
        report.noise = measure_noise(bench)
    report.verdict = "close" if any(t.gap.grade for t in bench.trials) else "identical"
    if narrowed := _narrowed(bench, fixed):
        report.verdict, report.first_difference = "different", narrowed
    elif bench.failing():
        explain(bench, ranges, report)
    if report.ok:
        _require_content(bench, report, bench.exact and geometry.always_empty())
        check_optimized(bench, report)
    try:
        report.branches_not_run = branches_not_run(a, [trial.sample for trial in bench.trials])
    except RunError as error:
        report.notes.append(f"could not tell which If branches ran: {error}")


def _fixed_dims(a: ir.Model, b: ir.Model) -> dict[str, int]:
    """The dims that A leaves open and B fixes."""
    theirs = {value.name: input_axes(value) for value in b.graph.inputs}
    return {
        ours: size
        for value in a.graph.inputs
        if not value.is_initializer()
        for ours, size in zip(input_axes(value) or (), theirs.get(value.name) or ())
        if isinstance(ours, str) and isinstance(size, int)
    }


def _narrowed(bench: Bench, fixed: dict[str, int]) -> Difference | None:
    """The difference, if B rejects an input for having a size that it has fixed."""
    for trial in bench.failing():
        if trial.failure and any(trial.sample.dims.get(n, s) != s for n, s in fixed.items()):
            difference = trial_difference(bench, trial)
            flags = " ".join(f"--dim {name}={size}" for name, size in fixed.items())
            difference.cause = "interface"
            difference.message = (
                f"B fixes {show_sizes(fixed)} (give {flags} if that is meant), "
                "and so rejects an input that A accepts"
            )
            return difference
    return None


def _run_samples(
    bench: Bench, samples: list[Sample], ranges: dict[str, DimRange], report: Verification
) -> None:
    pins = {name: bounds.low for name, bounds in ranges.items() if bounds.pinned}
    fitting = [s for s in samples if all(s.dims.get(n, size) == size for n, size in pins.items())]
    if not fitting:
        raise InputError(
            f"no sample has the pinned sizes {show_sizes(pins)}; give one, or drop --inputs"
        )
    if skipped := len(samples) - len(fitting):
        report.notes.append(f"skipped {skipped} of the samples for not having {show_sizes(pins)}")
    first = None
    for sample in fitting:
        try:
            bench.record(sample, None)
        except RunError as error:
            first = first or error
            report.notes.append(f"A does not run on {sample.origin}: {error}")
    if not bench.trials:
        report.notes.clear()
        raise _nothing_ran("any of the given inputs", first)


def _nothing_ran(what: str, error: RunError | None) -> RunError:
    assert error is not None
    advice = "give a valid sample with --inputs, or valid sizes with --dim"
    message = f"A did not run on {what}. The runtime says: {error}"
    return RunError(message if error.kind in _LIMIT_FLAGS else f"{message}; {advice}", error.kind)


def _advice(error: RunError) -> str:
    flag = _LIMIT_FLAGS.get(error.kind)
    return f"{error}; {flag}, or give smaller inputs with --dim or --inputs" if flag else str(error)


def _count(bench: Bench, report: Verification) -> None:
    report.runs = len(bench.trials)
    sizes = {tuple(trial.sample.dims.values()): trial.sample.dims for trial in bench.trials}
    report.sizes = [sizes[key] for key in sorted(sizes) if key]
    errors = [trial.gap.error for trial in bench.trials if not trial.failure]
    report.max_error = max(errors, default=None)


def _require_content(bench: Bench, report: Verification, empty_by_design: bool) -> None:
    filled = set().union(*(trial.filled for trial in bench.trials))
    if not filled and not empty_by_design:
        raise RunError(
            "every output of A was empty or all NaN in every run, which proves nothing; "
            "give a real sample with --inputs, or other sizes with --dim"
        )
    report.notes += [
        f"output {value.name} was empty or all NaN in every run"
        for value in bench.a.model.graph.outputs
        if value.name not in filled
    ]
