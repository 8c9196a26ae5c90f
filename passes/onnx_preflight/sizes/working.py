"""The sizes of one dim that meet some constraints, as far as trial sizes show."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnx_preflight.analysis import MAX_DIM, Symbol
from onnx_preflight.sizes.bisection import first_where
from onnx_preflight.sizes.constraints import Constraint
from onnx_preflight.sizes.nearest import find_sizes
from onnx_preflight.sizes.trials import (
    constants_in,
    searched_range,
    trial_sizes,
)

_USUAL_STEPS = frozenset({*range(2, 65), 128, 256, 512, 1024, 2048, 4096})
_EXAMPLES = 4
_LONG_RUN = 64  # trial sizes


@dataclass(frozen=True)
class WorkingSizes:
    """The sizes from `low` to `high` that leave `offset` when divided by `step`.

    Attributes:
        slack: This many sizes after each of them work too, as when a convolution drops them.
        examples: Some sizes that work, if the working sizes follow no such rule.
    """

    low: int
    high: int | None
    step: int = 1
    offset: int = 0
    slack: int = 0
    examples: tuple[int, ...] = ()

    @property
    def is_range(self) -> bool:
        return self.step == 1 and not self.examples

    def sizes(self) -> range:
        """A range that holds them all."""
        return range(self.low, (MAX_DIM if self.high is None else self.high) + 1, self.step)

    def nearest(self, size: int) -> int:
        """The largest working size that is at most `size`, or else the smallest."""
        if self.examples:
            return size
        size = size if self.high is None else min(size, self.high)
        return max(size - (size - self.offset) % self.step, self.low)

    def __str__(self) -> str:
        if self.examples:
            return f"some sizes only, such as {', '.join(map(str, self.examples))}"
        if self.is_range:
            return f"at least {self.low}" if self.high is None else f"{self.low}..{self.high}"
        text = f"multiples of {self.step}"
        if self.offset or self.slack:
            text += f" plus {self.offset}" + (f" to {self.offset + self.slack}" * bool(self.slack))
        if self.low > self.step:
            text += f" from {self.low}"
        return text if self.high is None else f"{text} up to {self.high}"


def working_sizes(constraints: Sequence[Constraint]) -> WorkingSizes | None:
    """For constraints that are all on one dim. None if no size is found that works."""
    first = constraints[0].symbols[0]  # the first constraint sees the dim's widest range
    name = first.name
    tried = sizes_to_try(first, constraints, {})
    # Count a size that works only by broadcasting a 1 if no other size works.
    for holds in (Constraint.holds_without_broadcast, Constraint.holds):

        def works(size: int, holds: Callable[..., bool] = holds) -> bool:
            return all(holds(constraint, {name: size}) for constraint in constraints)

        if good := [size for size in tried if works(size)]:
            return _described(tried, good, works, constraints)
    return None


def sizes_to_try(
    dim: Symbol, constraints: Sequence[Constraint], others: dict[str, int]
) -> list[int]:
    """The trial sizes of a dim, and those around the first few that the constraints accept."""
    span = searched_range(dim)
    sizes = set(trial_sizes(dim, [x for c in constraints for x in c.expressions]))
    without_broadcast = [constraint.without_broadcast for constraint in constraints]
    start = span.start
    for _ in range(3):
        free = {dim.name: range(start, span.stop)}
        found = (
            find_sizes(without_broadcast, others | {dim.name: start}, free)
            if start in span
            else None
        )
        if found is None:
            break
        sizes.update(found[dim.name] + step for step in (-1, 0, 1))
        start = found[dim.name] + 1
    return sorted(size for size in sizes if size in span)


def _described(
    tried: list[int],
    good: list[int],
    works: Callable[[int], bool],
    constraints: Sequence[Constraint],
) -> WorkingSizes:
    """Describe the sizes that work: as a range, else as multiples, else by examples."""
    good = _without_early_strays(tried, good)
    first, last = tried.index(good[0]), tried.index(good[-1])
    if last - first + 1 == len(good):  # no size between them fails
        low = first_where(range(tried[max(first - 1, 0)], good[0]), works) or good[0]
        if good[-1] == tried[-1]:
            return WorkingSizes(low, None)
        return WorkingSizes(low, _last(range(good[-1], tried[last + 1]), works))
    constants = constants_in(x for c in constraints for x in c.expressions)
    steps = sorted(step for step in {*_USUAL_STEPS, *constants, good[1] - good[0]} if step > 1)
    for is_offset in (False, True):
        for step in steps:
            offset = good[0] % step if is_offset else 0
            sizes = range(good[0] + (offset - good[0]) % step, tried[-1] + 1, step)
            if len(sizes) < 2 or not works(sizes[0]):
                continue
            high = None if works(sizes[-1]) else _last(sizes, works)
            within = sizes if high is None else sizes[: sizes.index(high) + 1]
            covers = high is None or high + step > good[-1]
            if covers and len(within) > 1 and all(map(works, within[:64])):
                return WorkingSizes(sizes[0], high, step, offset, _slack(within[:8], works))
    return WorkingSizes(good[0], None, examples=tuple(good[:_EXAMPLES]))


def _without_early_strays(tried: list[int], good: list[int]) -> list[int]:
    """Leave out the few small sizes that work before a long run, after which none works.

    A Split into 5 parts works at 4, 5, 8, 9, 10 and from 12 on, which is no rule of multiples.
    """
    gaps = set(tried[: tried.index(good[-1])]).difference(good)
    if gaps and max(gaps) < tried[0] + _LONG_RUN // 2:
        run = [size for size in good if size > max(gaps)]
        if len(run) >= _LONG_RUN:
            return run
    return good


def _slack(sizes: range, works: Callable[[int], bool]) -> int:
    """How many of the next sizes work, after each of these."""
    gaps = (more for more in range(1, sizes.step) if not all(works(n + more) for n in sizes))
    return next(gaps, 1) - 1


def _last(sizes: range, works: Callable[[int], bool]) -> int:
    """The end of the run of working sizes that `sizes` begins with."""
    failing = first_where(sizes, lambda size: not works(size))
    return sizes[-1] if failing is None else failing - sizes.step
