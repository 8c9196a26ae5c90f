"""The stages around the choice of inputs: load A before it, then run B and sift the trials."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator

from onnx_preflight.runtime import FailureKind, RunError
from onnx_preflight.verification.compare import Gap, Grade
from onnx_preflight.verification.runs.comparison import Comparison
from onnx_preflight.verification.runs.float16 import rounded_values
from onnx_preflight.verification.runs.model_under_test import ModelUnderTest
from onnx_preflight.verification.runs.trial import Trial, affordable

_MOST_REDONE = 4  # each costs a load
_UNKNOWN_OP = ("not a registered", "not find an implem")


def load_a(comparison: Comparison) -> None:
    """Load A: as it is, else as the copy that we make of it, else without annotations."""
    a = comparison.a
    error = _load_error(a)
    if a.path and _copy_may_load(a, error):
        a.use_copy()
        error = _load_error(a)
        if error is None:
            comparison.b.use_copy()
    if _copy_may_load(a, error):
        a.use_copy(bare=True)  # a poisoned annotation is what a rewrite is there to mend
        if _load_error(a) is None:
            return
    if error is not None:
        message = f"ONNX Runtime cannot load A: {error}"
        if any(phrase in str(error) for phrase in _UNKNOWN_OP):
            message += "; if it needs them, give --custom-ops LIBRARY or --provider NAME"
        raise RunError(message, error.kind)


def run_b(comparison: Comparison, pairings: Iterator[None]) -> None:
    """Grade every trial, under the first pairing of random ops that makes the models agree."""
    if error := _load_error(comparison.b):
        comparison.trials = [_failed_load(comparison, error)]
        return
    if comparison.a.stateful:
        failed = _first_failure_in_sequence(comparison)
        if failed is None:
            return
        _unchain(comparison, failed)
    trials = comparison.trials
    comparison.trials = comparison.grade(trials)
    if _find_better_pairing(comparison, pairings):
        comparison.trials = comparison.grade(trials)


def run_more(comparison: Comparison, record: Callable[[], None]) -> list[Trial]:
    """Grade the trials that `record` adds, and return them."""
    earlier, comparison.trials = comparison.trials, []
    comparison.start_anew()
    record()
    if comparison.trials:
        run_b(comparison, iter(()))
    added = comparison.trials
    comparison.trials = earlier + added
    return added


def excuse_unwritten(comparison: Comparison) -> None:
    """Grade failing trials again without the elements that A leaves unwritten, until one holds."""
    failing = [trial for trial in comparison.failing() if not trial.failure]
    # The clearest goes alone, since as a rule it shows a real difference.
    for batch in (failing[:1], failing[1:]):
        masked = comparison.grade(comparison.mask_unwritten(batch))
        if not masked or any(map(comparison.fails, masked)):
            return


def round_fp16_alike(comparison: Comparison, tested: ModelUnderTest) -> None:
    """If this model computes in fp16, have both round every op. A .ort file cannot be edited."""
    a, b = comparison.a, comparison.b
    if a.opaque or b.opaque:
        return
    if not a.rounds_every_op and rounded_values(tested.inlined):
        a.rounds_every_op = b.rounds_every_op = True


def measure_fp16_error(comparison: Comparison) -> float | None:
    """The largest difference on a few inputs, with fp16 rounded where the runtime likes."""
    a, b = comparison.a, comparison.b
    if not a.rounds_every_op:
        return None
    chosen = affordable(sorted(comparison.trials, key=lambda trial: -len(trial.filled)), 1.0, 4)
    a.rounds_every_op = b.rounds_every_op = False
    try:
        trials = [comparison.run_a(trial.sample) for trial in chosen]
        if comparison.unwritten:
            comparison.mask_unwritten(trials)
        return max(comparison.gap(b, trial).error for trial in trials)
    except RunError:
        return None
    finally:
        a.rounds_every_op = b.rounds_every_op = True


def drop_unrepeatable(comparison: Comparison) -> int:
    """Drop failing trials on which A differs from itself, until one holds. Returns how many."""
    failing = comparison.failing()
    unstable = list(itertools.takewhile(lambda trial: not comparison.repeats(trial), failing))
    if not unstable:
        return 0
    # At size 0 some kernels leave their output unwritten, and the passing trials still count.
    # Anywhere else it may hide a bug, so a failing trial has to hold.
    only_at_size_0 = all(trial.size.empty for trial in unstable)
    evidence = comparison.trials if only_at_size_0 else failing
    if len(unstable) == len(evidence):
        raise RunError(
            "A gives other results each time it runs on the same input, so nothing can be "
            "compared with it; fix the seeds of its custom random ops, or try --provider CPU"
        )
    comparison.trials = [trial for trial in comparison.trials if trial not in unstable]
    return len(unstable)


def _load_error(tested: ModelUnderTest) -> RunError | None:
    try:
        tested.load()
    except RunError as error:
        return error
    return None


def _copy_may_load(tested: ModelUnderTest, error: RunError | None) -> bool:
    return error is not None and error.kind is FailureKind.REJECTED and not tested.opaque


def _failed_load(comparison: Comparison, error: RunError) -> Trial:
    """The one trial that stands for a B that does not load."""
    if error.kind.is_limit:
        raise RunError(f"B could not be loaded: {error}", error.kind)
    if comparison.a.bare:
        advice = "`rewrite` repairs stored shapes and types"
        raise RunError(f"ONNX Runtime can load neither model: {error}; {advice}")
    trial = min(comparison.trials, key=lambda trial: (-len(trial.filled), trial.size))
    if trial.resumes:
        trial = comparison.run_a(trial.sample)
    trial.gap = Gap(Grade.APART)
    trial.failure = RunError(str(error), FailureKind.LOAD)
    return trial


def _first_failure_in_sequence(comparison: Comparison) -> Trial | None:
    """Run B in A's order, so that its random ops go through the same states."""
    for trial in comparison.trials:
        try:
            trial.gap = comparison.gap(comparison.b, trial)
        except RunError:
            return trial
        if comparison.fails(trial):
            return trial
    return None


def _unchain(comparison: Comparison, failed: Trial) -> None:
    """Redo the trials that resume another, the failed one first, so that each stands alone."""
    chained = comparison.trials
    comparison.trials = [trial for trial in chained if not trial.resumes]
    resuming = [trial for trial in dict.fromkeys([failed, *chained]) if trial.resumes]
    for trial in resuming[:_MOST_REDONE]:
        with contextlib.suppress(RunError):
            comparison.trials.append(comparison.run_a(trial.sample))


def _find_better_pairing(comparison: Comparison, pairings: Iterator[None]) -> bool:
    """Whether other seeds bring B near A on a trial where it is far. If so, B keeps them."""
    apart = [t for t in comparison.trials if t.gap.grade is Grade.APART and not t.failure]
    if not apart:
        return False
    trial = max(apart[:3], key=lambda trial: len(trial.filled))
    first_seeds = comparison.b.edit
    for _ in pairings:
        if comparison.gap(comparison.b, trial).grade < Grade.APART:
            return True
    comparison.b.prepare(first_seeds)
    return False
