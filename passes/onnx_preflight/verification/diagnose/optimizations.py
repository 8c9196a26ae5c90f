"""Runs with the runtime's default optimizations: A's own noise, and whether B survives them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from onnx_preflight.runtime import FailureKind, Mode, RunError
from onnx_preflight.verification.compare import Gap, Grade
from onnx_preflight.verification.diagnose.divergence import difference_at_outputs
from onnx_preflight.verification.report import Cause, Difference
from onnx_preflight.verification.runs import Comparison, ModelUnderTest, Outcome, Trial, affordable
from onnx_preflight.verification.verdict import Observations

_SECONDS = 1.5  # as estimated
_PROVEN_SECONDS = 0.25  # these runs test B's annotations, which a proof has already checked
_MOST_RUNS = 64
_MOST_LOADS = 2  # a model with random ops is loaded for each run
_GROSS = 0.05  # of the largest output; the rounding of fused kernels stays below it


def measure_noise(comparison: Comparison) -> dict[Trial, Gap]:
    """The gap between A with optimization on and off, on the trials where B differs most."""
    ranked = sorted(comparison.outcomes, key=lambda o: (o.failure is not None, -o.gap.error))
    trials = _affordable(comparison, [outcome.trial for outcome in ranked], _SECONDS)
    return _gaps(_run_optimized(comparison, comparison.a, trials).values())


def optimized_runs_ahead(comparison: Comparison) -> AbstractContextManager[None]:
    """During the block, a spare worker makes the runs of `with_optimized_runs`.

    For proven models, which get no further trials. A run that fails here is made again there.
    """
    a, b, runtime = comparison.a, comparison.b, comparison.runtime
    # With fp16, the optimized runs need files that have yet to be written.
    if a.rounds_every_op or not b.is_loading_ahead(Mode.OPTIMIZED):
        return nullcontext()
    chosen = _choose_trials(comparison, comparison.in_order_for_b(), _PROVEN_SECONDS)
    return runtime.beside(lambda other: _run_ahead(comparison, a.on(other), b.on(other), chosen))


def _run_ahead(
    comparison: Comparison, a: ModelUnderTest, b: ModelUnderTest, trials: list[Trial]
) -> Iterator[None]:
    """B, and then A if B seems broken. Each step is one run."""
    is_broken = False
    for tested in (b, a):
        for trial in trials:
            outcome = comparison.outcome(tested, trial, Mode.OPTIMIZED)
            if outcome.failure:
                return
            comparison.optimized[tested.file(Mode.OPTIMIZED), trial] = outcome
            is_broken |= _is_broken(outcome)
            yield
        if not is_broken:
            return


def with_optimized_runs(comparison: Comparison, seen: Observations) -> Observations:
    """The observations, and whether the optimizations break B where they leave A alone."""
    seconds = _PROVEN_SECONDS if seen.proven else _SECONDS
    trials = _choose_trials(comparison, comparison.trials, seconds)
    trials = trials or [comparison.run_a(comparison.trials[0].sample)]
    of_b = _run_optimized(comparison, comparison.b, trials)
    if error := _shipped_file_error(comparison):
        of_b[trials[0]] = Outcome(trials[0], failure=error)
    seen = replace(seen, optimized_runs=len(_gaps(of_b.values())))
    noisy = {outcome.trial for outcome in comparison.outcomes if outcome.gap.is_noise}
    broken = [o for o in of_b.values() if _is_broken(o) and (o.failure or o.trial not in noisy)]
    if not broken:
        return seen

    of_a = _run_optimized(comparison, comparison.a, trials)
    noise = _gaps(of_a.values())
    if not noise:
        note = f"neither model runs with default optimizations: {of_a[trials[0]].failure}"
        return replace(seen, noise=None, notes=(*seen.notes, note))
    seen = replace(seen, noise=max(seen.noise or 0.0, *(gap.error for gap in noise.values())))
    steady = {trial for trial, gap in noise.items() if gap.grade <= Grade.NEAR}
    for outcome in sorted(broken, key=lambda outcome: outcome.trial.size):
        a_is_steady = steady >= {trials[0], outcome.trial}  # the first input is an ordinary one
        if outcome.trial not in noise or not (outcome.failure or a_is_steady):
            continue
        # Unwritten elements may have been equal by chance in the runs without optimizations.
        if not outcome.failure and (masked := comparison.mask_unwritten([outcome.trial])):
            outcome = comparison.outcome(comparison.b, masked[outcome.trial], Mode.OPTIMIZED)
        if _is_broken(outcome):
            return replace(seen, optimization=_difference(comparison, outcome))
    return seen


def _difference(comparison: Comparison, outcome: Outcome) -> Difference:
    if (error := outcome.failure) and error.kind.is_limit:
        raise RunError(f"B was stopped with default optimizations: {error}", error.kind)
    difference = difference_at_outputs(comparison, outcome)
    message = f"with ONNX Runtime's default optimizations, {difference.message}"
    return replace(difference, cause=Cause.OPTIMIZATION, message=message)


def _is_broken(outcome: Outcome) -> bool:
    return outcome.gap.grade is Grade.APART and outcome.gap.share > _GROSS


def _gaps(outcomes: Iterable[Outcome]) -> dict[Trial, Gap]:
    return {outcome.trial: outcome.gap for outcome in outcomes if not outcome.failure}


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


def _choose_trials(comparison: Comparison, trials: list[Trial], seconds: float) -> list[Trial]:
    """One trial with content, and then the smallest."""
    filled = [trial for trial in trials if trial.filled]
    by_size = sorted(trials, key=lambda trial: trial.size)
    return _affordable(comparison, filled[:1] + by_size, seconds)


def _affordable(comparison: Comparison, trials: list[Trial], seconds: float) -> list[Trial]:
    standing_alone = [trial for trial in trials if not trial.resumes]
    return affordable(standing_alone, seconds, _MOST_LOADS if comparison.a.stateful else _MOST_RUNS)


def _run_optimized(
    comparison: Comparison, tested: ModelUnderTest, trials: list[Trial]
) -> dict[Trial, Outcome]:
    outcomes = {}
    for trial in trials:
        early = comparison.optimized and comparison.optimized.get(
            (tested.file(Mode.OPTIMIZED), trial)
        )
        outcomes[trial] = early or comparison.outcome(tested, trial, Mode.OPTIMIZED)
        if (error := outcomes[trial].failure) and error.kind is not FailureKind.REJECTED:
            break
    return outcomes
