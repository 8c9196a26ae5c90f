"""Runs with the runtime's default optimizations: A's own noise, and whether B survives them."""

from __future__ import annotations

from onnx_preflight.runtime import FailureKind, Mode, RunError
from onnx_preflight.verification.compare import Gap, Grade
from onnx_preflight.verification.diagnose.divergence import trial_difference
from onnx_preflight.verification.report import Cause, Difference, Verification
from onnx_preflight.verification.runs import Comparison, ModelUnderTest, Trial, affordable

_Outcome = Gap | RunError

_SECONDS = 1.5  # as estimated
_PROVEN_SECONDS = 0.25  # a proof has been through the annotations, which these runs are to test
_MOST_RUNS = 64
_MOST_LOADS = 2  # a model with random ops is loaded for each run
_GROSS = 0.05  # of the largest output: more than a fused kernel's rounding does to a steady model


def measure_noise(comparison: Comparison) -> float | None:
    """The largest difference between A with optimization on and off, where B differs most."""
    trials = sorted(comparison.trials, key=lambda t: (t.failure is not None, -t.gap.error))
    errors = []
    for trial, outcome in _run_optimized(
        comparison, comparison.a, _affordable(comparison, trials, _SECONDS)
    ).items():
        if isinstance(outcome, Gap):
            trial.noise = outcome
            errors.append(outcome.error)
    return max(errors, default=None)


def check_optimized(
    comparison: Comparison, report: Verification, *, proven: bool
) -> Difference | None:
    """How optimizations break B where they leave A alone. The report gets the runs and noise."""
    trials = _choose_trials(comparison, _PROVEN_SECONDS if proven else _SECONDS)
    of_b = _run_optimized(comparison, comparison.b, trials)
    if error := _shipped_file_error(comparison):
        of_b[trials[0]] = error
    report.optimized_runs = sum(isinstance(outcome, Gap) for outcome in of_b.values())
    suspects = [trial for trial, outcome in of_b.items() if _is_broken(outcome)]
    if not suspects:
        return None

    of_a = _run_optimized(comparison, comparison.a, trials)
    noise = [outcome for outcome in of_a.values() if isinstance(outcome, Gap)]
    if not noise:
        report.noise = None
        report.notes.append(f"neither model runs with default optimizations: {of_a[trials[0]]}")
        return None
    report.noise = max(report.noise or 0.0, *(gap.error for gap in noise))
    a_is_steady = all(gap.grade <= Grade.CLOSE for gap in noise)
    for trial in sorted(suspects, key=lambda trial: trial.size):
        a_ran = isinstance(of_a.get(trial), Gap)
        b_failed = isinstance(of_b[trial], RunError)
        if not a_ran or not (b_failed or a_is_steady):
            continue
        # Stray bytes that happened to be alike so far need not be so now.
        if not b_failed and comparison.mask_unwritten([trial]):
            of_b |= _run_optimized(comparison, comparison.b, [trial])
        if _is_broken(of_b[trial]):
            return _difference(comparison, trial, of_b[trial])
    return None


def _difference(comparison: Comparison, trial: Trial, outcome: _Outcome) -> Difference:
    if isinstance(outcome, Gap):
        trial.gap = outcome
    elif outcome.kind.is_limit:
        raise RunError(f"B was stopped with default optimizations: {outcome}", outcome.kind)
    else:
        trial.failure = outcome
    difference = trial_difference(comparison, trial)
    difference.cause = Cause.OPTIMIZATION
    difference.message = f"with ONNX Runtime's default optimizations, {difference.message}"
    return difference


def _is_broken(outcome: _Outcome) -> bool:
    if isinstance(outcome, RunError):
        return True
    return outcome.grade is Grade.APART and outcome.share > _GROSS


def _shipped_file_error(comparison: Comparison) -> RunError | None:
    """If the runs used an edited copy of B, load the file itself, which is what will ship."""
    b = comparison.b
    if b.path is None or b.runs_as_stored(Mode.OPTIMIZED) or comparison.a.path is None:
        return None
    try:
        comparison.runtime.load(b.path, Mode.OPTIMIZED)
    except RunError as error:
        return error
    return None


def _choose_trials(comparison: Comparison, seconds: float) -> list[Trial]:
    """One trial with content, and then the smallest."""
    filled = [trial for trial in comparison.trials if trial.filled]
    by_size = sorted(comparison.trials, key=lambda trial: trial.size)
    chosen = _affordable(comparison, filled[:1] + by_size, seconds)
    return chosen or [comparison.run_a(comparison.trials[0].sample)]


def _affordable(comparison: Comparison, trials: list[Trial], seconds: float) -> list[Trial]:
    standing_alone = [trial for trial in trials if not trial.resumes]
    return affordable(standing_alone, seconds, _MOST_LOADS if comparison.a.stateful else _MOST_RUNS)


def _run_optimized(
    comparison: Comparison, tested: ModelUnderTest, trials: list[Trial]
) -> dict[Trial, _Outcome]:
    outcomes: dict[Trial, _Outcome] = {}
    for trial in trials:
        try:
            outcomes[trial] = comparison.gap(tested, trial, Mode.OPTIMIZED)
        except RunError as error:
            outcomes[trial] = error
            if error.kind is not FailureKind.REJECTED:
                break
    return outcomes
