"""One input that A accepts, with A's results kept on disk until B has run."""

from __future__ import annotations

import math
import pickle
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onnx_preflight.runtime import Feed, RunError, using_scratch
from onnx_preflight.verification.compare import Gap, Masks, content_digest, has_content
from onnx_preflight.verification.inputs import Sample


class Output(NamedTuple):
    """One result of A, and the elements of it that no kernel wrote."""

    value: Any
    unwritten: NDArray[np.bool_] | None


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
        file: Holds A's outputs.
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
    _offsets: dict[str, int] = field(default_factory=dict)  # of each output in the file

    @property
    def size(self) -> TrialSize:
        sizes = self.sample.dims.values()
        return TrialSize(0 in sizes, math.prod(max(size, 1) for size in sizes), sum(sizes))

    @property
    def outputs(self) -> list[str]:
        return list(self._offsets)

    def keep(self, results: Iterable[tuple[str, Any]], unwritten: Masks | None = None) -> None:
        self.filled, self._offsets = {}, {}
        with using_scratch(), self.file.open("wb") as file:
            for name, value in results:
                mask = (unwritten or {}).get(name)
                if has_content(value) and (mask is None or not mask.all()):
                    self.filled[name] = content_digest(value)
                self._offsets[name] = file.tell()
                pickle.dump(Output(value, mask), file, protocol=5)

    def output(self, name: str) -> Output:
        with self.file.open("rb") as file:  # our own, in a private folder
            file.seek(self._offsets[name])
            output: Output = pickle.load(file)
        return output

    def expected(self) -> Feed:
        return {name: self.output(name).value for name in self.outputs}


def affordable(trials: Iterable[Trial], seconds: float, most: int) -> list[Trial]:
    """The first trial, and those that fit a budget. Estimates decide, so that a seed repeats."""
    chosen: list[Trial] = []
    for trial in dict.fromkeys(trials):
        if not chosen or (trial.sample.cost < seconds and len(chosen) < most):
            chosen.append(trial)
            seconds -= trial.sample.cost
    return chosen
