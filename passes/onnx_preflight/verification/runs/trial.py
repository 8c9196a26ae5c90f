"""One input that A accepts, with A's results kept on disk until B has run."""

from __future__ import annotations

import itertools
import math
import pickle
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onnx_preflight.runtime import Feed, RunError, Runtime, using_scratch
from onnx_preflight.verification.compare import (
    Gap,
    Grade,
    Masks,
    content_digest,
    has_content,
    zeroed,
)
from onnx_preflight.verification.inputs import Sample

_NO_RESULTS = Gap(Grade.APART, math.inf, math.inf)
_file_numbers = itertools.count()


class Output(NamedTuple):
    """One result of A, and the elements of it that no kernel wrote."""

    value: Any
    unwritten: NDArray[np.bool_] | None


class TrialSize(NamedTuple):
    """Orders trials from the smallest. Empty inputs come last: they show little of a bug."""

    empty: bool
    product: int
    total: int


@dataclass(frozen=True, eq=False)
class Trial:
    """An input, and what A gave for it. `record_trial` makes one.

    Attributes:
        seconds: The processor time that A took.
        file: Holds A's outputs.
        offsets: Where each output starts in the file.
        filled: A digest of each output of A that has content.
        resumes: Whether A's random ops went on from the trial before, which saves a load.
    """

    sample: Sample
    seconds: float
    file: Path
    offsets: Mapping[str, int]
    filled: Mapping[str, bytes]
    resumes: bool

    @property
    def size(self) -> TrialSize:
        sizes = self.sample.dims.values()
        return TrialSize(0 in sizes, math.prod(max(size, 1) for size in sizes), sum(sizes))

    def output(self, name: str) -> Output:
        with self.file.open("rb") as file:  # our own, in a private folder
            file.seek(self.offsets[name])
            output: Output = pickle.load(file)
        return output

    def expected(self) -> Feed:
        return {name: self.output(name).value for name in self.offsets}


@dataclass(frozen=True, eq=False)
class Outcome:
    """How a model did on a trial's input: the gap to A's results, or why it did not run."""

    trial: Trial
    gap: Gap = _NO_RESULTS
    failure: RunError | None = None


def record_trial(
    runtime: Runtime,
    sample: Sample,
    results: Iterable[tuple[str, Any]],
    *,
    resumes: bool = False,
    unwritten: Masks | None = None,
) -> Trial:
    """Write the results of the runtime's latest run to disk, one at a time."""
    path = runtime.scratch / f"{next(_file_numbers)}.results"
    offsets, filled = {}, {}
    with using_scratch(), path.open("wb") as file:
        for name, result in results:
            mask = (unwritten or {}).get(name)
            value = zeroed(result, mask)
            if has_content(value) and (mask is None or not mask.all()):
                filled[name] = content_digest(value)
            offsets[name] = file.tell()
            pickle.dump(Output(value, mask), file, protocol=5)
    return Trial(sample, runtime.seconds, path, offsets, filled, resumes)


def affordable(trials: Iterable[Trial], seconds: float, most: int) -> list[Trial]:
    """The first trial, and those that fit a budget. Costs are estimates, so the choice repeats."""
    chosen: list[Trial] = []
    for trial in dict.fromkeys(trials):
        if not chosen or (trial.sample.cost < seconds and len(chosen) < most):
            chosen.append(trial)
            seconds -= trial.sample.cost
    return chosen
