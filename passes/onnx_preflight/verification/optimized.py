"""Runs with the runtime's default optimizations: A's own noise, and whether B survives them."""

from __future__ import annotations

from collections.abc import Iterator

from onnx_preflight.runtime import RunError
from onnx_preflight.verification.comparing import Gap, Grade
from onnx_preflight.verification.explaining import trial_difference
from onnx_preflight.verification.report import Verification
from onnx_preflight.verification.subjects import Subject
from onnx_preflight.verification.trials import Bench, Trial

_SECONDS = 1.5
_GROSS = 0.05  # of the largest output: more than a fused kernel's rounding does to a steady model


def measure_noise(bench: Bench) -> float | None:
    """The largest difference between A with optimization on and off, where B differs most."""
    trials = sorted(bench.trials, key=lambda trial: (trial.failure is not None, -trial.gap.error))
    errors = []
    for trial, outcome in _outcomes(bench, bench.a, _affordable(trials)):
        if isinstance(outcome, Gap):
            trial.noise = outcome
            errors.append(outcome.error)
    return max(errors, default=None)


def check_optimized(bench: Bench, report: Verification) -> None:
    """Make the verdict `different` if optimizations break B where they leave A alone."""
    b = bench.b
    filled = [trial for trial in bench.trials if trial.filled]
    trials = _affordable([*filled[:1], *sorted(bench.trials, key=lambda trial: trial.size)])
    trials = trials or [bench.run_original(bench.trials[0].sample)]
    theirs = dict(_outcomes(bench, b, trials))
    if b.path is not None and b.file != b.path and bench.a.path is not None:
        theirs |= _load_failure(bench, trials[0])
    report.optimized_runs = sum(isinstance(outcome, Gap) for outcome in theirs.values())
    suspects = [t for t, outcome in theirs.items() if _broken(outcome)]
    if not suspects:
        return
    ours = dict(_outcomes(bench, bench.a, trials))
    gaps = [outcome for outcome in ours.values() if isinstance(outcome, Gap)]
    report.noise = max([gap.error for gap in gaps] + [report.noise or 0]) if gaps else None
    steady = all(gap.grade <= Grade.CLOSE for gap in gaps)
    for trial in sorted(suspects, key=lambda trial: trial.size):
        outcome, original = theirs[trial], ours.get(trial)
        if not isinstance(original, Gap) or (isinstance(outcome, Gap) and not steady):
            continue
        if isinstance(outcome, Gap):
            trial.gap = outcome
        elif outcome.kind in ("time", "memory"):
            raise RunError(f"B was stopped with default optimizations: {outcome}", outcome.kind)
        else:
            trial.failure = outcome
        report.verdict, report.first_difference = "different", trial_difference(bench, trial)
        report.first_difference.cause = "optimization"
        message = report.first_difference.message
        report.first_difference.message = f"with ONNX Runtime's default optimizations, {message}"
        return
    if not gaps:
        reason = next(iter(ours.values()))
        report.notes.append(f"neither model runs with default optimizations: {reason}")


def _broken(outcome: Gap | RunError) -> bool:
    return isinstance(outcome, RunError) or (
        outcome.grade == Grade.APART and outcome.share > _GROSS
    )


def _load_failure(bench: Bench, trial: Trial) -> dict[Trial, RunError]:
    """The runs used a seeded copy of B, and it is the file itself that will ship."""
    assert bench.b.path is not None
    try:
        bench.runtime.load(bench.b.path, "optimized")
    except RunError as error:
        return {trial: error}
    return {}


def _affordable(trials: list[Trial]) -> list[Trial]:
    trials = [trial for trial in trials if not trial.resumes]
    chosen, spent = dict.fromkeys(trials[:1]), 0.0
    for trial in trials:
        spent += trial.seconds
        if spent < _SECONDS:
            chosen[trial] = None
    return list(chosen)


def _outcomes(
    bench: Bench, subject: Subject, trials: list[Trial]
) -> Iterator[tuple[Trial, Gap | RunError]]:
    started = bench.runtime.spent
    for trial in trials:
        try:
            yield trial, bench.gap(subject, trial, "optimized")
        except RunError as error:
            yield trial, error
            if error.kind != "rejected":
                return
        if bench.runtime.spent - started > 2 * _SECONDS:  # a random model loads for each run
            return
