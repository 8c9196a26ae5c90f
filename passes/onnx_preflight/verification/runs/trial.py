"""One input that A accepts, with A's results kept on disk until B has run."""

from __future__ import annotations

import math
import pickle
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from onnx_preflight.runtime import Feed, RunError, using_scratch
from onnx_preflight.verification.compare import Gap, Masks, content_digest, has_content
from onnx_preflight.verification.inputs import Sample


class Expected(NamedTuple):
    results: Feed
    unwritten: Masks


class TrialSize(NamedTuple):
    """Orders trials from the smallest. Empty inputs come last: they show little of a bug."""

    empty: bool
    product: int
    total: int


@dataclass(eq=False)
class Trial:
    """An input, and how both models did on it.

    Attributes:
        seconds: The processor time that A took.
        filled: A digest of each output of A that has content.
        file: Holds A's results, and the elements of them that no kernel wrote.
        resumes: Whether A's random ops went on from the trial before, which saves a load.
        gap: Between the results of A and B.
        failure: Why B did not run.
        noise: The gap between A with the runtime's optimizations on and off.
    """

    sample: Sample
    seconds: float
    file: Path
    resumes: bool
    filled: dict[str, bytes] = field(default_factory=dict)
    gap: Gap = field(default_factory=Gap)
    failure: RunError | None = None
    noise: Gap | None = None

    @property
    def size(self) -> TrialSize:
        sizes = self.sample.dims.values()
        return TrialSize(0 in sizes, math.prod(max(size, 1) for size in sizes), sum(sizes))

    def keep(self, results: Feed, unwritten: Masks | None = None) -> None:
        unwritten = unwritten or {}
        self.filled = {
            name: content_digest(value)
            for name, value in results.items()
            if has_content(value) and not (name in unwritten and unwritten[name].all())
        }
        with using_scratch(), self.file.open("wb") as file:
            pickle.dump(Expected(results, unwritten), file, protocol=5)

    def expected(self) -> Expected:
        with self.file.open("rb") as file:  # our own, in a private folder
            expected: Expected = pickle.load(file)
        return expected


def affordable(trials: Iterable[Trial], seconds: float, most: int) -> list[Trial]:
    """The first trial, and those that fit a budget. Estimates decide, so that a seed repeats."""
    chosen: list[Trial] = []
    for trial in dict.fromkeys(trials):
        if not chosen or (trial.sample.cost < seconds and len(chosen) < most):
            chosen.append(trial)
            seconds -= trial.sample.cost
    return chosen
