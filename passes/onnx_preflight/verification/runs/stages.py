"""The stages of a comparison: load A, run B on the trials, and drop those that show nothing."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext

from onnx_preflight.runtime import FailureKind, Mode, RunError, Runtime
from onnx_preflight.verification.compare import Grade
from onnx_preflight.verification.runs.comparison import Comparison
from onnx_preflight.verification.runs.float16 import rounded_values
from onnx_preflight.verification.runs.mending import can_be_mended
from onnx_preflight.verification.runs.model_under_test import ModelUnderTest
from onnx_preflight.verification.runs.random_ops import Seeding
from onnx_preflight.verification.runs.trial import Outcome, Trial, affordable

_MOST_REDONE = 4  # each costs a load
_UNKNOWN_OP = ("not a registered", "not find an implem")


def load_original(a: ModelUnderTest, b: ModelUnderTest) -> None:
    """Load A: as it is, else as the copy that we make of it, else mended, else bare."""
    error = _load_error(a)
    if a.path and _copy_may_load(a, error):
        a.use_copy()
        error = _load_error(a)
        if error is None:
            b.use_copy()
    if _copy_may_load(a, error):
        # A rewrite repairs node names, opset imports and annotations, so A's may be wrong.
        is_ill_formed = can_be_mended(a.model)
        for bare in (False, True) if is_ill_formed else (True,):
            a.use_copy(mended=is_ill_formed, bare=bare)
            if _load_error(a) is None:
                return
    if error is not None:
        message = f"ONNX Runtime cannot load A: {error}"
        if any(phrase in str(error) for phrase in _UNKNOWN_OP):
            message += "; if it needs them, give --custom-ops LIBRARY or --provider NAME"
        raise RunError(message, error.kind)


def runs_of_b_ahead(comparison: Comparison) -> AbstractContextManager[None]:
    """During the block, a spare worker runs B on the recorded trials.

    Only a pass on all of them counts. After anything else, `run_b` starts again.
    """
    runtime, trials = comparison.runtime, comparison.in_order_for_b()
    if not comparison.b.is_loading_ahead(Mode.PLAIN) or runtime.peak > runtime.ahead.share:
        return nullcontext()

    def steps(other: Runtime) -> Iterator[None]:
        b, outcomes = comparison.b.on(other), []
        for trial in trials:
            outcomes.append(comparison.outcome(b, trial))
            if comparison.fails(outcomes[-1]):
                return
            yield
        comparison.passed_early = outcomes

    return runtime.beside(steps)


def run_b(comparison: Comparison, pairings: Iterable[Seeding] = ()) -> list[Trial]:
    """Add B's outcomes on the newly recorded trials to the comparison. Returns those that count.

    Args:
        pairings: Other seeds for B's random ops, to try if the models are far apart.
    """
    trials = comparison.take_recorded()
    outcomes, comparison.passed_early = comparison.passed_early, []
    if trials and not outcomes:
        outcomes = _grade_all(comparison, trials, pairings)
    comparison.outcomes += outcomes
    return [outcome.trial for outcome in outcomes]


def ignore_unwritten(comparison: Comparison) -> None:
    """Grade failing trials again without the elements that A leaves unwritten."""
    failing = [outcome.trial for outcome in comparison.failing() if not outcome.failure]
    # The worst goes first and alone: as a rule it still fails, and the others need not run again.
    for batch in (failing[:1], failing[1:]):
        masked = comparison.mask_unwritten(batch)
        again = {outcome.trial: outcome for outcome in comparison.grade(masked.values())}
        better = {old: again[new] for old, new in masked.items() if new in again}
        comparison.outcomes = [better.get(old.trial, old) for old in comparison.outcomes]
        if not again or any(map(comparison.fails, again.values())):
            return


def round_fp16_alike(comparison: Comparison, tested: ModelUnderTest) -> None:
    """If this model computes in fp16, have both round every op. A .ort file cannot be edited."""
    a, b = comparison.a, comparison.b
    if a.opaque or b.opaque:
        return
    if not a.rounds_every_op and rounded_values(tested.inlined):
        a.rounds_every_op = b.rounds_every_op = True


def measure_fp16_error(comparison: Comparison) -> float | None:
    """The largest difference on a few inputs, when the runtime chooses where to round fp16."""
    a, b = comparison.a, comparison.b
    if not a.rounds_every_op:
        return None
    chosen = affordable(sorted(comparison.trials, key=lambda trial: -len(trial.filled)), 1.0, 4)
    a.rounds_every_op = b.rounds_every_op = False
    try:
        trials = comparison.run_a_on_each(trial.sample for trial in chosen)
        outcomes = [comparison.outcome(b, trial) for trial in trials]
    finally:
        a.rounds_every_op = b.rounds_every_op = True
    if any(outcome.failure for outcome in outcomes):
        return None
    return max((outcome.gap.error for outcome in outcomes), default=None)


def drop_unrepeatable(comparison: Comparison) -> int:
    """Drop failing trials until there is one on which A repeats its results. Returns how many."""
    failing = comparison.failing()
    unstable = list(itertools.takewhile(lambda each: not comparison.repeats(each.trial), failing))
    if not unstable:
        return 0
    # At size 0 some kernels leave their output unwritten, and the passing trials still count.
    # Anywhere else it may hide a bug, so some failing trial must repeat.
    only_at_size_0 = all(outcome.trial.size.empty for outcome in unstable)
    evidence = comparison.outcomes if only_at_size_0 else failing
    if len(unstable) == len(evidence):
        raise RunError(
            "A gives other results each time it runs on the same input, so nothing can be "
            "compared with it; fix the seeds of its custom random ops, or try --provider CPU"
        )
    comparison.outcomes = [outcome for outcome in comparison.outcomes if outcome not in unstable]
    return len(unstable)


def _load_error(tested: ModelUnderTest) -> RunError | None:
    try:
        tested.load()
    except RunError as error:
        return error
    return None


def _copy_may_load(tested: ModelUnderTest, error: RunError | None) -> bool:
    return error is not None and error.kind is FailureKind.REJECTED and not tested.opaque


def _grade_all(
    comparison: Comparison, trials: list[Trial], pairings: Iterable[Seeding]
) -> list[Outcome]:
    if error := _load_error(comparison.b):
        return [_failed_load(comparison, trials, error)]
    if comparison.a.stateful:
        # Run B in A's order, so that its random ops go through the same states.
        in_order = (comparison.outcome(comparison.b, trial) for trial in trials)
        passed = list(itertools.takewhile(lambda each: not comparison.fails(each), in_order))
        if len(passed) == len(trials):
            return passed
        trials = _independent_trials(comparison, trials, failed=trials[len(passed)])
    outcomes = comparison.grade(trials)
    if _find_better_pairing(comparison, outcomes, pairings):
        return comparison.grade(trials)
    return outcomes


def _failed_load(comparison: Comparison, trials: list[Trial], error: RunError) -> Outcome:
    """The one outcome that stands for a B that does not load."""
    if error.kind.is_limit:
        raise RunError(f"B could not be loaded: {error}", error.kind)
    if comparison.a.bare or comparison.a.mended:
        advice = "`rewrite` repairs node names, opset imports, and stored shapes and types"
        raise RunError(f"ONNX Runtime can load neither model: {error}; {advice}")
    trial = min(trials, key=lambda trial: (-len(trial.filled), trial.size))
    if trial.resumes:
        trial = comparison.run_a(trial.sample)
    return Outcome(trial, failure=RunError(str(error), FailureKind.LOAD))


def _independent_trials(comparison: Comparison, trials: list[Trial], failed: Trial) -> list[Trial]:
    """Trials that each start a new session. A few of the others are redone, `failed` first."""
    resuming = [trial.sample for trial in dict.fromkeys([failed, *trials]) if trial.resumes]
    redone = comparison.run_a_on_each(resuming[:_MOST_REDONE])
    return [trial for trial in trials if not trial.resumes] + redone


def _find_better_pairing(
    comparison: Comparison, outcomes: list[Outcome], pairings: Iterable[Seeding]
) -> bool:
    """Whether other seeds bring B near A on a trial where it is far. If so, B keeps them."""
    apart = [each.trial for each in outcomes if each.gap.grade is Grade.APART and not each.failure]
    if not apart:
        return False
    trial = max(apart[:3], key=lambda trial: len(trial.filled))
    first_seeds = comparison.b.edit
    for seeds in pairings:
        comparison.b.prepare(seeds)
        if comparison.outcome(comparison.b, trial).gap.grade < Grade.APART:
            return True
    comparison.b.prepare(first_seeds)
    return False
