"""One input that A accepts, with A's results kept on disk until B has run."""

from __future__ import annotations

import math
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from onnx_preflight.runtime import Feed, RunError
from onnx_preflight.verification.compare import Gap
from onnx_preflight.verification.inputs import Sample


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
        filled: The outputs of A that have content.
        file: Holds A's results.
        resumes: Whether A's random ops went on from the trial before, which saves a load.
        gap: Between the results of A and B.
        failure: Why B did not run.
        noise: The gap between A with the runtime's optimizations on and off.
    """

    sample: Sample
    seconds: float
    filled: set[str]
    file: Path
    resumes: bool
    gap: Gap = field(default_factory=Gap)
    failure: RunError | None = None
    noise: Gap | None = None

    @property
    def size(self) -> TrialSize:
        sizes = self.sample.dims.values()
        return TrialSize(0 in sizes, math.prod(max(size, 1) for size in sizes), sum(sizes))

    def keep(self, results: Feed) -> None:
        try:
            with self.file.open("wb") as file:
                pickle.dump(results, file, protocol=5)
        except OSError as error:
            raise RunError(f"its results cannot be kept in {self.file.parent}: {error}") from None

    def expected(self) -> Feed:
        with self.file.open("rb") as file:  # our own, in a private folder
            results: Feed = pickle.load(file)
        return results
