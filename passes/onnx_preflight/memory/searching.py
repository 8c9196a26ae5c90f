"""Searches over sizes: the nearest that a model accepts, and the largest within a budget."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from onnx_preflight.analysis import Requirement, symbols_of

_NEARBY = 1024  # sizes tried one by one, which finds any multiple up to this
_ROUNDS = 32
_LOOK_AHEAD = (1.3, 1.2, 1.15, 1.1, 1.05, 1.02, 1.01)


def lowered_to_run(
    requirements: Sequence[Requirement], sizes: Mapping[str, int], floors: Mapping[str, int]
) -> dict[str, int]:
    """`sizes` with the dims in `floors` lowered until the requirements hold, if that works."""
    found = dict(sizes)
    for _ in range(_ROUNDS):
        broken = next((r for r in requirements if not _holds(r, found)), None)
        if broken is None:
            return found
        names = [s.name for s in symbols_of((broken.left, broken.right)) if s.name in floors]
        options = [(name, _lowered(broken, found, name, floors[name])) for name in names]
        kept = [(size / found[name], name, size) for name, size in options if size is not None]
        if not kept:
            break
        _, name, size = max(kept)
        found[name] = size
    return dict(sizes)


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


def _holds(requirement: Requirement, sizes: Mapping[str, int]) -> bool:
    try:
        return requirement.holds(sizes)
    except KeyError:  # it depends on data
        return True
    except ArithmeticError:
        return False


def _lowered(broken: Requirement, sizes: Mapping[str, int], name: str, floor: int) -> int | None:
    trial = dict(sizes)

    def holds(size: int) -> bool:
        trial[name] = size
        return _holds(broken, trial)

    stop = max(floor, sizes[name] - _NEARBY)
    size = next(filter(holds, range(sizes[name] - 1, stop - 1, -1)), None)
    while size is None and stop > floor:
        stop, above = max(floor, stop // 2), stop
        size = _bisect(holds, stop, above) if holds(stop) else None
    return size


def _bisect(good: Callable[[int], bool], low: int, high: int) -> int:
    """A good size whose successor is not, given that `low` is good and `high` is not."""
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if good(middle) else (low, middle)
    return low
