"""The two models, and the trials on which they are compared."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from onnx_preflight.runtime import FailureKind, Mode, RunError, node_and_cause
from onnx_preflight.verification.compare import (
    Gap,
    Grade,
    Tolerance,
    compare,
    unequal_elements,
    worst_output,
    zeroed,
)
from onnx_preflight.verification.inputs import Sample
from onnx_preflight.verification.runs.model_under_test import ModelUnderTest
from onnx_preflight.verification.runs.random_ops import precedes_all_draws
from onnx_preflight.verification.runs.trial import Outcome, Trial, record_trial

_LEAST_SECONDS = 15  # B gets this, or 50 times what A took, unless the user sets a limit
_MOST_CRASHES = 3

# By A's file and the sample's recipe. An error stands for a run that is too slow to make again.
EarlyTrials = dict[tuple[Path, str | None], Trial | RunError]


class Comparison:
    """Makes trials by running A, and grades them by running B.

    Attributes:
        recorded: The trials that B has yet to run on.
        outcomes: How B did on each trial that it has run on.
        rejected: How many inputs A did not run on.
        unwritten: The outputs of which A was seen to leave a part unwritten.
        early: Trials that were made before the search asked for them.
        passed_early: B's outcomes on all of `recorded`, if a spare worker has seen it pass them.
        optimized: Outcomes with optimizations on that were found early, by the file that ran.
    """

    def __init__(
        self, a: ModelUnderTest, b: ModelUnderTest, tolerance: Tolerance, exact: bool
    ) -> None:
        self.a, self.b = a, b
        self.runtime = a.runtime
        self.tolerance = tolerance
        self.exact = exact
        self.outcomes: list[Outcome] = []
        self.rejected = 0
        self.unwritten: set[str] = set()
        self.early: EarlyTrials = {}
        self.passed_early: list[Outcome] = []
        self.optimized: dict[tuple[Path, Trial], Outcome] = {}
        self._passing_grade = Grade.SAME if exact else Grade.CLOSE
        self.recorded: list[Trial] = []
        self._peak_of_a = 0
        self._can_resume = False

    @property
    def trials(self) -> list[Trial]:
        return [outcome.trial for outcome in self.outcomes]

    def record(self, sample: Sample, time_limit: float | None) -> float:
        """Add a trial if A accepts the sample. Returns the share of outputs with content."""
        try:
            trial = self._take_early(sample) or self.run_a(sample, time_limit, self._can_resume)
        except RunError as error:
            self.rejected += 1
            self._can_resume = self._can_resume and self._drew_nothing(error)
            raise
        self.recorded.append(trial)
        self._peak_of_a = self.runtime.peak
        self._can_resume = self.a.stateful
        outputs = {value.name for value in self.a.model.graph.outputs}
        return len(trial.filled) / max(len(outputs), 1)

    def in_order_for_b(self) -> list[Trial]:
        """The recorded trials, smallest first. Random ops must go through the states of A's."""
        if self.a.stateful:
            return self.recorded
        return sorted(self.recorded, key=lambda trial: trial.size)

    def take_recorded(self) -> list[Trial]:
        """The trials that `record` has added since the last call."""
        recorded, self.recorded = self.recorded, []
        self._can_resume = False
        return recorded

    def run_a(
        self,
        sample: Sample,
        time_limit: float | None = None,
        resume: bool = False,
        mode: Mode = Mode.PLAIN,
    ) -> Trial:
        results = self.a.results(sample.feed(), mode, time_limit, resume)
        return record_trial(self.runtime, sample, results, resumes=resume)

    def time_limit(self, trial: Trial) -> float:
        return self.runtime.settings.time_limit or max(_LEAST_SECONDS, 50 * trial.seconds)

    def outcome(self, tested: ModelUnderTest, trial: Trial, mode: Mode = Mode.PLAIN) -> Outcome:
        """Run a model on the trial's input, and compare with what A gave."""
        gaps = dict.fromkeys(trial.offsets, Gap(Grade.APART))
        limit = self.time_limit(trial)
        try:
            for name, result in tested.results(trial.sample.feed(), mode, limit, trial.resumes):
                if name in gaps:
                    expected, unwritten = trial.output(name)
                    gaps[name] = compare(expected, zeroed(result, unwritten), self.tolerance)
        except RunError as error:
            return Outcome(trial, failure=error)
        return Outcome(trial, worst_output(gaps))

    def grade(self, trials: Iterable[Trial]) -> list[Outcome]:
        """Run B on the trials, smallest first, until it hits a limit or has crashed too often."""
        outcomes = []
        crashes = 0
        for trial in sorted(trials, key=lambda trial: trial.size):
            outcomes.append(self.outcome(self.b, trial))
            if error := outcomes[-1].failure:
                if self._a_came_near_limit(error.kind, trial):
                    raise RunError(f"B was stopped: {error}", error.kind)
                if error.kind is FailureKind.CRASH:
                    crashes += 1
                if error.kind.is_limit or crashes >= _MOST_CRASHES:
                    break
        return outcomes

    def failing(self) -> list[Outcome]:
        """The outcomes that do not pass, the worst grade and then the smallest input first."""
        failed = filter(self.fails, self.outcomes)
        return sorted(failed, key=lambda outcome: (-outcome.gap.grade, outcome.trial.size))

    def fails(self, outcome: Outcome) -> bool:
        return outcome.gap.grade > self._passing_grade

    def repeats(self, trial: Trial) -> bool:
        """Whether A gives the same result again."""
        return not self.fails(self.outcome(self.a, trial))

    def mask_unwritten(self, trials: Iterable[Trial]) -> dict[Trial, Trial]:
        """For each trial with output elements that no kernel of A writes, one that ignores them.

        Uninitialized memory can repeat by chance, so A runs on memory that is filled with one byte,
        and then with another. Random results differ on the same fill too, and are not ignored.
        """
        on_first_fill = {}
        for trial in trials:  # all in one mode first, which saves loads
            with contextlib.suppress(RunError):
                first = self.run_a(trial.sample, mode=Mode.FILLED_POSITIVE)
                if self.outcome(self.a, first, Mode.FILLED_POSITIVE).gap.grade is Grade.SAME:
                    on_first_fill[trial] = first
        masked = {}
        for trial, first in on_first_fill.items():
            with contextlib.suppress(RunError):
                results = self.a.run(trial.sample.feed(), Mode.FILLED_NEGATIVE)
                if masks := unequal_elements(results, first.expected()):
                    self.unwritten.update(masks)
                    masked[trial] = record_trial(
                        self.runtime, trial.sample, results.items(), unwritten=masks
                    )
            first.file.unlink()
        return masked

    def run_a_on_each(self, samples: Iterable[Sample]) -> list[Trial]:
        """Trials that stand apart from the verdict's own, for the samples that A accepts."""
        trials = []
        for sample in samples:
            with contextlib.suppress(RunError):
                trials.append(self.run_a(sample))
        masked = self.mask_unwritten(trials) if self.unwritten else {}
        return [masked.get(trial, trial) for trial in trials]

    def _take_early(self, sample: Sample) -> Trial | None:
        trial = self.early.pop((self.a.file(), sample.recipe), None)
        if trial is None:
            return None
        if isinstance(trial, RunError):
            raise trial
        self.runtime.seconds = trial.seconds
        return replace(trial, sample=sample)

    def _drew_nothing(self, error: RunError) -> bool:
        """Whether A's random ops are as before a failed run, which B will not make."""
        name, _ = node_and_cause(str(error))
        return error.kind is FailureKind.REJECTED and precedes_all_draws(name, self.a.model)

    def _a_came_near_limit(self, kind: FailureKind, trial: Trial) -> bool:
        """That B hits a limit is a difference only where A stayed far below it."""
        if kind is FailureKind.TIME:
            return 10 * trial.seconds > min(self.time_limit(trial), self.runtime.time_limit)
        return kind is FailureKind.MEMORY and 2 * self._peak_of_a > self.runtime.memory_limit
