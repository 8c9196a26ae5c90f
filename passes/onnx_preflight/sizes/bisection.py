"""Bisection for the largest size within a budget."""

from __future__ import annotations

from collections.abc import Callable

_LOOK_AHEAD = (1.3, 1.2, 1.15, 1.1, 1.05, 1.02, 1.01)


def largest_within(fits: Callable[[int], bool], low: int, high: int) -> int | None:
    """The largest size that fits, for a cost that grows with the size, though not steadily."""
    if not fits(low):
        return None
    while True:
        low = _last_before_misfit(fits, low, high)
        # An allocator can pack a slightly larger input better.
        ahead = sorted({min(int(low * factor), high) for factor in _LOOK_AHEAD}, reverse=True)
        further = next((size for size in ahead if size > low + 1 and fits(size)), None)
        if further is None:
            return low
        low = further


def _last_before_misfit(fits: Callable[[int], bool], low: int, high: int) -> int:
    """A size that fits while the next does not, given that `low` fits."""
    step = max(low, 1)
    while low + step <= high and fits(low + step):
        low, step = low + step, step * 4
    misfit = min(low + step, high + 1)
    while misfit - low > 1:
        middle = (low + misfit) // 2
        if fits(middle):
            low = middle
        else:
            misfit = middle
    return low
