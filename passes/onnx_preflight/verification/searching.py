"""Search for inputs that the original accepts, at sizes that expose bugs, within a budget."""

from __future__ import annotations

import itertools
import math
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from onnx_preflight.dims import DimRange
from onnx_preflight.verification.generating import SAFE_STYLES, STYLES, Generator, Recipe
from onnx_preflight.verification.geometry import Geometry, Sizes
from onnx_preflight.verification.report import show_sizes
from onnx_preflight.verification.runtime import RunError, Runtime
from onnx_preflight.verification.samples import Sample

# Runs the original, perhaps with a tighter time limit. Returns the share of outputs with content.
Attempt = Callable[[Sample, float | None], float]

_BUDGET = 4.0  # processor seconds for the original's runs; the essential ones get eight times that
_MOST_RUNS = 400
_MOST_TRIES = 1500  # to find the first input that runs
_MOST_INPUT = 2**23  # elements, unless the user asks for more
_MOST_TENSOR = 2**26
_LADDER = (8, 16, 32, 64, 128, 256, 512, 1024, 224, 400, 576, 1536, 2048, 4096, 16000, 48000)
_GROWTH = (37, 131, 521, 2053, 16411, 80021)


class Search:
    """Chooses the inputs, and hands each to `attempt`.

    Attributes:
        error: The most telling reason for which the original rejected an input.
        notes: Wanted sizes that did not run.
    """

    def __init__(
        self,
        generator: Generator,
        geometries: Sequence[Geometry],
        ranges: Mapping[str, DimRange],
        runtime: Runtime,
        attempt: Attempt,
    ) -> None:
        self.error: RunError | None = None
        self.notes: list[str] = []
        self._generator, self._geometries, self._geometry = generator, geometries, geometries[0]
        self._runtime, self._attempt = runtime, attempt
        self._ranges = {name: ranges.get(name, DimRange()) for name in generator.names}
        self._free = [n for n, bounds in self._ranges.items() if bounds.low != bounds.high]
        self._scores: dict[str, float | None] = {}
        self._costs: list[tuple[int, float]] = []  # the work and the seconds of each good run
        self._last_error, self._stalls, self._crashes = "", 0, 0
        self._started = runtime.spent

    def first(self) -> Recipe | None:
        """Stop at the first input that runs."""
        found = (self._find(picks, False) for picks in self._generator.picks())
        return next(filter(None, found), None)

    def explore(self) -> None:
        bases: list[Recipe] = []
        for picks in self._generator.picks():
            if self._over(8) or (not bases and len(self._scores) > 2 * _MOST_TRIES):
                break
            if bases and self._try(again := replace(bases[0], picks=picks)):
                bases.append(again)
            elif len(self._scores) < _MOST_TRIES and (base := self._find(picks, True)):
                bases.append(self._spread(base))
        if not bases:
            return
        self._started = self._runtime.spent - sum(seconds for _, seconds in self._costs)
        self._take_turns([self._essentials(base) for base in bases[:1]], 8)
        extras = [itertools.chain(self._essentials(b), self._extras(b)) for b in bases[1:]]
        self._take_turns([self._extras(bases[0]), *extras], 1)
        self._range_ends(bases)

    def _take_turns(self, plans: Iterable[Iterator[object]], budgets: float) -> None:
        queue = deque(plans)
        while queue and not self._over(budgets) and len(self._costs) < _MOST_RUNS:
            plan = queue.popleft()
            if any(True for _ in itertools.islice(plan, 1)):
                queue.append(plan)

    def _over(self, budgets: float) -> bool:
        gave_up = self._stalls >= 2 or self._crashes >= 6
        return gave_up or self._runtime.spent - self._started > budgets * _BUDGET

    # Finding sizes that run at all.

    def _find(self, picks: dict[str, object], need_content: bool) -> Recipe | None:
        """The first input whose outputs all have content, or else the best that ran."""
        best: tuple[float, Recipe] | None = None
        tries, patience = len(self._scores) + _MOST_TRIES, 40
        for recipe in self._candidates(picks):
            score = self._score(recipe)
            if score is not None and (best is None or score > best[0]):
                best = score, recipe
            patience -= score is not None
            if best and (best[0] == 1 or not need_content or patience < 0 or self._over(1)):
                break
            if len(self._scores) > tries or self._over(8):
                break
        return best and best[1]

    def _candidates(self, picks: dict[str, object]) -> Iterator[Recipe]:
        pending: deque[tuple[Recipe, str]] = deque()
        seen: set[str] = set()

        def offer(recipe: Recipe) -> Iterator[Recipe]:
            recipe = recipe.at(self._clamped(recipe.sizes))
            if self._fits(recipe.sizes) or not self._scores:
                self._last_error = ""
                yield recipe
                # An error of a new kind means that the model got further.
                kind = re.sub(r"(?<![\w/.])\d+", "", self._last_error)
                if kind and kind not in seen:
                    seen.add(kind)
                    pending.append((recipe, self._last_error))

        for index, sizes in enumerate(self._guesses()):
            for style in SAFE_STYLES if index < 2 or index % 5 == 0 else ["plain"]:
                yield from offer(Recipe(sizes, style, picks))
            if self._stalls:  # the smallest input is the last hope
                yield from offer(Recipe(dict.fromkeys(sizes, 1), "zeros", picks))
                return
        while pending:
            recipe, message = pending.popleft()
            numbers = dict.fromkeys(map(int, re.findall(r"(?<![\w/.])\d{1,7}\b", message)))
            for number, name, factor in itertools.product(numbers, self._free[:16], (1, 2)):
                for sizes in self._moves(recipe.sizes, [name], number * factor):
                    yield from offer(recipe.at(sizes))
        first = next(self._guesses())
        for draw in range(1, 40):
            yield from offer(Recipe(first, STYLES[draw % len(STYLES)], picks, draw))

    def _guesses(self) -> Iterator[Sizes]:
        names, splits = self._generator.names, self._batch_guesses()
        small = itertools.cycle((7, 5, 9, 6, 11, 4, 13))
        batch = itertools.cycle((2, 3))
        distinct = self._clamped({n: next(batch if n in splits[0] else small) for n in names})
        yield distinct
        yield self._repaired(distinct)
        for size in (5, *_LADDER, 1, 2, 3, 4):
            for rows, batches in itertools.product((2, 1), splits):
                sizes = self._clamped({n: rows if n in batches else size for n in names})
                yield sizes
                yield self._repaired(sizes)
                if size in (5, 32):  # one dim may be the sum of two, or one more than another
                    for name, total in itertools.product(self._free[:8], (2 * size, size + 1)):
                        yield sizes | {name: total}

    def _batch_guesses(self) -> list[set[str]]:
        """Sets of dims that may count rows, and so stay small."""
        inputs = list(self._generator.axes.values())
        leading = {axes[0] for axes in inputs if len(axes) > 1 and isinstance(axes[0], str)}
        dynamic = [[axis for axis in axes if isinstance(axis, str)] for axes in inputs]
        return [leading, {names[0] for names in dynamic if names}, set()]

    def _spread(self, base: Recipe) -> Recipe:
        """Give dims that are equal different sizes, where the model lets us."""
        for name in self._free[:16]:
            size, others = base.sizes[name], [s for n, s in base.sizes.items() if n != name]
            if size in others and not self._over(2):
                options = [size + 1, size + 2, size + 3, size * 2, size * 3]
                trials = (base.at({name: option}) for option in options if option not in others)
                base = next(filter(self._try, trials), base)
        return base

    # Varying an input that runs. Each plan yields after every step, so that plans can take turns.

    def _groups(self, base: Recipe) -> list[list[str]]:
        """The dims that can vary. Those of one size are tied, for all that `_spread` could find."""
        groups: dict[int, list[str]] = {}
        for name in self._free:
            groups.setdefault(base.sizes[name], []).append(name)
        return list(groups.values())

    def _essentials(self, base: Recipe) -> Iterator[object]:
        groups = self._groups(base)
        for size in (1, 0):
            yield self._try(base.at(dict.fromkeys(self._free, size)))
            for group in groups:
                yield self._move(base, group, [size])
                for name in group[:4] if len(group) > 1 else ():  # a dim of 1 broadcasts
                    yield self._try(base.at({name: size}))
        yield self._try(replace(base, style="wide", draw=1))
        if every := tuple(self._generator.overridable):
            steering = self._generator.steering()
            weights = tuple(name for name in every if name not in steering)
            for overrides in filter(None, (weights, every)):
                yield self._try(replace(base, overrides=overrides))
            for draw, name in itertools.product(range(len(STYLES)), steering[:16]):
                style = STYLES[-draw - 1]
                yield self._try(replace(base, overrides=(name,), style=style, draw=draw))
        grown = base
        for step, group in enumerate(groups):  # no dim keeps one size throughout
            size = base.sizes[group[0]]
            grown = (
                self._move(grown, group, _from(2 * size + step % 2 - 1 if size > 1 else 3)) or grown
            )
            yield None

    def _extras(self, base: Recipe) -> Iterator[object]:
        groups, batches = self._groups(base), self._batch_guesses()[0]
        long = [group for group in groups if batches.isdisjoint(group)] or groups
        for draw, style in enumerate(STYLES[1:], 2):
            yield self._try(replace(base, style=style, draw=draw), affordable=True)
        edges = {edge for geometry in self._geometries for edge in geometry.edges(base.sizes)}
        tied = {name: group for group in groups for name in group}
        targets = [(e + step, tied[n]) for n, e in edges if n in tied for step in (-1, 0, 1)]
        targets += [(size, group) for size in (2, 3, 4) for group in groups]
        targets += [(size, []) for size in _GROWTH]
        grown, reached = base, set()
        for size, group in sorted(targets):
            if group and size >= 0 and (size, group[0]) not in reached:
                reached.add((size, group[0]))
                yield self._move(replace(base, draw=size), group, [size], affordable=True) or (
                    size > 8 and self._move(self._lean(base), group, [size], affordable=True)
                )
            for step, each in enumerate(() if group else long):
                if size > grown.sizes[each[0]]:
                    start = replace(grown, draw=size, style=("plain", "wide")[size == 131])
                    start = start if base.style == "plain" else replace(start, style=base.style)
                    grown = (
                        self._move(start, each, _from(size + 34 * step), affordable=True) or grown
                    )
                    yield None
        for draw in range(6, 30):  # cheap models get many more values
            recipe = replace(base, style=STYLES[draw % len(STYLES)], draw=draw)
            if self._runtime.spent - self._started < _BUDGET / 8:
                yield self._try(recipe, affordable=True)

    def _lean(self, base: Recipe) -> Recipe:
        """The input with one row, which leaves more of the budget for a long dim."""
        return base.at(self._clamped(dict.fromkeys(self._batch_guesses()[0], 1)))

    def _range_ends(self, bases: list[Recipe]) -> None:
        for name in self._free:
            for end in (self._ranges[name].low or None, self._ranges[name].high):
                if end is not None and not any(self._reach(base, name, end) for base in bases[:4]):
                    why = self._last_error or "it is past the time or memory limit"
                    self.notes.append(
                        f"{show_sizes({name: end})}, an end of its range, did not run: {why}"
                    )

    def _reach(self, base: Recipe, name: str, size: int) -> bool:
        self._last_error = ""
        group = next(group for group in self._groups(base) if name in group)
        for sizes in self._moves(base.sizes, group, size):
            elements = max(self._generator.elements(sizes), self._geometry.work(sizes)[1])
            room = elements * 16 < self._runtime.memory_limit and self._stalls < 2
            if room and self._predicted(sizes) < self._runtime.time_limit:
                self._scores = {k: v for k, v in self._scores.items() if v is not None}
                if self._try(base.at(sizes)):
                    return True
        return False

    def _move(
        self, base: Recipe, group: list[str], sizes: Iterable[int], affordable: bool = False
    ) -> Recipe | None:
        """The first input that runs with these dims at one of these sizes."""
        moves = (move for size in sizes for move in self._moves(base.sizes, group, size))
        recipes = (base.at(move) for move in moves if self._fits(move))
        return next((recipe for recipe in recipes if self._try(recipe, affordable)), None)

    def _moves(self, start: Sizes, group: list[str], size: int) -> Iterator[Sizes]:
        """Ways to give some dims a size: alone, or with other dims following."""
        moved = start | dict.fromkeys(group, size)
        yield moved
        yield self._repaired(moved, group)
        old = start[group[0]]
        for other in dict.fromkeys(start[name] for name in self._free[:8] if name not in group):
            if other >= old:
                followers = [n for n in self._free if start[n] == other and n not in group]
                yield moved | dict.fromkeys(followers, other + size - old)

    def _repaired(self, sizes: Sizes, fixed: Iterable[str] = ()) -> Sizes:
        return self._geometry.repaired(sizes, {*fixed, *sizes.keys() - self._free})

    # Running.

    def _clamped(self, sizes: Sizes) -> Sizes:
        def clamp(size: int, bounds: DimRange) -> int:
            return max(bounds.low, size if bounds.high is None else min(size, bounds.high))

        return {name: clamp(size, self._ranges[name]) for name, size in sizes.items()}

    def _fits(self, sizes: Sizes) -> bool:
        """Whether the tensors are of a modest size, or no larger than they have to be."""
        least = self._clamped(dict.fromkeys(sizes, 8))
        generator, geometry = self._generator, self._geometry
        if generator.elements(sizes) > max(_MOST_INPUT, generator.elements(least)):
            return False
        largest = geometry.work(sizes)[1]
        return largest <= _MOST_TENSOR or largest <= geometry.work(least)[1]

    def _work(self, sizes: Sizes) -> int:
        return max(self._geometry.work(sizes)[0] or math.prod(sizes.values()), 1)

    def _predicted(self, sizes: Sizes) -> float:
        """The seconds that a run will take, scaled from the largest so far."""
        work, seconds = max(self._costs, default=(1, 0))
        return max(seconds - 1e-3, seconds / 50) * self._work(sizes) / work

    def _try(self, recipe: Recipe, affordable: bool = False) -> bool:
        if recipe.sizes != self._clamped(recipe.sizes):
            return False
        if affordable and repr(recipe) not in self._scores:
            left = _BUDGET - (self._runtime.spent - self._started)
            if self._predicted(recipe.sizes) > left:
                return False
        return self._score(recipe, 4 * _BUDGET if affordable else None) is not None

    def _score(self, recipe: Recipe, time_limit: float | None = None) -> float | None:
        key = repr(recipe)
        if key not in self._scores and self._stalls < 2:
            try:
                self._scores[key] = self._attempt(self._generator.sample(recipe), time_limit)
                self._costs.append((self._work(recipe.sizes), self._runtime.seconds))
            except RunError as error:
                self._scores[key], self._last_error = None, str(error)
                self._stalls += error.kind in ("time", "memory")
                self._crashes += error.kind == "crash"
                if self.error is None or (error.kind != "rejected" == self.error.kind):
                    self.error = error
        return self._scores.get(key)


def _from(size: int) -> list[int]:
    """A size, and the next ones above it that picky models tend to take."""
    return list(dict.fromkeys(-(-size // step) * step for step in (1, 2, 8, 32, 64, 160, 512)))
