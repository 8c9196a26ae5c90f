"""The two models, and the trials on which they are compared."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterable

from onnx_preflight.runtime import FailureKind, Mode, RunError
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
from onnx_preflight.verification.runs.trial import Trial

_LEAST_SECONDS = 15  # B gets this, or 50 times what A took, unless the user sets a limit
_MOST_CRASHES = 3
_file_numbers = itertools.count()


class Comparison:
    """Makes trials by running A, and grades them by running B.

    Attributes:
        rejected: How many inputs A did not run on.
        unwritten: The outputs of which A was seen to leave a part unwritten.
    """

    def __init__(
        self, a: ModelUnderTest, b: ModelUnderTest, tolerance: Tolerance, exact: bool
    ) -> None:
        self.a, self.b = a, b
        self.runtime = a.runtime
        self.tolerance = tolerance
        self.exact = exact
        self.trials: list[Trial] = []
        self.rejected = 0
        self.unwritten: set[str] = set()
        self._passing_grade = Grade.SAME if exact else Grade.CLOSE
        self._peak_of_a = 0
        self._can_resume = False

    def between(self, a: ModelUnderTest, b: ModelUnderTest) -> Comparison:
        """A comparison of two variants, which does not mind rounding."""
        return Comparison(a, b, self.tolerance, exact=False)

    def record(self, sample: Sample, time_limit: float | None) -> float:
        """Add a trial if A accepts the sample. Returns the share of outputs with content."""
        try:
            trial = self.run_a(sample, time_limit, resume=self._can_resume)
        except RunError:
            self.rejected += 1
            self._can_resume = False  # B will not repeat what a failed run drew
            raise
        self.trials.append(trial)
        self._peak_of_a = self.runtime.peak
        self._can_resume = self.a.stateful
        outputs = {value.name for value in self.a.model.graph.outputs}
        return len(trial.filled) / max(len(outputs), 1)

    def start_anew(self) -> None:
        """The next trial's random ops will not go on from those of the last."""
        self._can_resume = False

    def run_a(
        self,
        sample: Sample,
        time_limit: float | None = None,
        resume: bool = False,
        mode: Mode = Mode.PLAIN,
    ) -> Trial:
        results = self.a.results(sample.feed(), mode, time_limit, resume)
        file = self.runtime.scratch / f"{next(_file_numbers)}.results"
        trial = Trial(sample, self.runtime.seconds, file, resume)
        trial.keep(results)
        return trial

    def time_limit(self, trial: Trial) -> float:
        return self.runtime.settings.time_limit or max(_LEAST_SECONDS, 50 * trial.seconds)

    def gap(self, tested: ModelUnderTest, trial: Trial, mode: Mode = Mode.PLAIN) -> Gap:
        """Run a model on the trial's input, and compare with what A gave."""
        gaps = dict.fromkeys(trial.outputs, Gap(Grade.APART))
        limit = self.time_limit(trial)
        for name, result in tested.results(trial.sample.feed(), mode, limit, trial.resumes):
            if name in gaps:
                expected, unwritten = trial.output(name)
                gaps[name] = compare(expected, zeroed(result, unwritten), self.tolerance)
        return worst_output(gaps)

    def grade(self, trials: Iterable[Trial]) -> list[Trial]:
        """Run B, smallest first, and return the trials that it got to. It stops at a limit."""
        done: list[Trial] = []
        crashes = 0
        for trial in sorted(trials, key=lambda trial: trial.size):
            done.append(trial)
            try:
                trial.gap = self.gap(self.b, trial)
                trial.failure = None
            except RunError as error:
                if self._a_came_near_limit(error.kind, trial):
                    raise RunError(f"B was stopped: {error}", error.kind) from None
                trial.gap = Gap(Grade.APART, math.inf, math.inf)
                trial.failure = error
                if error.kind is FailureKind.CRASH:
                    crashes += 1
                if error.kind.is_limit or crashes >= _MOST_CRASHES:
                    break
        return done

    def failing(self) -> list[Trial]:
        """The trials that do not pass, the clearest and then the smallest first."""
        failed = [trial for trial in self.trials if self.fails(trial)]
        return sorted(failed, key=lambda trial: (-trial.gap.grade, trial.size))

    def fails(self, trial: Trial) -> bool:
        return trial.gap.grade > self._passing_grade

    def repeats(self, trial: Trial) -> bool:
        """Whether A gives the same result again."""
        try:
            return self.gap(self.a, trial).grade <= self._passing_grade
        except RunError:
            return False

    def mask_unwritten(self, trials: list[Trial]) -> list[Trial]:
        """Leave out the elements that no kernel of A writes. Returns the trials that have some.

        Stray bytes can repeat by chance, so A runs on memory that is filled with one byte, and
        then with another. What is random differs on the same fill too, and is not left out.
        """
        filled = {}
        for trial in trials:  # all in one mode first, which saves loads
            with contextlib.suppress(RunError):
                filled[trial] = self.run_a(trial.sample, mode=Mode.FILLED_POSITIVE)
                if self.gap(self.a, filled[trial], Mode.FILLED_POSITIVE).grade > Grade.SAME:
                    del filled[trial]
        masked = []
        for trial, other in filled.items():
            with contextlib.suppress(RunError):
                results = self.a.run(trial.sample.feed(), Mode.FILLED_NEGATIVE)
                if masks := unequal_elements(results, other.expected()):
                    trial.keep(((n, zeroed(v, masks.get(n))) for n, v in results.items()), masks)
                    trial.resumes = False
                    self.unwritten.update(masks)
                    masked.append(trial)
            other.file.unlink()
        return masked

    def _a_came_near_limit(self, kind: FailureKind, trial: Trial) -> bool:
        """That B hits a limit is a difference only where A stayed far below it."""
        if kind is FailureKind.TIME:
            return 10 * trial.seconds > min(self.time_limit(trial), self.runtime.time_limit)
        return kind is FailureKind.MEMORY and 2 * self._peak_of_a > self.runtime.memory_limit
