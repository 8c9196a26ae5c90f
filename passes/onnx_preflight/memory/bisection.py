"""Bisection for the largest size within a budget."""

from __future__ import annotations

from collections.abc import Callable

_LOOK_AHEAD = (1.3, 1.2, 1.15, 1.1, 1.05, 1.02, 1.01)


def largest_within(fits: Callable[[int], bool], low: int, high: int) -> int | None:
    """The largest size that fits, for a cost that grows with the size, though not steadily."""
    if not fits(low):
        return None
    while True:
        step = max(low, 1)
        while low + step <= high and fits(low + step):
            low, step = low + step, step * 4
        low = _bisect(fits, low, min(low + step, high + 1))
        # An allocator can pack a slightly larger input better.
        ahead = sorted({min(int(low * factor), high) for factor in _LOOK_AHEAD}, reverse=True)
        further = next((size for size in ahead if size > low + 1 and fits(size)), None)
        if further is None:
            return low
        low = further


def _bisect(good: Callable[[int], bool], low: int, high: int) -> int:
    """A good size whose successor is not, given that `low` is good and `high` is not."""
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if good(middle) else (low, middle)
    return low
