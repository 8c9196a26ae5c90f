"""The search for sizes that meet a model's requirements, near the sizes that one wants.

1. Take a requirement that the sizes break.
2. Move each of its dims alone, and then all together, up and down, just far enough to meet it.
3. Continue from the sizes that are nearest to the wanted ones, until some break no requirement.

A dim that has moved never turns back. So 100 goes to 99 and on to 96 to be a multiple of both 3
and 4, and two requirements cannot hand a dim back and forth for ever.
"""

from __future__ import annotations

import enum
import functools
import heapq
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from onnx_preflight.analysis import Atom, Expr, Int, Need, Requirement, evaluate, symbols_of
from onnx_preflight.sizes.bisection import first_nearby

_MOST_REPAIRS = 128  # broken requirements that one search works on
_LONGEST_PERIOD = 1024  # sizes tried one by one, for a requirement such as `N == N // 32 * 32`
_MOST_TRIED = 32 * _LONGEST_PERIOD  # sizes tried one by one in a whole search
_OPS_WITHOUT_ROUNDING = ("min", "max", "broadcast", "if", "product")
_AGAINST_PREFERENCE = 16  # a move against the preferred direction counts as this many


class Direction(enum.Enum):
    UP = 1
    DOWN = -1


def find_sizes(
    requirements: Iterable[Requirement],
    wanted: Mapping[str, int],
    free: Mapping[str, range],
    prefer: Direction = Direction.UP,
) -> dict[str, int] | None:
    """Sizes near `wanted` that meet the requirements. None is no proof that there are none.

    Args:
        requirements: Those on a symbol that `wanted` does not name are taken as met.
        wanted: A size for each dim.
        free: The dims that may change, each with the sizes that it may take. The rest are fixed.
        prefer: The way that dims should move. To rule the other way out, narrow their ranges.
    """
    return search_sizes(requirements, wanted, free, prefer).sizes


class Found(NamedTuple):
    """Without sizes, the search either tried all its moves, or it `gave_up` at a limit."""

    sizes: dict[str, int] | None
    gave_up: bool = False


def search_sizes(
    requirements: Iterable[Requirement],
    wanted: Mapping[str, int],
    free: Mapping[str, range],
    prefer: Direction = Direction.UP,
) -> Found:
    """As `find_sizes`, and with the reason where it finds none."""
    ranges = {name: sizes for name, sizes in free.items() if name in wanted}
    start = dict(wanted) | {name: _clamp(wanted[name], sizes) for name, sizes in ranges.items()}
    decidable = [
        requirement
        for requirement in distinct_requirements(requirements)
        if all(symbol.name in wanted for symbol in requirement.symbols)
    ]
    readers: dict[str, list[int]] = {name: [] for name in wanted}  # as places in `decidable`
    for place, requirement in enumerate(decidable):
        for symbol in requirement.symbols:
            readers[symbol.name].append(place)
    choices = functools.cache(lambda place: len(_free_dims(decidable[place], ranges)))
    queue = [_Candidate(0.0, start, ranges, suspects=range(len(decidable)))]
    seen = {tuple(start.values())}
    repairs, tries = 0, iter(range(_MOST_TRIED))
    while queue:
        nearest = heapq.heappop(queue)
        unmet = (at for at in nearest.suspects if not is_met(decidable[at], nearest.sizes))
        if (first := next(unmet, None)) is None:
            return Found(nearest.sizes)
        repairs += 1
        if repairs > _MOST_REPAIRS:
            continue  # repair no more, but a candidate in the queue may need no repair
        broken = [first, *unmet]
        # Fewest choices first: `past + new <= 448` is settled before `mask = past + new`.
        tightest = decidable[min(broken, key=choices)]
        for sizes, narrowed in _repairs(tightest, nearest, tries):
            if tuple(sizes.values()) not in seen:
                seen.add(tuple(sizes.values()))
                moved = (name for name, size in sizes.items() if size != nearest.sizes[name])
                suspects = sorted({*broken, *(at for name in moved for at in readers[name])})
                distance = _distance(start, sizes, prefer)
                heapq.heappush(queue, _Candidate(distance, sizes, narrowed, suspects))
    return Found(None, gave_up=repairs > _MOST_REPAIRS or next(tries, None) is None)


def distinct_requirements(requirements: Iterable[Requirement]) -> list[Requirement]:
    """Each relation once, at the first node that needs it."""
    first: dict[tuple[Need, Int, Int, tuple[Int, ...]], Requirement] = {}
    for found in requirements:
        first.setdefault((found.need, found.left, found.right, found.guards), found)
    return list(first.values())


def is_met(requirement: Requirement, sizes: Mapping[str, int]) -> bool:
    try:
        return requirement.holds(sizes)
    except (ArithmeticError, ValueError):  # a size is undefined, as after a division by 0
        return False


@dataclass(frozen=True, order=True)
class _Candidate:
    """Sizes to continue from.

    Attributes:
        ranges: What each free dim may still become.
        suspects: The places of the requirements that were broken before, or whose dims have moved.
    """

    distance: float
    sizes: dict[str, int] = field(compare=False)
    ranges: dict[str, range] = field(compare=False)
    suspects: Sequence[int] = field(compare=False)


@dataclass(frozen=True)
class _Move:
    """Some dims moving in step, away from `start`. Each stops at the end of its range."""

    start: _Candidate
    names: tuple[str, ...]
    direction: Direction

    @property
    def length(self) -> int:
        end = -1 if self.direction is Direction.UP else 0
        sizes, ranges = self.start.sizes, self.start.ranges
        return max(abs(ranges[n][end] - sizes[n]) // ranges[n].step for n in self.names)

    @property
    def steps(self) -> range:
        return range(1, self.length + 1)

    def sizes_after(self, steps: int) -> dict[str, int]:
        sizes = dict(self.start.sizes)
        for name in self.names:
            allowed = self.start.ranges[name]
            sizes[name] = _clamp(sizes[name] + steps * allowed.step * self.direction.value, allowed)
        return sizes

    def ranges_ahead(self, sizes: Mapping[str, int]) -> dict[str, range]:
        ranges = dict(self.start.ranges)
        for name in self.names:
            here = ranges[name].index(sizes[name])
            is_up = self.direction is Direction.UP
            ranges[name] = ranges[name][here:] if is_up else ranges[name][: here + 1]
        return ranges


def _repairs(
    broken: Requirement, start: _Candidate, tries: Iterator[int]
) -> Iterator[tuple[dict[str, int], dict[str, range]]]:
    """For each way to move, the nearest sizes that meet one requirement, and the ranges left."""
    names = _free_dims(broken, start.ranges)
    for direction in Direction:
        moves = [_Move(start, (name,), direction) for name in names]
        stops = [(move, _steps_to_meet(broken, move, tries)) for move in moves]
        # `past + new <= 448` needs both to move, if each is above that alone.
        if len(names) > 1 and all(steps is None for _, steps in stops):
            together = _Move(start, names, direction)
            stops.append((together, _steps_to_meet(broken, together, tries)))
        for move, steps in stops:
            if steps is not None:
                sizes = move.sizes_after(steps)
                yield sizes, move.ranges_ahead(sizes)


def _steps_to_meet(broken: Requirement, move: _Move, tries: Iterator[int]) -> int | None:
    def is_enough(steps: int) -> bool:
        return is_met(broken, move.sizes_after(steps))

    if broken.need is Need.MULTIPLE or _may_oscillate(broken.left - broken.right, move.names):
        for steps, _ in zip(move.steps[:_LONGEST_PERIOD], tries):
            if is_enough(steps):
                return steps
    crossing = _steps_to_cross(broken, move)
    if crossing is not None and is_enough(crossing):
        return crossing
    # The sides never meet, but one may become a 1 that broadcasts, or the node may stop running.
    return first_nearby(move.steps, is_enough) if is_enough(move.length) else None


def _steps_to_cross(broken: Requirement, move: _Move) -> int | None:
    """Where the left side reaches the right one, or the next multiple of it."""

    def sides(steps: int) -> tuple[int, int]:
        sizes = move.sizes_after(steps)
        return evaluate(broken.left, sizes), evaluate(broken.right, sizes)

    def has_crossed(steps: int) -> bool:
        left, right = sides(steps)
        if broken.need is Need.MULTIPLE:
            return left % right == 0 or left // right != first_left // first_right
        return left >= right if first_left < first_right else left <= right

    try:
        first_left, first_right = sides(0)
        return first_nearby(move.steps, has_crossed)
    except (ArithmeticError, ValueError):
        return None


def _may_oscillate(x: Int, names: tuple[str, ...]) -> bool:
    """Whether the dims are divided, and both added and subtracted, as in `N - 32 * (N // 32)`."""
    if not isinstance(x, Expr):
        return False
    atoms = (part for part in (x, *x.nested) if isinstance(part, Atom))
    if all(atom.op.name in _OPS_WITHOUT_ROUNDING for atom in atoms):
        return False
    for part in (x, *x.nested):
        signs = {
            coefficient > 0
            for factors, coefficient in part.terms
            if any(symbol.name in names for factor in factors for symbol in factor.symbols)
        }
        if len(signs) > 1:
            return True
    return False


def _distance(start: Mapping[str, int], sizes: Mapping[str, int], prefer: Direction) -> float:
    """By ratio, so that 1,000 is nearer to 990 than 5 is to 4."""
    total = 0.0
    for name, size in sizes.items():
        change = math.log((size + 1) / (start[name] + 1)) * prefer.value
        total += change if change > 0 else -change * _AGAINST_PREFERENCE
    return total


def _free_dims(requirement: Requirement, ranges: Mapping[str, range]) -> tuple[str, ...]:
    names = (symbol.name for symbol in symbols_of((requirement.left, requirement.right)))
    return tuple(name for name in dict.fromkeys(names) if name in ranges)


def _clamp(size: int, sizes: range) -> int:
    """The first of the sizes from `size` up, or else the last."""
    return min(max(size + (sizes.start - size) % sizes.step, sizes[0]), sizes[-1])
