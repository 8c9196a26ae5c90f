"""Search for inputs that the original accepts, at sizes that expose bugs, within a budget."""

from __future__ import annotations

import itertools
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

from onnx_preflight.dims import DimRange
from onnx_preflight.runtime import FailureKind, RunError, Runtime
from onnx_preflight.verification.inputs.constraints import InputConstraints
from onnx_preflight.verification.inputs.generator import SAFE_STYLES, STYLES, InputGenerator, Recipe
from onnx_preflight.verification.inputs.samples import Sample
from onnx_preflight.verification.inputs.sizes import SizeSpace, upward

# Runs the original, perhaps with a tighter time limit. Returns the share of outputs with content.
Attempt = Callable[[Sample, float | None], float]
Plan = Iterator[object]  # yields after every step, so that plans can take turns

_BUDGET = 5.0  # processor seconds for the original's runs
_ESSENTIAL = 8  # budgets, for the inputs that we do not want to go without
_MOST_RUNS = 400
_MOST_TRIES = 1500  # to find the first input that runs
_GROWTH = (37, 2053, 80021, 131, 521, 16411)
_MOST_GROWN = 2**21  # elements; only a bound in the graph or in a range leads further
_BYTES_EACH = 16  # of an input's elements: as drawn, as fed, and in the worker
_NUMBER = re.compile(r"(?<![\w/.])\d{1,7}\b")


class InputSearch:
    """Chooses the inputs, and hands each to `attempt`.

    Attributes:
        error: The most telling reason for which the original rejected an input.
        notes: Wanted sizes that did not run.
    """

    def __init__(
        self,
        generator: InputGenerator,
        constraints: InputConstraints,
        ranges: Mapping[str, DimRange],
        runtime: Runtime,
        attempt: Attempt,
    ) -> None:
        self.error: RunError | None = None
        self.notes: list[str] = []
        self._generator, self._constraints = generator, constraints
        self._space = SizeSpace(generator, constraints, ranges)
        self._runtime, self._attempt = runtime, attempt
        self._scores: dict[str, float] = {}
        self._errors: dict[str, str] = {}
        self._costs: list[tuple[int, float]] = []  # the work and the seconds of each good run
        self._sizes: list[dict[str, int]] = []  # and its sizes
        self._stalls = self._crashes = 0
        self._started = runtime.spent

    def first(self) -> Recipe | None:
        """Stop at the first input that runs."""
        found = (self._find(picks, need_content=False) for picks in self._generator.picks())
        return next(filter(None, found), None)

    def explore(self, other: InputConstraints) -> None:
        """Try as much as the budget allows. `other` is the model to compare with."""
        bases: list[Recipe] = []
        for picks in self._generator.picks():
            if bases and self._try(again := replace(bases[0], picks=picks)):
                bases.append(again)
            elif len(self._errors) < 2 * _MOST_TRIES and (base := self._find(picks)):
                bases.append(self._spread(base))
            if self._over(_ESSENTIAL):
                break
        if not bases:
            return
        ours, theirs = (self._space.edges(g, bases[0].sizes) for g in (self._constraints, other))
        self._started = self._runtime.spent - sum(seconds for _, seconds in self._costs)
        self._take_turns([self._essentials(bases[0])], _ESSENTIAL)
        # A bound that only one of the models has is the likeliest place for a bug.
        self._take_turns([self._edges(bases[0], ours ^ theirs, 1.5)], 1.5)
        plans = [self._essentials(base) for base in bases[1:]]
        for base in bases:
            plans += [self._edges(base, ours | theirs, 1), self._growth(base), self._values(base)]
        self._take_turns(plans, 1)
        self._range_ends(bases[:4])

    def _take_turns(self, plans: Iterable[Plan], budgets: float) -> None:
        queue = deque(plans)
        while queue and not self._over(budgets) and len(self._costs) < _MOST_RUNS:
            plan = queue.popleft()
            if any(True for _ in itertools.islice(plan, 1)):
                queue.append(plan)

    # Finding an input that runs at all.

    def _find(self, picks: dict[str, object], need_content: bool = True) -> Recipe | None:
        """The first input whose outputs all have content, or else the best that ran."""
        best, runs, tries = None, len(self._scores) + 40, len(self._errors) + _MOST_TRIES
        for recipe in self._candidates(picks):
            if self._try(recipe) and (not best or self._score(recipe) > self._score(best)):
                best = recipe
            content = best and (self._score(best) == 1 or not need_content)
            if content or (best and (len(self._scores) > runs or self._over(1))):
                break
            if len(self._errors) > tries or self._over(_ESSENTIAL):
                break
        return best

    def _candidates(self, picks: dict[str, object]) -> Iterator[Recipe]:
        space = self._space
        leads: deque[tuple[Recipe, str]] = deque()
        kinds = {""}

        def offer(recipe: Recipe) -> Iterator[Recipe]:
            if not (self._scores or self._errors) or space.fits(recipe.sizes):
                yield recipe
                message = self._errors.get(repr(recipe), "")
                if (kind := _NUMBER.sub("", message)) not in kinds:  # the model got further
                    kinds.add(kind)
                    leads.append((recipe, message))

        for index, sizes in enumerate(space.guesses()):
            for style in SAFE_STYLES if index < 2 or index % 5 == 0 else ["plain"]:
                if self._stalls:  # the smallest input is the last hope
                    yield Recipe(space.clamped(dict.fromkeys(sizes, 1)), "zeros", picks)
                    return
                yield from offer(Recipe(sizes, style, picks))
        while leads:  # the runtime's message often holds the size that a node wants
            recipe, message = leads.popleft()
            numbers = dict.fromkeys(map(int, _NUMBER.findall(message)))
            for number, name, factor in itertools.product(numbers, space.free[:16], (1, 2)):
                for sizes in space.moves(recipe.sizes, [name], number * factor):
                    yield from offer(recipe.at(sizes))
        for draw in range(1, 40):
            yield from offer(Recipe(next(space.guesses()), STYLES[draw % len(STYLES)], picks, draw))

    def _spread(self, base: Recipe) -> Recipe:
        """Give dims that are equal different sizes, where the model lets us."""
        for name in self._space.free[:16]:
            size, others = base.sizes[name], [s for n, s in base.sizes.items() if n != name]
            if size in others and not self._over(2):
                options = [size + 1, size + 2, size + 3, size * 2, size * 3]
                recipes = (base.at({name: option}) for option in options if option not in others)
                base = next(filter(self._try, recipes), base)
        return base

    # Varying an input that runs.

    def _essentials(self, base: Recipe) -> Plan:
        groups = self._space.groups(base.sizes)
        for size in (1, 0):
            yield self._try(base.at(dict.fromkeys(self._space.free, size)))
            for group in groups[:8]:
                yield self._move(base, group, [size])
                for name in group[:4] if len(group) > 1 else ():  # a dim of 1 broadcasts
                    yield self._try(base.at({name: size}))
        yield self._try(replace(base, style="wide", draw=1))
        if every := tuple(self._generator.overridable):
            steering = self._generator.steering()
            weights = tuple(name for name in every if name not in steering)
            for overrides in filter(None, (weights, every)):
                yield self._try(replace(base, overrides=overrides))
            for (draw, style), name in itertools.product(enumerate(STYLES[::-1]), steering[:16]):
                yield self._try(replace(base, overrides=(name,), style=style, draw=draw))
        for step, group in enumerate(groups[:8]):  # no dim keeps one size throughout
            size = base.sizes[group[0]]
            larger = upward(max(2 * size + step % 2 - 1, 3))
            base = self._move(base, group, [*larger, size + 1, size - 1]) or base
            yield None

    def _edges(self, base: Recipe, edges: set[tuple[int, str]], budgets: float) -> Plan:
        tied = {name: group for group in self._space.groups(base.sizes) for name in group}
        for (edge, name), step in itertools.product(sorted(edges), (1, 0, -1)):
            if (size := edge + step) > 1:
                start, sizes = replace(base, draw=size), upward(size) if step > 0 else [size]
                yield self._move(self._one_row(start, name), tied[name], sizes, budgets)

    def _growth(self, base: Recipe) -> Plan:
        groups = self._space.groups(base.sizes)
        long = [group for group in groups if self._space.rows.isdisjoint(group)] or groups
        for size in _GROWTH:
            style = "wide" if size == 131 and base.style == "plain" else base.style
            grown = replace(base, draw=size, style=style)
            for step, group in enumerate(long[:4]):
                start = self._one_row(grown, group[0])
                larger = (start.sizes | dict.fromkeys(group, s) for s in upward(size + 34 * step))
                sizes = [s[group[0]] for s in larger if self._space.largest(s) <= _MOST_GROWN]
                grown = self._move(start, group, sizes, 1) or grown
                yield None
        for size, group in itertools.product((2, 3, 4), groups):
            yield self._move(replace(base, draw=size), group, [size], 1)

    def _values(self, base: Recipe) -> Plan:
        for draw in range(1, 30):  # only a cheap model gets past the first round
            if draw <= len(STYLES) or not self._over(1 / 8):
                yield self._try(replace(base, style=STYLES[draw % len(STYLES)], draw=draw + 1), 1)

    def _one_row(self, base: Recipe, name: str) -> Recipe:
        """For a slow model, the input with one row, which leaves more time for the dim `name`."""
        if self._predicted(base) < _BUDGET / 50:
            return base
        for group in self._space.groups(base.sizes):
            counts_rows = name not in group and not self._space.rows.isdisjoint(group)
            if counts_rows and any(ran[group[0]] == 1 for ran in self._sizes):
                return base.at(dict.fromkeys(group, 1))
        return base

    def _range_ends(self, bases: list[Recipe]) -> None:
        for name in self._space.free:
            bounds = self._space.ranges[name]
            for end in filter(None, (bounds.low, bounds.high)):
                if why := self._reach(bases, name, end):
                    self.notes.append(f"{name}={end}, an end of its range, did not run: {why}")

    def _reach(self, bases: list[Recipe], name: str, size: int) -> str | None:
        """Run with a dim at this size if the limits allow, or say why not."""
        reasons = []
        for base in bases:
            group = next(group for group in self._space.groups(base.sizes) if name in group)
            lean = self._one_row(base, name)
            for recipe in map(lean.at, self._space.moves(lean.sizes, group, size)):
                if _BYTES_EACH * self._space.largest(recipe.sizes) > self._runtime.memory_limit:
                    reasons.append("it would pass --memory-limit")
                elif self._predicted(recipe) > self._runtime.time_limit:
                    reasons.append("it would pass --time-limit")
                elif self._try(recipe):
                    return None
                elif repr(recipe) in self._errors:
                    reasons.append(self._errors[repr(recipe)])
        return next(iter(reasons), "earlier runs hit a limit")

    def _move(
        self, base: Recipe, group: list[str], sizes: Iterable[int], budgets: float | None = None
    ) -> Recipe | None:
        """The first input that runs with these dims at one of these sizes."""
        moves = (move for size in sizes for move in self._space.moves(base.sizes, group, size))
        recipes = map(base.at, filter(self._space.fits, moves))
        return next((recipe for recipe in recipes if self._try(recipe, budgets)), None)

    # Running.

    def _over(self, budgets: float, more: float = 0) -> bool:
        gave_up = self._stalls >= 2 or self._crashes >= 6
        return gave_up or self._runtime.spent - self._started + more > budgets * _BUDGET

    def _predicted(self, recipe: Recipe) -> float:
        """The seconds that a run will take, scaled from the largest so far."""
        work, seconds = max(self._costs, default=(1, 0))
        return max(seconds - 1e-3, seconds / 50) * self._space.work(recipe.sizes) / work

    def _score(self, recipe: Recipe) -> float:
        return self._scores[repr(recipe)]

    def _try(self, recipe: Recipe, budgets: float | None = None) -> bool:
        """Whether the input runs. With `budgets`, it is not tried if it would overdraw them."""
        key = repr(recipe)
        if key in self._scores or key in self._errors:
            return key in self._scores
        if self._stalls >= 2 or recipe.sizes != self._space.clamped(recipe.sizes):
            return False
        if budgets and self._over(budgets, 2 * self._predicted(recipe)):
            return False
        try:
            if _BYTES_EACH * self._generator.elements(recipe.sizes) > self._runtime.memory_limit:
                raise RunError("the inputs alone would pass the memory limit", FailureKind.MEMORY)
            if reason := self._constraints.stray_memory(recipe.sizes):
                raise RunError(reason)
            sample = self._generator.sample(recipe)
            self._scores[key] = self._attempt(sample, 3 * _BUDGET if budgets else None)
        except RunError as error:
            self._errors[key] = str(error)
            self._stalls += error.kind.is_limit
            self._crashes += error.kind is FailureKind.CRASH
            is_graver = error.kind is not FailureKind.REJECTED
            if self.error is None or (is_graver and self.error.kind is FailureKind.REJECTED):
                self.error = error
            return False
        self._costs.append((self._space.work(recipe.sizes), self._runtime.seconds))
        self._sizes.append(recipe.sizes)
        return True
