"""Find the smallest sizes at which a difference still shows."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

from onnx_preflight.dims import DimRange
from onnx_preflight.runtime import FailureKind, RunError
from onnx_preflight.verification.runs import Comparison, Trial

_SECONDS = 1.5  # of A's runs, as estimated
_MOST_RUNS = 600
_MOST_LOADS = 12  # a model with random ops is loaded for each run
_MOST_DIMS = 8


def shrink(comparison: Comparison, trial: Trial, ranges: Mapping[str, DimRange]) -> Trial:
    """A trial that fails as clearly, at sizes as small as we can find."""
    if trial.failure and trial.failure.kind is not FailureKind.REJECTED:
        return trial
    seconds = _SECONDS
    most_runs = _MOST_LOADS if comparison.a.stateful else _MOST_RUNS
    tried = {tuple(trial.sample.dims.values())}
    while resized := trial.sample.resized:
        accepted = []
        for sizes in _smaller(trial.sample.dims, ranges):
            key = tuple(sizes.values())
            if key not in tried and seconds > 0 and len(tried) <= most_runs:
                tried.add(key)
                sample = resized(sizes)
                seconds -= sample.cost
                with contextlib.suppress(RunError):
                    accepted.append(comparison.run_a(sample))
        if comparison.unwritten:
            comparison.mask_unwritten(accepted)
        as_clear = [t for t in comparison.grade(accepted) if t.gap.grade >= trial.gap.grade]
        smallest = next(filter(comparison.repeats, as_clear), None)
        for other in accepted:
            if other is not smallest:
                other.file.unlink()
        if smallest is None:
            break
        trial = smallest
    return trial


def _smaller(sizes: dict[str, int], ranges: Mapping[str, DimRange]) -> Iterator[dict[str, int]]:
    """Smaller sizes for each dim, and for all dims of one size together."""
    groups = [[name] for name in list(sizes)[:_MOST_DIMS]]
    groups += [[name for name in sizes if sizes[name] == size] for size in set(sizes.values())]
    for group in groups:
        low = max(1, *(ranges.get(name, DimRange()).low for name in group))
        for size in _steps_between(low, sizes[group[0]]):
            yield sizes | dict.fromkeys(group, size)


def _steps_between(low: int, size: int) -> list[int]:
    """The lowest few sizes, and steps that halve towards `size`, in rising order."""
    steps = set(range(low, low + 4))
    for shift in range(size.bit_length()):
        steps.add(size - ((size - low) >> shift))
        steps.add(size - 2**shift)
    return sorted(step for step in steps if low <= step < size)
