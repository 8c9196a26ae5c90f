"""Choose the inputs to run: the essential ones, those aimed at the difference, and then others.

1. Always: small, distinct sizes; then a decoder's single step at a long cache and its prefill, or
   else sizes of 1.
2. A long input, sizes of 0 and 1, other branches, different sizes for axes that share a name, and
   vectors for scalars. With a proof this is the last stage, and has `PROVEN_BUDGET`.
3. Both sides of the bounds, divisors, type limits, rounding ties and branch conditions in the
   difference, and sizes at which the two models' shapes part.
4. Every kind of value, growing sizes, and the bounds that both models have.

Without a proof each stage has `BUDGET`. The ends of the user's ranges run last, outside any budget.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from onnx_preflight.dims import DimRange
from onnx_preflight.proof import Proof
from onnx_preflight.runtime import RunError, Runtime
from onnx_preflight.sizes import InputConstraints, Sizes, SizeSpace
from onnx_preflight.verification.inputs.aim import Aim
from onnx_preflight.verification.inputs.attempts import (
    BUDGET,
    MOST_RUNS,
    PROVEN_BUDGET,
    Attempts,
    RunPlan,
    TryInput,
)
from onnx_preflight.verification.inputs.generator import InputGenerator, Recipe, Style
from onnx_preflight.verification.inputs.marks import Marks
from onnx_preflight.verification.inputs.samples import Sample
from onnx_preflight.verification.inputs.variations import Variations

_PROVEN_RUNS = 8
_UNDECLARED_RUNS = 2  # of those, for inputs that go against their declarations
_MOST_TRIES = 400  # to find an input that runs
_ROUND_SIZES = (8, 16, 32, 64, 128, 256, 512, 1024, 224, 400, 576, 2048, 4096, 16000, 48000, 1)
_SAFE_STYLES = (Style.PLAIN, Style.POSITIVE, Style.ZEROS)


class InputSearch:
    """Chooses the inputs, and hands each to `attempt`.

    Attributes:
        notes: Wanted sizes that did not run.
    """

    def __init__(
        self,
        generator: InputGenerator,
        constraints: InputConstraints,
        ranges: Mapping[str, DimRange],
        runtime: Runtime,
        attempt: TryInput,
    ) -> None:
        self.notes: list[str] = []
        self._generator, self._constraints = generator, constraints
        self._space = SizeSpace(constraints, ranges)
        self._attempts = Attempts(generator, constraints, self._space, runtime, attempt)
        self._vary = Variations(generator, constraints, self._space, self._attempts)
        self._marks: Marks | None = None
        self._bases: list[Recipe] = []  # an input that runs, for each path through the model

    @property
    def error(self) -> RunError | None:
        """The most telling reason for which the original rejected an input."""
        return self._attempts.error

    def first(self) -> Recipe | None:
        """Stop at the first input that runs."""
        found = (self._find(picks, 0) for picks in self._generator.picks())
        return next(filter(None, found), None)

    def lengthened(self, recipe: Recipe, length: int) -> Recipe:
        """With each dim but the batch at about this length or more, if the model runs so."""
        change = {}
        for name in self._space.long:
            high = self._space.ranges[name].high
            if recipe.sizes[name] < (size := length if high is None else min(length, high)):
                change[name] = size
        return self._attempts.move(recipe, change, or_above=True) or recipe

    def explore_proven(self) -> None:
        """Run the few inputs that a proven pair gets."""
        paths = self._paths()
        if (base := self._start(paths, proven=True)) is None:
            return
        attempts, vary = self._attempts, self._vary
        # A model that has spent the budget on the essential runs gets one of the basic ones.
        basics = itertools.takewhile(lambda _: attempts.spent < PROVEN_BUDGET, vary.basics(base))
        usual = _in_turns([self._other_paths(paths), basics, vary.overrides(base)])
        deadline = attempts.spent + PROVEN_BUDGET
        attempts.spend(PROVEN_BUDGET, usual, _PROVEN_RUNS - _UNDECLARED_RUNS - attempts.accepted)
        left = deadline - attempts.spent
        attempts.spend(PROVEN_BUDGET / 2, vary.undeclared(base), _PROVEN_RUNS - attempts.accepted)
        attempts.spend(left, usual, _PROVEN_RUNS - attempts.accepted)  # any runs that remain
        self._range_ends()

    def explore_unproven(self, other: InputConstraints, proof: Proof) -> None:
        """Run what the budget allows. `other` is the model to compare with."""
        paths = self._paths()
        if (base := self._start(paths, proven=False)) is None:
            return
        bases, budget, vary = self._bases, self._budget(self._bases), self._vary
        self._marks = marks = Marks(self._constraints, other)
        self._attempts.spend(2 * budget, self._other_paths(paths), 4 * MOST_RUNS)
        plans = [vary.basics(base), vary.overrides(base), *map(vary.essentials, bases[1:])]
        plans += [*map(vary.undeclared, bases[:2]), vary.resized_defaults(base)]
        self._attempts.spend(budget, _in_turns(plans))

        aimed, shared = Aim(self._constraints, other, proof).edges(base.sizes)
        plans = []
        for start in bases[:4]:
            plans += [vary.edges(start, aimed), vary.marks(marks, start)]
            plans += [vary.extremes(start, marks.scales())]
        self._attempts.spend(budget, _in_turns(plans))

        self._attempts.stay_modest(base.sizes)
        plans = []
        for start in bases:
            plans += [vary.values(start), vary.growth(start), vary.edges(start, shared)]
            plans += [vary.basics(start)]
        self._attempts.spend(budget, _in_turns(plans))
        self._range_ends()

    def try_sizes(self, suspects: Sequence[Sizes]) -> None:
        """Run at the sizes at which a region of the models has contradicted the proof."""
        self._attempts.forget_failures()  # the ends of the user's ranges may have stalled
        self._attempts.spend(4 * self._budget(self._bases), self._at_suspects(suspects))

    def search_on(self, samples: Sequence[Sample]) -> None:
        """Vary inputs on which values differ inside the models, so that an output may show it."""
        if self._marks is None:
            return
        recipes = self._attempts.recipes
        starts = [recipes[sample] for sample in samples if sample in recipes]
        plans = []
        for start in starts[:2] + starts[-2:]:
            start = replace(start, draw=start.draw + 1)
            plans += [self._vary.values(start, 3), self._vary.marks(self._marks, start)]
            plans += [self._vary.extremes(start, (30, 1e-4, 1e3)), self._vary.growth(start)]
        self._attempts.spend(self._budget(starts), _in_turns(plans))

    def _start(self, paths: Iterator[Recipe | None], *, proven: bool) -> Recipe | None:
        """Find the first input that runs, and make the essential runs from it."""
        base = next(filter(None, paths), None)
        if base is not None:
            self._bases.append(base)
            for _ in self._vary.essentials(base, proven=proven):
                pass
        return base

    def _at_suspects(self, suspects: Sequence[Sizes]) -> RunPlan:
        for sizes, base in itertools.product(suspects, self._bases[:4]):
            dims = self._constraints.with_twins(base.sizes)
            change = {name: size for name, size in sizes.items() if name in dims}
            if self._space.allows(change) and not self._attempts.limit_passed(dims | change):
                yield self._attempts.run(base.at(change))

    def _budget(self, bases: Sequence[Recipe]) -> float:
        """A slow model gets a few runs in each stage all the same."""
        return max([BUDGET, *(3 * self._attempts.seconds(base.sizes) for base in bases[:1])])

    # Finding inputs that run at all.

    def _paths(self) -> Iterator[Recipe | None]:
        """For each setting of the inputs that choose a path, an input that runs, or None."""
        base = None
        for picks in self._generator.picks():
            found = self._attempts.move(replace(base, picks=picks), {}) if base else None
            if found is None and self._attempts.rejected < 2 * _MOST_TRIES:
                found = self._find(picks, 1)
            base = base or found
            yield found

    def _other_paths(self, paths: Iterator[Recipe | None]) -> RunPlan:
        for found in paths:
            self._bases += [found] if found else []
            yield found

    def _find(self, picks: dict[str, object], good_score: float) -> Recipe | None:
        """The first input on which enough outputs have content, or else the best that ran."""
        best, best_score, runs, started = None, -1.0, 0, self._attempts.spent
        for recipe in itertools.islice(self._candidates(picks), _MOST_TRIES):
            if self._attempts.run(recipe):
                runs += 1
                if (score := self._attempts.score(recipe)) > best_score:
                    best, best_score = recipe, score
            # An output may be empty on this path at any size.
            patience = 4 if best_score > 0 else 40
            spent = self._attempts.spent - started
            if best_score >= good_score or runs >= patience or spent > BUDGET * (1 if best else 10):
                break
            if best_score > 0 and spent > PROVEN_BUDGET / 4:
                break
        return best

    def _candidates(self, picks: dict[str, object]) -> Iterator[Recipe]:
        """Ordinary values at a few sizes first, then what picky models want."""
        space, known = self._space, self._generator.symbols(picks)
        is_slow = self._attempts.seconds(space.distinct(7)) > PROVEN_BUDGET / 3
        small = space.distinct(3 if is_slow else 7)

        def recipes(wishes: Iterable[Sizes], styles: Iterable[Style]) -> Iterator[Recipe]:
            for wanted in wishes:
                solved = space.solutions(wanted, (), known)
                for sizes in itertools.chain(solved, space.as_stated(wanted, ())):
                    if wanted is small or self._attempts.fits(sizes, small):
                        yield from (Recipe(sizes, style, picks) for style in styles)

        larger = (space.distinct(size, size) for size in (32, 512, 16000))
        round_sizes = [space.distinct(size, 0) for size in _ROUND_SIZES]
        one_row = [sizes | {n: 1 for n in small if n in space.rows} for sizes in round_sizes]
        plain = [Style.PLAIN]
        for recipe in itertools.chain(
            recipes([small], plain),
            recipes((s for s in larger if self._attempts.seconds(s) < BUDGET / 10), plain),
            recipes([small], _SAFE_STYLES),
            recipes(round_sizes + one_row, plain),
            recipes(round_sizes, _SAFE_STYLES),
            (replace(r, draw=draw) for draw in range(1, 6) for r in recipes([small], Style)),
        ):
            if self._attempts.stalls:  # the smallest input is the last hope
                yield from recipes([dict.fromkeys(small, 1)], [Style.ZEROS])
                return
            if self._attempts.rejection(recipe) is None:
                yield recipe

    # The ends of the user's ranges.

    def _range_ends(self) -> None:
        for name, bounds in self._space.ranges.items():
            for end in filter(None, (bounds.low, bounds.high)) if bounds.low != bounds.high else ():
                if why := self._reach({name: end}):
                    self.notes.append(f"{name}={end}, an end of its range, did not run: {why}")

    def _reach(self, change: Sizes) -> str | None:
        """Run with a dim at this size if the limits allow, or say why not."""
        reasons = []
        for base in self._bases[:4]:
            base = self._vary.lean(base, change)
            stated = map(base.at, self._space.as_stated(base.sizes | change, change))
            for recipe in itertools.chain(self._attempts.moves(base, change), stated):
                if flag := self._attempts.limit_passed(recipe.sizes):
                    reasons.append(f"it would pass {flag}")
                elif self._attempts.run(recipe):
                    return None
                else:
                    reasons.append(self._attempts.rejection(recipe) or "earlier runs hit a limit")
        return next(iter(reasons), "the given relations rule it out")


def _in_turns(plans: Iterable[RunPlan]) -> RunPlan:
    pending = list(plans)
    while pending:
        plan = pending.pop(0)
        for step in itertools.islice(plan, 1):
            pending.append(plan)
            yield step
