"""Search by bisection. Each test must be false up to some item, and true from there on."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from typing import TypeVar

_T = TypeVar("_T")
_STRIDE_GROWTH = 4
_LOOK_AHEAD = (1.3, 1.2, 1.15, 1.1, 1.05, 1.02, 1.01)


def first_where(items: Sequence[_T], test: Callable[[_T], bool]) -> _T | None:
    """The first item that passes the test, if any does."""
    index = bisect.bisect_left(items, True, key=test)
    return items[index] if index < len(items) else None


def first_nearby(sizes: range, test: Callable[[int], bool], stride: int = 1) -> int | None:
    """Like `first_where`, but in growing strides from the start, so no far larger size is tried."""
    while sizes:
        near, sizes = sizes[:stride], sizes[stride:]
        if test(near[-1]):
            earlier = first_where(near[:-1], test)
            return near[-1] if earlier is None else earlier
        stride *= _STRIDE_GROWTH
    return None


def largest_within(fits: Callable[[int], bool], low: int, high: int) -> int | None:
    """The largest size that fits a budget, where the cost grows with the size but has dips."""
    found = None
    start = low if fits(low) else None
    while start is not None:
        too_large = first_nearby(range(start + 1, high + 1), lambda n: not fits(n), max(start, 1))
        found = high if too_large is None else too_large - 1
        # An allocator can pack a slightly larger input better.
        ahead = sorted({min(int(found * factor), high) for factor in _LOOK_AHEAD}, reverse=True)
        start = next((size for size in ahead if size > found + 1 and fits(size)), None)
    return found
