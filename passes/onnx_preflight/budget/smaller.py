"""The largest size that fits, for a model that does not fit at its bounds.

A smaller size gets other regions and other blocks, so only a whole new fit can tell its peak. That
is dear, so each size is aimed at the budget by the peaks before it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

_TRIALS = 3
_TRIALS_WITHOUT_SUCCESS = 5
_SAFETY = 0.95  # for each size that did not fit
_WORTH_A_TRIAL = 1.1  # times the largest size that fits so far
_EXPONENTS = (0.5, 2.0)


class Reached(NamedTuple):
    """A size that the model runs at, and its peak there without the part that no size changes."""

    size: int
    bytes: int


def largest_fitting(
    reach: Callable[[int], Reached | None], over: Reached, room: int, exponent: float
) -> int | None:
    """The largest size that was tried and is within the room.

    Args:
        reach: Fits the model at a size, or at the nearest below that runs. None if there is none.
        over: A size that does not fit.
        exponent: A first guess at the power of the size with which the peak grows.
    """
    fitting, last, failures = 0, over, 1
    for trial in range(_TRIALS_WITHOUT_SUCCESS):
        share = _SAFETY**failures * room / max(last.bytes, 1)
        size = max(int(last.size * share ** (1 / exponent)), 1)
        if size >= over.size:
            size = (fitting + over.size) // 2
        if size <= _WORTH_A_TRIAL * fitting or (fitting and trial >= _TRIALS):
            break
        if (reached := reach(size)) is None or reached.size <= fitting:
            break
        if reached.bytes <= room:
            fitting = reached.size
        else:
            over, failures = reached, failures + 1
        if reached.size != last.size:
            growth = math.log(max(reached.bytes, 1) / max(last.bytes, 1), reached.size / last.size)
            exponent = min(max(growth, _EXPONENTS[0]), _EXPONENTS[1])
        last = reached
    return fitting or None
