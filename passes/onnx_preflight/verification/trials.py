"""Trials: the inputs that A accepts, with its results kept on disk until B has run."""

from __future__ import annotations

import contextlib
import itertools
import math
import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from onnx_preflight.runtime import Feed, Mode, RunError
from onnx_preflight.verification.comparing import Gap, Grade, Tolerance, compare_runs, evidence
from onnx_preflight.verification.samples import Sample
from onnx_preflight.verification.subjects import Subject

_LEAST_SECONDS = 15  # B gets this, or 50 times what A took, unless the user sets a limit
_MOST_CRASHES = 3
_REDO_SECONDS = 3


@dataclass(eq=False)
class Trial:
    """One input that A accepts, and how B did on it."""

    sample: Sample
    seconds: float
    filled: set[str]  # the outputs with content
    file: Path
    resumes: bool  # A's random ops went on from the trial before, which saves a load
    gap: Gap = field(default_factory=Gap)
    failure: RunError | None = None
    noise: Gap | None = None  # A with optimization on against off

    @property
    def size(self) -> tuple[bool, int, int]:
        """Orders trials from the smallest. Empty inputs come last: they show little of a bug."""
        sizes = self.sample.dims.values()
        return 0 in sizes, math.prod(max(size, 1) for size in sizes), sum(sizes)

    def expected(self) -> Feed:
        with self.file.open("rb") as file:  # our own, in a private folder
            results: Feed = pickle.load(file)
        return results


class Bench:
    """The two models, and the trials so far."""

    def __init__(self, a: Subject, b: Subject, tolerance: Tolerance, exact: bool) -> None:
        self.a, self.b, self.runtime = a, b, a.runtime
        self.tolerance, self.exact = tolerance, exact
        self.trials: list[Trial] = []
        self.rejected = 0
        self._numbers = itertools.count()
        self._peak_of_a, self._unbroken = 0, False

    def open_original(self) -> None:
        """Load A: as it is, else as the copy that we make of it, else without stored shapes."""
        error = _load_error(self.a)
        if error and error.kind == "rejected" and self.a.path and not self.a.opaque:
            self.a.use_copy()
            if not (error := _load_error(self.a)):
                self.b.use_copy()
        if error and error.kind == "rejected" and not self.a.opaque:
            self.a.use_copy(bare=True)  # a poisoned annotation is what a rewrite is there to mend
            error = _load_error(self.a) and error
        if error:
            unknown = any(s in str(error) for s in ("not a registered", "not find an implem"))
            advice = "; if it needs them, give --custom-ops LIBRARY or --provider NAME" * unknown
            raise RunError(f"ONNX Runtime cannot load A: {error}{advice}", error.kind)

    def record(self, sample: Sample, time_limit: float | None) -> float:
        """Add a trial if A accepts the sample. Returns the share of outputs with content."""
        resume, self._unbroken = self._unbroken, False
        try:
            self.trials.append(trial := self.run_original(sample, time_limit, resume))
        except RunError:
            self.rejected += 1
            raise
        self._peak_of_a, self._unbroken = self.runtime.peak, self.a.stateful
        return len(trial.filled) / max(len({v.name for v in self.a.model.graph.outputs}), 1)

    def run_original(
        self, sample: Sample, time_limit: float | None = None, resume: bool = False
    ) -> Trial:
        results = self.a.run(sample.feed(), "plain", time_limit, resume)
        path = self.runtime.scratch / f"{next(self._numbers)}.results"
        try:
            with path.open("wb") as file:
                pickle.dump(results, file, protocol=5)
        except OSError as error:
            raise RunError(f"its results cannot be kept in {path.parent}: {error}") from None
        filled = {name for name, value in results.items() if evidence(value)}
        return Trial(sample, self.runtime.seconds, filled, path, resume)

    def time_limit(self, trial: Trial) -> float:
        return self.runtime.settings.time_limit or max(_LEAST_SECONDS, 50 * trial.seconds)

    def gap(self, subject: Subject, trial: Trial, mode: Mode = "plain") -> Gap:
        """Run a model on the trial's input, and compare with what A gave."""
        results = subject.run(trial.sample.feed(), mode, self.time_limit(trial), trial.resumes)
        return compare_runs(trial.expected(), results, self.tolerance)

    def compare(self, trials: Iterable[Trial]) -> list[Trial]:
        """Run B, and return the trials that it got to. It stops at a limit."""
        done: list[Trial] = []
        for trial in sorted(trials, key=lambda trial: trial.size):
            done.append(trial)
            try:
                trial.gap, trial.failure = self.gap(self.b, trial), None
            except RunError as error:
                self._blame_limit(error, trial)
                trial.gap, trial.failure = Gap(Grade.APART, math.inf, math.inf), error
                crashes = sum(t.failure is not None and t.failure.kind == "crash" for t in done)
                if error.kind in ("time", "memory") or crashes >= _MOST_CRASHES:
                    break
        return done

    def compare_all(self, pairings: Iterator[None]) -> None:
        """Compare on every trial, under the first pairing of random ops that makes them agree."""
        try:
            self.b.load()
        except RunError as error:
            if error.kind in ("time", "memory"):
                raise RunError(f"B could not be loaded: {error}", error.kind) from None
            if self.a.bare:
                advice = "`rewrite` repairs stored shapes"
                raise RunError(f"ONNX Runtime can load neither model: {error}; {advice}") from None
            trial = min(self.trials, key=lambda t: (-len(t.filled), t.size))
            trial = self.run_original(trial.sample) if trial.resumes else trial
            trial.gap, trial.failure = Gap(Grade.APART), RunError(str(error), "load")
            self.trials = [trial]
            return
        if self.a.stateful and self._agree_in_sequence():
            return
        trials, first = self.trials, self.b.edit
        self.trials = self.compare(trials)
        if apart := [t for t in self.trials if t.gap.grade == Grade.APART and not t.failure]:
            probe = max(apart[:3], key=lambda trial: len(trial.filled))
            for _ in pairings:
                if self.gap(self.b, probe).grade < Grade.APART:
                    self.trials = self.compare(trials)
                    return
            self.b.prepare(first)

    def _agree_in_sequence(self) -> bool:
        """Run B in A's order. At a failure, make the trials stand alone, as many as we can."""
        for trial in self.trials:
            try:
                trial.gap = self.gap(self.b, trial)
            except RunError:
                break
            if self.fails(trial):
                break
        else:
            return True
        deadline, chained = self.runtime.spent + _REDO_SECONDS, self.trials
        self.trials = [each for each in chained if not each.resumes]
        for each in dict.fromkeys([trial, *chained]):
            if each.resumes and self.runtime.spent < deadline:
                with contextlib.suppress(RunError):
                    self.trials.append(self.run_original(each.sample))
        return False

    def failing(self) -> list[Trial]:
        """The trials that do not pass, the clearest and then the smallest first."""
        failed = [trial for trial in self.trials if self.fails(trial)]
        return sorted(failed, key=lambda trial: (-trial.gap.grade, trial.size))

    def fails(self, trial: Trial) -> bool:
        return trial.gap.grade > (Grade.SAME if self.exact else Grade.CLOSE)

    def repeats(self, trial: Trial) -> bool:
        """Whether A gives the same result again."""
        try:
            return self.gap(self.a, trial).grade <= (Grade.SAME if self.exact else Grade.CLOSE)
        except RunError:
            return False

    def drop_unrepeatable(self) -> list[str]:
        """Drop failing trials on which A differs from itself, until one holds. Returns notes."""
        unstable = list(itertools.takewhile(lambda t: not self.repeats(t), self.failing()))
        # At size 0 some kernels leave their output unwritten. Anywhere else it may hide a bug.
        worrying = any(0 not in trial.sample.dims.values() for trial in unstable)
        if len(unstable) == len(self.failing() if worrying else self.trials):
            raise RunError(
                "A gives other results each time it runs on the same input, so nothing can be "
                "compared with it; fix the seeds of its custom random ops, or try --provider CPU"
            )
        self.trials = [trial for trial in self.trials if trial not in unstable]
        return [f"skipped {len(unstable)} inputs on which A differs from itself"] * bool(unstable)

    def _blame_limit(self, error: RunError, trial: Trial) -> None:
        """A limit shows a difference only where A stayed far below it."""
        slow = error.kind == "time" and 10 * trial.seconds > min(
            self.time_limit(trial), self.runtime.time_limit
        )
        large = error.kind == "memory" and 2 * self._peak_of_a > self.runtime.memory_limit
        if slow or large:
            raise RunError(f"B was stopped: {error}", error.kind)


def _load_error(subject: Subject) -> RunError | None:
    try:
        subject.load()
    except RunError as error:
        return error
    return None
