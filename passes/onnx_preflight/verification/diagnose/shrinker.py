"""Find the smallest sizes at which a difference still shows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from onnx_preflight.dims import DimRange
from onnx_preflight.runtime import FailureKind
from onnx_preflight.verification.runs import Comparison, Outcome

_SECONDS = 1.5  # of A's runs, as estimated
_MOST_RUNS = 600
_MOST_LOADS = 12  # a model with random ops is loaded for each run
_MOST_DIMS = 8


def shrink(comparison: Comparison, failed: Outcome, ranges: Mapping[str, DimRange]) -> Outcome:
    """An outcome whose grade is as bad, at sizes as small as we can find."""
    if failed.failure and failed.failure.kind is not FailureKind.REJECTED:
        return failed
    seconds = _SECONDS
    most_runs = _MOST_LOADS if comparison.a.stateful else _MOST_RUNS
    tried = {tuple(failed.trial.sample.dims.values())}
    while resized := failed.trial.sample.resized:
        samples = []
        for sizes in _smaller(failed.trial.sample.dims, ranges):
            key = tuple(sizes.values())
            if key not in tried and seconds > 0 and len(tried) <= most_runs:
                tried.add(key)
                samples.append(resized(sizes))
                seconds -= samples[-1].cost
        trials = comparison.run_a_on_each(samples)
        as_bad = [each for each in comparison.grade(trials) if each.gap.grade >= failed.gap.grade]
        smallest = next((each for each in as_bad if comparison.repeats(each.trial)), None)
        for trial in trials:
            trial.file.unlink()
        if smallest is None:
            break
        failed = smallest
    return failed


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
