"""Trying inputs on the original model: each at most once, and within a budget.

Budgets are in estimated seconds, so the same seed gives the same inputs on every machine.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial

from onnx_preflight.runtime import FailureKind, RunError, Runtime
from onnx_preflight.sizes import CostModel, InputConstraints, Sizes, SizeSpace
from onnx_preflight.verification.inputs.generator import InputGenerator, Recipe, Style
from onnx_preflight.verification.inputs.samples import Sample

# Runs the original, perhaps with a tighter time limit. Returns the share of outputs with content.
TryInput = Callable[[Sample, float | None], float]
RunPlan = Iterator[object]  # yields after every step, so that it can be stopped or take turns

BUDGET = 3.0  # for each stage of a search without a proof
PROVEN_BUDGET = 0.5  # for all that follows the essential runs
MOST_RUNS = 100  # in each stage
_OPTIONAL_SECONDS = 3  # for a run that may be left out, plus ten times what it should take
_LIVE_BYTES = 2**28  # unless the user asks for more
_MODEST_BYTES = 2**24  # for sizes that nothing in the difference asks for
_COPIES = 4  # of the live bytes: as drawn, as fed, in the worker, and its allocator's slack


class Attempts:
    """Hands inputs to `attempt`, and remembers how each went.

    Attributes:
        error: Why the original failed: the first crash or limit, or else the first rejection.
        recipes: What each sample was made from.
        spent: The estimated seconds of all attempts.
        stalls: How many attempts hit a limit, other than for their kind of values.
    """

    def __init__(
        self,
        generator: InputGenerator,
        constraints: InputConstraints,
        space: SizeSpace,
        runtime: Runtime,
        attempt: TryInput,
    ) -> None:
        self.error: RunError | None = None
        self.recipes: dict[Sample, Recipe] = {}
        self.spent = 0.0
        self.stalls = 0
        self._generator, self._constraints = generator, constraints
        self._space, self._costs = space, CostModel(constraints)
        self._runtime, self._attempt = runtime, attempt
        self._scores: dict[str, float] = {}
        self._errors: dict[str, str] = {}
        self._deadline = math.inf
        self._crashes = 0
        self._slowest = 0.0  # of the runs so far
        self._ran_at: list[Sizes] = []
        self._stalling_styles: set[Style] = set()
        self._most_bytes: float = _LIVE_BYTES

    @property
    def accepted(self) -> int:
        return len(self._scores)

    @property
    def rejected(self) -> int:
        return len(self._errors)

    def score(self, recipe: Recipe) -> float:
        """The share of outputs with content, for an input that ran."""
        return self._scores[repr(recipe)]

    def rejection(self, recipe: Recipe) -> str | None:
        return self._errors.get(repr(recipe))

    def limit_passed(self, sizes: Sizes) -> str | None:
        """The flag of a limit that a run is expected to pass."""
        cost = self._costs.at(sizes)
        if _COPIES * cost.live_bytes > self._runtime.memory_limit:
            return "--memory-limit"
        return "--time-limit" if cost.seconds > self._runtime.time_limit else None

    def stay_modest(self, base: Sizes) -> None:
        """From now on, `fits` accepts only sizes with small tensors."""
        modest = max(_MODEST_BYTES, 64 * self._costs.at(base).live_bytes)
        self._most_bytes = min(modest, _LIVE_BYTES)

    def forget_failures(self) -> None:
        """Go on trying inputs, although so many have stalled or crashed that we had given up."""
        self.stalls = self._crashes = 0

    def seconds(self, sizes: Sizes) -> float:
        return self._costs.at(sizes).seconds

    def input_bytes(self, sizes: Sizes) -> float:
        return self._costs.at(sizes).input_bytes

    def fits(self, sizes: Sizes, base: Sizes) -> bool:
        """Whether the tensors are of a modest size, or not much larger than they have to be."""
        most = max(self._most_bytes, 1.5 * self._costs.at(base).live_bytes)
        return self._costs.at(sizes).live_bytes <= most

    def spend(self, seconds: float, plan: RunPlan, runs: int = MOST_RUNS) -> None:
        self._deadline, most = self.spent + seconds, len(self._scores) + runs
        for _ in plan if runs > 0 else ():
            if len(self._scores) >= most or self.spent >= self._deadline:
                break
        self._deadline = math.inf

    def run(self, recipe: Recipe) -> bool:
        """Whether the input runs. It is not tried if it would overdraw the budget."""
        key, cost = repr(recipe), self._costs.at(recipe.sizes)
        if key in self._scores or key in self._errors:
            return key in self._scores
        if self.stalls >= 2 or self._crashes >= 6 or self.spent + cost.seconds > self._deadline:
            return False
        if _style_of(recipe) in self._stalling_styles:
            return False
        try:
            if cost.input_bytes * _COPIES > self._runtime.memory_limit:
                raise RunError("the inputs alone would pass the memory limit", FailureKind.MEMORY)
            if reason := self._constraints.stray_memory(recipe.sizes):
                raise RunError(reason)
            optional_limit = _OPTIONAL_SECONDS + 10 * max(cost.seconds, self._slowest)
            time_limit = None if self._deadline == math.inf else optional_limit
            self._scores[key] = self._attempt(self._sample(recipe), time_limit)
        except RunError as error:
            self._errors[key] = str(error)
            self.spent += cost.seconds / 8  # most inputs are rejected early
            if error.kind.is_limit:
                self._note_stall(recipe)
            self._crashes += error.kind is FailureKind.CRASH
            is_graver = error.kind is not FailureKind.REJECTED
            if self.error is None or (is_graver and self.error.kind is FailureKind.REJECTED):
                self.error = error
            return False
        self.spent += cost.seconds
        self._slowest = max(self._slowest, self._runtime.seconds)
        self._ran_at.append(recipe.sizes)
        return True

    def _note_stall(self, recipe: Recipe) -> None:
        """If these sizes ran before, blame the values: a speaking rate can make a run long."""
        style = _style_of(recipe)
        if style is not Style.PLAIN and recipe.sizes in self._ran_at:
            self._stalling_styles.add(style)
            if style is Style.WIDE:  # still larger values would do no better
                self._stalling_styles.add(Style.LARGE)
        else:
            self.stalls += 1

    def move(self, base: Recipe, change: Sizes, *, or_above: bool = False) -> Recipe | None:
        """The first input that runs with these sizes, and other dims following as they must."""
        if self.spent + self.seconds(dict.fromkeys(base.sizes, 0)) > self._deadline:
            return None  # the budget has no room for any run, and solving for sizes takes time
        recipes = self.moves(base, change, or_above=or_above)
        return next((r for r in recipes if self.fits(r.sizes, base.sizes) and self.run(r)), None)

    def moves(self, base: Recipe, change: Sizes, *, or_above: bool = False) -> Iterator[Recipe]:
        space, known = self._space, self._generator.symbols(base.picks)
        change = space.on_steps(change)
        wanted = base.sizes | change
        if not space.allows(change):
            return
        yield from map(base.at, space.solutions(wanted, change, known))
        if or_above:
            rounded = wanted | {name: -(-size // 32) * 32 for name, size in change.items()}
            for start in (wanted, rounded):
                yield from map(base.at, space.solutions(start, (), known))
        else:  # the analysis may be wrong to rule these sizes out
            yield from map(base.at, space.as_stated(wanted, change))

    def _sample(self, recipe: Recipe) -> Sample:
        sample = Sample(
            recipe.sizes,
            partial(self._generator.feed, recipe),
            recipe=repr(recipe),
            resized=partial(self._shrunk, recipe),
            cost=self.seconds(recipe.sizes),
            is_extreme=recipe.style is Style.LARGE or recipe.scale > 1,
        )
        self.recipes[sample] = recipe
        return sample

    def _shrunk(self, recipe: Recipe, sizes: Sizes) -> Sample:
        """The sample at smaller sizes, with the dims that follow from them smaller too."""
        change = {name: size for name, size in sizes.items() if size != recipe.sizes[name]}
        for moved in self.moves(recipe, change):
            if all(size <= recipe.sizes[name] for name, size in moved.sizes.items()):
                return self._sample(moved)
        return self._sample(recipe)


def _style_of(recipe: Recipe) -> Style:
    """Marks and scaled values reach beyond the usual ones, as wide values do."""
    is_beyond = bool(recipe.marks) or recipe.scale > 1
    return Style.WIDE if is_beyond and recipe.style is not Style.LARGE else recipe.style
