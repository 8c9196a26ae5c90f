"""Choose the inputs to run: the essential ones, those aimed at the difference, and then others.

Budgets are in estimated seconds, so the same seed gives the same inputs on every machine.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from onnx_preflight.dims import DimRange
from onnx_preflight.runtime import FailureKind, RunError, Runtime
from onnx_preflight.verification.inputs.aim import Aim, Edge
from onnx_preflight.verification.inputs.constraints import InputConstraints, Sizes
from onnx_preflight.verification.inputs.cost import CostModel
from onnx_preflight.verification.inputs.generator import InputGenerator, Recipe, Style
from onnx_preflight.verification.inputs.samples import Sample
from onnx_preflight.verification.inputs.sizes import SizeSpace
from onnx_preflight.verification.proof import Proof

# Runs the original, perhaps with a tighter time limit. Returns the share of outputs with content.
Attempt = Callable[[Sample, float | None], float]
_Plan = Iterator[object]  # yields after every step, so that it can be stopped or take turns

_BUDGET = 3.0  # for each stage of a search without a proof
_PROVEN_BUDGET = 0.5  # for all that follows the essential runs
_PROVEN_RUNS = 8
_MOST_RUNS = 100  # in each stage
_MOST_TRIES = 400  # to find an input that runs
_OPTIONAL_TIME_LIMIT = 15
_LIVE_BYTES = 2**28  # unless the user asks for more
_MODEST_BYTES = 2**24  # for sizes that nothing in the difference asks for
_COPIES = 4  # of the live bytes: as drawn, as fed, in the worker, and its allocator's slack

_GROWTH = (37, 131, 261, 521, 2053, 16411, 80021)
_ROUND_SIZES = (8, 16, 32, 64, 128, 256, 512, 1024, 224, 400, 576, 2048, 4096, 16000, 48000, 1)
_SAFE_STYLES = (Style.PLAIN, Style.POSITIVE, Style.ZEROS)
_VARIED_STYLES = (Style.LEFT_PADDED, Style.WIDE, Style.SILENT, Style.NEGATIVE, Style.FAINT)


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
        self._space, self._costs = SizeSpace(constraints, ranges), CostModel(constraints)
        self._runtime, self._attempt = runtime, attempt
        self._scores: dict[str, float] = {}
        self._errors: dict[str, str] = {}
        self._recipes: dict[Sample, Recipe] = {}
        self._aim: Aim | None = None
        self._spent, self._deadline = 0.0, math.inf
        self._stalls = self._crashes = 0
        self._most_bytes: float = _LIVE_BYTES

    def first(self) -> Recipe | None:
        """Stop at the first input that runs."""
        found = (self._find(picks, 0) for picks in self._generator.picks())
        return next(filter(None, found), None)

    def explore(self, other: InputConstraints, proof: Proof | None = None) -> None:
        """Run what the budget allows. `other` is the model to compare with."""
        paths = self._paths()
        base = next(filter(None, paths), None)
        if base is None:
            return
        bases = [base]
        for _ in self._essentials(base):
            pass
        if proof is not None and proof.proven:
            plans = [self._other_paths(paths, bases), self._basics(base), self._overrides(base)]
            self._spend(_PROVEN_BUDGET, _in_turns(plans), _PROVEN_RUNS - len(self._scores))
        else:
            self._aim = Aim(self._constraints, other, proof or Proof())
            self._explore_unproven(self._aim, paths, bases)
        self._range_ends(bases[:4])

    def search_on(self, samples: Sequence[Sample]) -> None:
        """Vary inputs on which values differ inside the models, so that an output may show it."""
        if self._aim is None:
            return
        starts = [self._recipes[sample] for sample in samples if sample in self._recipes]
        plans = []
        for start in starts[:2] + starts[-2:]:
            start = replace(start, draw=start.draw + 1)
            plans += [self._values(start, 3), self._marks(self._aim, start, shared=True)]
            plans += [self._scaled(start, (30, 1e-4, 1e3)), self._growth(start)]
        self._spend(self._budget(starts), _in_turns(plans))

    def _explore_unproven(
        self, aim: Aim, paths: Iterator[Recipe | None], bases: list[Recipe]
    ) -> None:
        base, budget = bases[0], self._budget(bases)
        self._spend(2 * budget, self._other_paths(paths, bases), 4 * _MOST_RUNS)
        plans = [self._basics(base), self._overrides(base), *map(self._essentials, bases[1:])]
        self._spend(budget, _in_turns(plans))

        aimed, shared = aim.edges(base.sizes)
        plans = []
        for start in bases[:4]:
            plans += [self._edges(start, aimed), self._marks(aim, start)]
            plans += [self._scaled(start, aim.scales())]
        self._spend(budget, _in_turns(plans))

        modest = max(_MODEST_BYTES, 64 * self._costs.at(base.sizes).live_bytes)
        self._most_bytes = min(modest, _LIVE_BYTES)
        plans = []
        for start in bases:
            plans += [self._values(start), self._growth(start), self._edges(start, shared)]
            plans += [self._basics(start)]
        self._spend(budget, _in_turns(plans))

    def _budget(self, bases: Sequence[Recipe]) -> float:
        """A slow model gets a few runs in each stage all the same."""
        return max([_BUDGET, *(3 * self._seconds(base.sizes) for base in bases[:1])])

    # Finding inputs that run at all.

    def _paths(self) -> Iterator[Recipe | None]:
        """For each setting of the inputs that choose a path, an input that runs, or None."""
        base = None
        for picks in self._generator.picks():
            found = self._move(replace(base, picks=picks), {}) if base else None
            if found is None and len(self._errors) < 2 * _MOST_TRIES:
                found = self._find(picks, 1)
            base = base or found
            yield found

    def _other_paths(self, paths: Iterator[Recipe | None], bases: list[Recipe]) -> _Plan:
        for found in paths:
            bases += [found] if found else []
            yield found

    def _find(self, picks: dict[str, object], good_score: float) -> Recipe | None:
        """The first input on which enough outputs have content, or else the best that ran."""
        best, best_score, runs, started = None, -1.0, 0, self._spent
        for recipe in itertools.islice(self._candidates(picks), _MOST_TRIES):
            if self._try(recipe):
                runs += 1
                if (score := self._scores[repr(recipe)]) > best_score:
                    best, best_score = recipe, score
            # An output may be empty on this path at any size.
            patience = 4 if best_score > 0 else 40
            spent = self._spent - started
            if (
                best_score >= good_score
                or runs >= patience
                or spent > _BUDGET * (1 if best else 10)
            ):
                break
            if best_score > 0 and spent > _PROVEN_BUDGET / 4:
                break
        return best

    def _candidates(self, picks: dict[str, object]) -> Iterator[Recipe]:
        """Ordinary values at a few sizes first, then what picky models want."""
        space, known = self._space, self._generator.symbols(picks)
        small = space.distinct(3 if self._seconds(space.distinct(7)) > _PROVEN_BUDGET / 3 else 7)

        def recipes(wishes: Iterable[Sizes], styles: Iterable[Style]) -> Iterator[Recipe]:
            for wanted in wishes:
                solved = space.solutions(wanted, (), known)
                for sizes in itertools.chain(solved, space.as_stated(wanted, ())):
                    if wanted is small or self._fits(sizes, small):
                        yield from (Recipe(sizes, style, picks) for style in styles)

        larger = (space.distinct(size, size) for size in (32, 512, 16000))
        round_sizes = [space.distinct(size, 0) for size in _ROUND_SIZES]
        one_row = [sizes | {n: 1 for n in small if n in space.rows} for sizes in round_sizes]
        plain = [Style.PLAIN]
        for recipe in itertools.chain(
            recipes([small], plain),
            recipes((s for s in larger if self._seconds(s) < _BUDGET / 10), plain),
            recipes([small], _SAFE_STYLES),
            recipes(round_sizes + one_row, plain),
            recipes(round_sizes, _SAFE_STYLES),
            (replace(r, draw=draw) for draw in range(1, 6) for r in recipes([small], Style)),
        ):
            if self._stalls:  # the smallest input is the last hope
                yield from recipes([dict.fromkeys(small, 1)], [Style.ZEROS])
                return
            if repr(recipe) not in self._errors:
                yield recipe

    # Varying an input that runs.

    def _essentials(self, base: Recipe) -> _Plan:
        """What always runs: a decoder's step at a long cache and its prefill; else sizes of 1."""
        space, padded = self._space, _styled(base, Style.LEFT_PADDED, 1)
        if not space.cache:
            yield self._move(base, dict.fromkeys(space.free, 1))
            return
        step = dict.fromkeys(space.new, 1)
        most = max(_PROVEN_BUDGET, 8 * self._seconds(base.sizes))
        yield self._grow(padded, space.cache, _GROWTH[:3], most, step) or self._move(base, step)
        yield self._move(padded, dict.fromkeys(space.cache, 0))

    def _basics(self, base: Recipe) -> _Plan:
        """Long, single and empty inputs, and different sizes for dims that only share a name."""
        space, twins = self._space, list(self._constraints.twins)
        twins = twins[:2] + twins[2:][-2:]  # a decoder has dozens, which are used alike
        most = min(max(_PROVEN_BUDGET / 16, 3 * self._seconds(base.sizes)), _PROVEN_BUDGET / 2)
        is_light = self._seconds(base.sizes) < _PROVEN_BUDGET / 50
        rows = {name: 3 for name in space.free if name in space.rows and is_light}
        yield self._roomy(_styled(base.at(rows), Style.LEFT_PADDED, 2), most)
        yield self._move(base, dict.fromkeys(space.free, 1))
        yield self._move(base, dict.fromkeys(space.new or space.long[-1:], 0))
        sizes = self._constraints.with_twins(base.sizes)
        apart = {twin: sizes[twin] + 1 + n for n, twin in enumerate(twins) if twin in sizes}
        apart = {twin: size for twin, size in apart.items() if space.allows({twin: size})}
        yield self._move(base.at(apart), {})
        yield self._try(_styled(base, Style.WIDE, 1))
        yield self._move(base, dict.fromkeys(space.free, 0))
        for size, name in itertools.product((1, 0), space.free[:8]):
            yield self._move(base, {name: size})
        for twin in apart:
            for size in (apart[twin], max(sizes[twin] - 1, 1)):
                yield self._move(base, {twin: size})

    def _overrides(self, base: Recipe) -> _Plan:
        every, steering = self._generator.overridable, self._generator.steering()
        for names in filter(None, ([name for name in every if name not in steering], every)):
            yield self._try(replace(base, overrides=tuple(names)))
        for (draw, style), name in itertools.product(enumerate(Style), steering[:16]):
            yield self._try(replace(base, overrides=(name,), style=style, draw=draw))

    def _edges(self, base: Recipe, edges: Iterable[Edge]) -> _Plan:
        for edge in edges:
            names = [edge.name] if edge.name else self._space.long[:4]
            for name, size in itertools.product(names, (edge.size + 1, edge.size, edge.size - 1)):
                if name in base.sizes and size > 1:
                    start = self._lean(replace(base, draw=size), {name: size})
                    yield self._move(start, {name: size}, or_above=size > edge.size)

    def _marks(self, aim: Aim, base: Recipe, *, shared: bool = False) -> _Plan:
        """Values around the thresholds: among ordinary ones, and then each in every element."""
        marks = {name: aim.marks(name, shared=shared) for name in self._constraints.axes}
        if not any(marks.values()):
            return
        base = self._roomy(base, self._seconds(base.sizes) * 1.1) or base
        values = {n: self._generator.around(n, found, base.sizes) for n, found in marks.items()}
        for is_kind in (math.isfinite, math.isinf, math.isnan):  # a NaN would hide the rest
            chosen = {name: list(filter(is_kind, found)) for name, found in values.items()}
            if any(chosen.values()):
                yield self._try(replace(base, marks=chosen))
        picks = ([{name: value} for value in found] for name, found in values.items())
        for pick in filter(None, itertools.chain(*itertools.zip_longest(*picks))):
            yield self._try(replace(base, picks=base.picks | pick))

    def _scaled(self, base: Recipe, scales: Iterable[float]) -> _Plan:
        for scale, style in itertools.product(scales, (Style.WIDE, Style.POSITIVE)):
            yield self._try(replace(_styled(base, style, 3), scale=scale))

    def _values(self, base: Recipe, rounds: int = 1) -> _Plan:
        roomy = self._roomy(base, 2 * self._seconds(base.sizes)) or base
        for draw, start in enumerate([roomy, base] * rounds, base.draw + 4):
            for style in (*_VARIED_STYLES, Style.POSITIVE, Style.PLAIN):
                yield self._try(replace(start, style=style, draw=draw))

    def _growth(self, base: Recipe) -> _Plan:
        space = self._space
        for size, name in itertools.product(_GROWTH, space.long[:4]):
            start = self._lean(replace(base, draw=base.draw + size), {name: size})
            yield self._move(start, {name: size}, or_above=True)
        for size, name in itertools.product((2, 3, 4), space.free[:8]):
            yield self._move(replace(base, draw=base.draw + size), {name: size})

    def _roomy(self, base: Recipe, seconds: float) -> Recipe | None:
        return self._grow(base, self._space.long, _GROWTH[:-1], seconds, {})

    def _grow(
        self, base: Recipe, names: list[str], sizes: Sequence[int], seconds: float, fixed: Sizes
    ) -> Recipe | None:
        """Run with some dims near the largest of `sizes` that takes at most so long."""
        known = self._generator.symbols(base.picks)
        tries = 0
        for size in reversed(sizes):
            wanted = (
                base.sizes
                | {name: size + size * (n % 4) // 3 for n, name in enumerate(names)}
                | fixed
            )
            if not names or self._seconds(wanted) > seconds:
                continue
            for found in self._space.solutions(wanted, fixed, known):
                if self._seconds(found) <= 2 * seconds and self._fits(found, base.sizes):
                    if self._try(base.at(found)):
                        return base.at(found)
                    tries += 1
            if tries > 8:
                break
        return None

    def _lean(self, base: Recipe, change: Sizes) -> Recipe:
        """The input with a single row, if the change makes it slow."""
        rows = {n: 1 for n in self._space.free if n in self._space.rows and n not in change}
        is_slow = self._seconds(base.sizes | change) > _BUDGET / 20
        return base.at(rows) if is_slow else base

    def _move(self, base: Recipe, change: Sizes, *, or_above: bool = False) -> Recipe | None:
        """The first input that runs with these sizes, and other dims following as they must."""
        recipes = self._moves(base, change, or_above=or_above)
        return next((r for r in recipes if self._fits(r.sizes, base.sizes) and self._try(r)), None)

    def _moves(self, base: Recipe, change: Sizes, *, or_above: bool = False) -> Iterator[Recipe]:
        space, known = self._space, self._generator.symbols(base.picks)
        wanted = base.sizes | change
        if not space.allows(change):
            return
        yield from map(base.at, space.solutions(wanted, change, known))
        if or_above:
            rounded = wanted | {name: -(-size // 32) * 32 for name, size in change.items()}
            for start in (wanted, rounded):
                yield from map(base.at, space.solutions(start, (), known))
        elif self._aim is not None:  # the analysis may be wrong, and the runs must not inherit that
            yield from map(base.at, space.as_stated(wanted, change))

    def _range_ends(self, bases: list[Recipe]) -> None:
        for name, bounds in self._space.ranges.items():
            for end in filter(None, (bounds.low, bounds.high)) if bounds.low != bounds.high else ():
                if why := self._reach(bases, {name: end}):
                    self.notes.append(f"{name}={end}, an end of its range, did not run: {why}")

    def _reach(self, bases: list[Recipe], change: Sizes) -> str | None:
        """Run with a dim at this size if the limits allow, or say why not."""
        reasons = []
        for base in bases:
            base = self._lean(base, change)
            stated = map(base.at, self._space.as_stated(base.sizes | change, change))
            for recipe in itertools.chain(self._moves(base, change), stated):
                cost = self._costs.at(recipe.sizes)
                if _COPIES * cost.live_bytes > self._runtime.memory_limit:
                    reasons.append("it would pass --memory-limit")
                elif cost.seconds > self._runtime.time_limit:
                    reasons.append("it would pass --time-limit")
                elif self._try(recipe):
                    return None
                else:
                    reasons.append(self._errors.get(repr(recipe), "earlier runs hit a limit"))
        return next(iter(reasons), "the given relations rule it out")

    # Running.

    def _seconds(self, sizes: Sizes) -> float:
        return self._costs.at(sizes).seconds

    def _fits(self, sizes: Sizes, base: Sizes) -> bool:
        """Whether the tensors are of a modest size, or not much larger than they have to be."""
        most = max(self._most_bytes, 1.5 * self._costs.at(base).live_bytes)
        return self._costs.at(sizes).live_bytes <= most

    def _spend(self, seconds: float, plan: _Plan, runs: int = _MOST_RUNS) -> None:
        self._deadline, most = self._spent + seconds, len(self._scores) + runs
        for _ in plan if runs > 0 else ():
            if len(self._scores) >= most or self._spent >= self._deadline:
                break
        self._deadline = math.inf

    def _sample(self, recipe: Recipe) -> Sample:
        feed, resized = partial(self._generator.feed, recipe), partial(self._shrunk, recipe)
        sample = Sample(recipe.sizes, feed, resized=resized, cost=self._seconds(recipe.sizes))
        self._recipes[sample] = recipe
        return sample

    def _shrunk(self, recipe: Recipe, sizes: Sizes) -> Sample:
        """The sample at smaller sizes, with the dims that follow from them smaller too."""
        change = {name: size for name, size in sizes.items() if size != recipe.sizes[name]}
        for moved in self._moves(recipe, change):
            if all(size <= recipe.sizes[name] for name, size in moved.sizes.items()):
                return self._sample(moved)
        return self._sample(recipe)

    def _try(self, recipe: Recipe) -> bool:
        """Whether the input runs. It is not tried if it would overdraw the budget."""
        key, cost = repr(recipe), self._costs.at(recipe.sizes)
        if key in self._scores or key in self._errors:
            return key in self._scores
        if self._stalls >= 2 or self._crashes >= 6 or self._spent + cost.seconds > self._deadline:
            return False
        try:
            if cost.input_bytes * _COPIES > self._runtime.memory_limit:
                raise RunError("the inputs alone would pass the memory limit", FailureKind.MEMORY)
            if reason := self._constraints.stray_memory(recipe.sizes):
                raise RunError(reason)
            time_limit = None if self._deadline == math.inf else _OPTIONAL_TIME_LIMIT + cost.seconds
            self._scores[key] = self._attempt(self._sample(recipe), time_limit)
        except RunError as error:
            self._errors[key] = str(error)
            self._spent += cost.seconds / 8  # most inputs are rejected early
            self._stalls += error.kind.is_limit
            self._crashes += error.kind is FailureKind.CRASH
            is_graver = error.kind is not FailureKind.REJECTED
            if self.error is None or (is_graver and self.error.kind is FailureKind.REJECTED):
                self.error = error
            return False
        self._spent += cost.seconds
        return True


def _styled(base: Recipe, style: Style, draw: int) -> Recipe:
    """Another draw, in another style unless the model has rejected ordinary values."""
    return replace(base, style=style if base.style is Style.PLAIN else base.style, draw=draw)


def _in_turns(plans: Iterable[_Plan]) -> _Plan:
    pending = list(plans)
    while pending:
        plan = pending.pop(0)
        for step in itertools.islice(plan, 1):
            pending.append(plan)
            yield step
