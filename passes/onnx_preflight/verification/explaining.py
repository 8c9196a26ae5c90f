"""From failing trials to one difference: the smallest sizes, the node, and jump or rounding."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

import onnx_ir as ir

from onnx_preflight.dims import DimRange
from onnx_preflight.graph import label
from onnx_preflight.runtime import RunError
from onnx_preflight.verification.comparing import Grade
from onnx_preflight.verification.locating import Location, Locator
from onnx_preflight.verification.report import Cause, Difference, Verification
from onnx_preflight.verification.trials import Bench, Trial

_SHRINK_SECONDS = 3.0
_TRACE_SECONDS = 12.0  # after this, no further trial is searched for a jump
_MOST_TRACES = 12
_AMPLIFIED = (
    "B rounds differently, and A amplifies rounding past the tolerance even by itself. Tracing "
    "finds no jump, but the outputs cannot confirm it"
)
_UNTRACED = "the outputs differ by what may be amplified rounding, and tracing cannot tell"
_ADVICE = "; give --rtol and --atol if you know what difference is acceptable"


def explain(bench: Bench, ranges: Mapping[str, DimRange], report: Verification) -> None:
    """Set the verdict and the difference, given that some trials fail."""
    if (bench.a.unseeded or bench.b.unseeded) and not bench.failing()[0].failure:
        raise RunError(
            "the random ops in the .ort file cannot be seeded like those of the other model; "
            "verify the .onnx file that it was made from"
        )
    failing = bench.failing()
    trial, location = _examine(bench, [_shrunk(bench, failing[0], ranges), *_varied(failing)])
    difference = trial_difference(bench, trial)
    if location and (node := location.value.producer()):
        difference.node, difference.op_type = label(node), node.op_type
        difference.value, difference.detail = location.value.name, location.detail
        difference.cause = location.cause
    report.verdict, report.first_difference = "different", difference
    if bench.exact or bench.tolerance.given or trial.failure:
        return
    near = failing[0].gap.grade == Grade.NEAR
    noisy = any(t.noise and t.noise.grade > Grade.CLOSE for t in bench.trials)
    like_noise = noisy and failing[0].gap.error < 10 * (report.noise or 0)
    if difference.cause == "rounding" and near:
        report.verdict, report.first_difference = "close", None
        report.notes.append(
            "the outputs are a little past the tolerance; tracing finds only rounding"
        )
    elif difference.cause == "rounding" and noisy:
        report.verdict, report.reason = "unverified", _AMPLIFIED + _ADVICE
    elif difference.cause == "unlocated" and (near or like_noise):
        report.verdict, report.reason = "unverified", _UNTRACED + _ADVICE


def trial_difference(bench: Bench, trial: Trial) -> Difference:
    """A failing trial as seen at the outputs."""
    outputs = bench.a.model.graph.outputs
    output = next((value for value in outputs if value.name == trial.gap.output), outputs[0])
    if trial.failure:
        verb = "does not load" if trial.failure.kind == "load" else "fails where A runs"
        difference = output_difference(output, trial.sample.dims, f"B {verb}: {trial.failure}")
    else:
        message = f"output {output.name} {trial.gap.message}"
        difference = output_difference(output, trial.sample.dims, message)
    difference.inputs, difference.input_file = trial.sample.feed(), trial.sample.origin
    return difference


def output_difference(
    value: ir.Value, dims: dict[str, int], message: str, cause: Cause = "unlocated"
) -> Difference:
    if (node := value.producer()) is None:
        return Difference(None, value.name, dims, message, cause)
    return Difference(label(node), value.name, dims, message, cause, node.op_type)


def _examine(bench: Bench, trials: list[Trial]) -> tuple[Trial, Location | None]:
    """The first trial with a jump. Rounding in one trial must not hide a bug in another."""
    found: list[tuple[Trial, Location | None]] = []
    if not (bench.a.opaque or bench.b.opaque):
        started = bench.runtime.spent
        with contextlib.suppress(RunError, ir.serde.SerdeError):  # B may be too broken to trace
            locator = Locator(bench.a, bench.b, min(map(bench.time_limit, trials)))
            for trial in list(dict.fromkeys(trials))[:_MOST_TRACES]:
                location = locator.locate(trial.sample.feed())
                if location is not None and location.cause != "rounding":
                    return trial, location
                found.append((trial, location))
                if bench.runtime.spent - started > _TRACE_SECONDS:
                    break
    unexplained = [(trial, None) for trial, location in found if location is None]
    unexplained += [(trial, None) for trial in trials if trial.failure]
    return next(iter(unexplained or found), (trials[0], None))


def _varied(failing: list[Trial]) -> list[Trial]:
    """The trials, with those that fail worst compared with A's own noise first."""

    def excess(trial: Trial) -> tuple[bool, bool, float]:
        quiet = trial.noise is not None and trial.noise.grade <= Grade.CLOSE
        return trial.failure is not None, quiet, trial.gap.share

    return sorted(failing, key=excess, reverse=True)


def _shrunk(bench: Bench, trial: Trial, ranges: Mapping[str, DimRange]) -> Trial:
    """A trial that fails as clearly, at sizes as small as we can find."""
    if trial.failure and trial.failure.kind != "rejected":
        return trial
    deadline = bench.runtime.spent + _SHRINK_SECONDS
    tried = {tuple(trial.sample.dims.values())}
    while (resized := trial.sample.resized) and bench.runtime.spent < deadline:
        accepted, halfway = [], (bench.runtime.spent + deadline) / 2
        for sizes in _smaller(trial.sample.dims, ranges):
            if tuple(sizes.values()) not in tried and bench.runtime.spent < halfway:
                tried.add(tuple(sizes.values()))
                with contextlib.suppress(RunError):
                    accepted.append(bench.run_original(resized(sizes)))
        worse = [t for t in bench.compare(accepted) if t.gap.grade >= trial.gap.grade]
        smallest = next(filter(bench.repeats, worse), None)
        for other in accepted:
            if other is not smallest:
                other.file.unlink()
        if smallest is None:
            break
        trial = smallest
    return trial


def _smaller(sizes: dict[str, int], ranges: Mapping[str, DimRange]) -> Iterator[dict[str, int]]:
    """Smaller sizes for each dim, and for all dims of one size together."""
    groups = [[name] for name in list(sizes)[:8]]
    groups += [[name for name in sizes if sizes[name] == size] for size in set(sizes.values())]
    for group in groups:
        size, low = sizes[group[0]], max(1, *(ranges.get(n, DimRange()).low for n in group))
        steps = [size - (size - low >> shift) for shift in range(size.bit_length())]
        steps += [size - 2**shift for shift in range(size.bit_length())]
        for smaller in sorted({*steps, *range(low, low + 4)}):
            if low <= smaller < size:
                yield sizes | dict.fromkeys(group, smaller)
