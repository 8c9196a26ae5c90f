"""The steps that make a model fit, from the cheapest on, each confirmed by a measurement."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from onnx_preflight import storage
from onnx_preflight.budget.choice import Cut
from onnx_preflight.budget.limits import Limits
from onnx_preflight.budget.report import BudgetError, BudgetReport, cut_remark, too_large
from onnx_preflight.budget.search import Finish, PieceSearch
from onnx_preflight.budget.smaller import Reached, largest_fitting
from onnx_preflight.copies import inlined
from onnx_preflight.dims import DimRange, dynamic_axes
from onnx_preflight.errors import InputError
from onnx_preflight.graph import opset_version
from onnx_preflight.memory import Plan, Planner
from onnx_preflight.pieces import (
    LEAST_OPSET,
    can_branch,
    piece_loops,
    put_in_branch,
    without_pieces,
)
from onnx_preflight.remarks import Remark, own_remarks
from onnx_preflight.rewrites import HideSizesPass, LazyWeightsPass
from onnx_preflight.runtime import RunError, Runtime
from onnx_preflight.units import show_bytes
from onnx_preflight.verification import Measurement, Probe

_MOST_OVERESTIMATE = 1.3  # so a model whose estimate is further over the budget is not measured
_WORTH_A_FILE = 0.02  # of the budget
_CORRECTIONS = 4  # searches for pieces, each aimed by the measurement of the one before
_SAFETY = 0.97
_LOWERED_DIMS = 2  # the largest ones, in the search for a size that would fit
_IN_BRANCH = Remark(
    "budget",
    "graph",
    True,
    "it runs as the branch of an If, so that later runs reuse the memory of the first",
)


@dataclass(frozen=True)
class Attempt:
    """A model as it would be written, with what was done to it for the budget."""

    model: ir.Model
    layout: storage.OutputLayout
    steps: tuple[Remark, ...] = ()
    cuts: tuple[Cut, ...] = ()
    is_lazy: bool = False


@dataclass(frozen=True)
class _Outcome:
    attempt: Attempt
    plan: Plan
    measured: Measurement | None

    @property
    def peak_bytes(self) -> int:
        if self.measured is None:
            return self.plan.ort_peak_bytes
        axes = dynamic_axes(self.attempt.model)
        if self.plan.sizes.keys() <= {name for a in axes for name in (a.declared, a.label)}:
            return self.measured.peak_bytes
        # Generated data may not reach the bound of a length that depends on data.
        return max(self.measured.peak_bytes, self.plan.ort_peak_bytes)


def fit(
    model: ir.Model, layout: storage.OutputLayout, limits: Limits
) -> tuple[Attempt, BudgetReport]:
    """The first attempt that is measured to be within the budget.

    Raises:
        InputError: A size has no upper bound.
        BudgetError: No attempt is.
    """
    with Runtime(limits.settings) as runtime:
        return _Fitter(limits, layout, runtime).fit(model)


class _Fitter:
    def __init__(self, limits: Limits, layout: storage.OutputLayout, runtime: Runtime) -> None:
        self._limits, self._layout, self._runtime = limits, layout, runtime
        self._failure: RunError | None = None

    def fit(self, model: ir.Model) -> tuple[Attempt, BudgetReport]:
        budget = self._limits.budget
        first = self._try(Attempt(model, self._layout), always_measure=True)
        best = self._best(first)
        if best.peak_bytes > budget:
            raise BudgetError(self._too_large(best))
        if best.measured is None:
            raise BudgetError(f"cannot confirm the peak, so nothing was written: {self._failure}")
        steps = [*best.attempt.steps, *map(cut_remark, best.attempt.cuts)]
        return best.attempt, BudgetReport(budget, first.measured, best.measured, steps)

    def _best(self, first: _Outcome) -> _Outcome:
        """The first outcome that is measured to be within the budget, or else the least."""
        least = first
        for outcome in self._outcomes(first):
            if outcome.measured is not None and outcome.peak_bytes <= self._limits.budget:
                return outcome
            least = min(least, outcome, key=lambda each: each.peak_bytes)
        if least.measured is None and least.peak_bytes > self._limits.budget:
            return self._try(least.attempt, always_measure=True)
        return least

    def _outcomes(self, first: _Outcome) -> Iterator[_Outcome]:
        yield first
        if piece_loops(first.attempt.model):  # of an earlier budget
            with own_remarks():
                whole = self._limits.rewritten(self._limits.ranges, keeps_casts=False)
            yield (first := self._try(Attempt(whole, self._layout)))
        yield from self._lowered(first, finish=())
        if self._limits.may_be_lazy:
            with own_remarks():
                narrow = self._limits.rewritten(self._limits.ranges, keeps_casts=True)
            step = _step("weights", "each 16-bit weight is cast just before its use")
            start = Attempt(narrow, first.attempt.layout, (step,), is_lazy=True)
            lazy = self._try(_finished(start, (_make_lazy,)))
            yield lazy
            yield from self._lowered(dataclasses.replace(lazy, attempt=start), (_make_lazy,))

    def _lowered(self, last: _Outcome, finish: Finish) -> Iterator[_Outcome]:
        """Take the steps that cost no time, then compute in pieces, and then in a branch too."""
        base = last.attempt
        for take_step in (self._hide_sizes, self._map_weights):
            if (further := take_step(base, last.plan)) is not None:
                base = further
                yield (last := self._try(_finished(base, finish)))
        if self._why_no_loops(base.model):
            return
        whole = inlined(without_pieces(base.model) or base.model)
        search = PieceSearch(whole, self._limits.dims, self._runtime)
        yield from self._in_pieces(search, base, last.plan, finish)
        if can_branch(whole):
            base = dataclasses.replace(base, steps=(*base.steps, _IN_BRANCH))
            finish = (*finish, put_in_branch)
            yield from self._in_pieces(search, base, last.plan, finish)
        if search.allow_more_overlap():
            yield from self._in_pieces(search, base, last.plan, finish)

    def _why_no_loops(self, model: ir.Model) -> str | None:
        target = self._limits.target
        if target is not None and not target.runs_loops:
            return f"{target.name} cannot run the Loop"
        if (opset_version(model.graph) or 0) < LEAST_OPSET:
            return f"the Loop needs an export at opset {LEAST_OPSET} or later"
        return None

    def _hide_sizes(self, attempt: Attempt, plan: Plan) -> Attempt | None:
        target, model = self._limits.target, attempt.model.clone()
        if target is not None and target.static_shapes:
            return None
        with own_remarks() as remarks:
            if not HideSizesPass()(model).modified:
                return None
        steps = (remark for remark in remarks if remark.applied)
        return dataclasses.replace(attempt, model=model, steps=(*attempt.steps, *steps))

    def _map_weights(self, attempt: Attempt, plan: Plan) -> Attempt | None:
        layout, inline = attempt.layout, plan.ort.copied_bytes["inline"]
        can_have_file = not layout.single_file and layout.format is storage.OutputFormat.BINARY
        if (
            not can_have_file
            or min(inline, plan.ort.load_copies_bytes) < _WORTH_A_FILE * self._limits.budget
        ):
            return None
        step = _step("weights", f"{show_bytes(inline)} are in a data file, which the runtime maps")
        layout = dataclasses.replace(layout, external_data=True)
        return dataclasses.replace(attempt, layout=layout, steps=(*attempt.steps, step))

    def _in_pieces(
        self, search: PieceSearch, base: Attempt, plan: Plan, finish: Finish
    ) -> Iterator[_Outcome]:
        room = self._limits.budget - _fixed_bytes(plan)
        least_tried = plan.ort.run_bytes
        for _ in range(_CORRECTIONS):
            found = search.within(min(room, int(_SAFETY * least_tried)), finish)
            if found.run_bytes >= least_tried:
                return
            least_tried = found.run_bytes
            attempt = dataclasses.replace(base, model=found.model, cuts=tuple(found.cuts))
            yield (last := self._try(attempt))
            if found.run_bytes > room:  # it was the least that there is
                return
            room = int(_SAFETY * (found.run_bytes - (last.peak_bytes - self._limits.budget)))

    def _try(self, attempt: Attempt, *, always_measure: bool = False) -> _Outcome:
        """Write the model as it would be published, plan it, and measure it if it may fit."""
        limits = self._limits
        with own_remarks(), storage.staged(attempt.model, attempt.layout) as staged:
            is_ort = attempt.layout.format is storage.OutputFormat.ORT
            plan = Planner(
                attempt.model if is_ort else storage.load(staged.path), limits.dims
            ).plan()
            _require_bounds(plan)
            may_fit = plan.ort_peak_bytes <= _MOST_OVERESTIMATE * limits.budget
            can_run = plan.ort_peak_bytes <= self._runtime.memory_limit
            if not may_fit and not (always_measure and can_run):
                return _Outcome(attempt, plan, None)
            try:
                with Probe(staged.path, limits.settings, limits.value_ranges) as probe:
                    return _Outcome(attempt, plan, probe.measure(plan.sizes))
            except RunError as error:
                self._failure = error
                return _Outcome(attempt, plan, None)

    def _too_large(self, least: _Outcome) -> str:
        message = too_large(self._limits.budget, least.peak_bytes, least.plan, self._way_out(least))
        if reason := self._why_no_loops(least.attempt.model):
            message += f" Nothing is computed in pieces, since {reason}."
        return message

    def _way_out(self, least: _Outcome) -> str:
        limits, plan = self._limits, least.plan
        pins = {name: each.low for name, each in limits.ranges.items() if each.pinned}
        bounds, sizes = plan.bounds | limits.ranges, plan.sizes | pins
        names = [n for n in sizes if n in bounds and sizes[n] > 1 and not bounds[n].equals]
        if not sizes:
            return "Its sizes are fixed, so export it for smaller inputs, or raise the budget"
        if max(_fixed_bytes(plan), plan.ort.load_peak_bytes) >= limits.budget:
            return "No size is small enough, so raise the budget"
        exponents = {each.dim: each.exponent for each in plan.growth}
        for name in sorted(names, key=lambda each: -sizes[each])[:_LOWERED_DIMS]:
            size = largest_fitting(
                partial(self._reach, least, name, bounds[name]),
                Reached(sizes[name], least.peak_bytes - _fixed_bytes(plan)),
                limits.budget - _fixed_bytes(plan),
                max(exponents.get(name, 1), 1),
            )
            if size is not None:
                relation = "=" if name in pins else "up to"
                return f"It would fit with {plan.label(name)} {relation} {bounds[name].show(size)}"
        return "Lowering one dim alone did not make it fit; lower several, or raise the budget"

    def _reach(self, least: _Outcome, name: str, bounds: DimRange, size: int) -> Reached | None:
        """What `rewrite` would reach with one dim lowered to about this size."""
        if size < bounds.low:
            bounds = dataclasses.replace(bounds, low=1, step=1)
        lowered = dataclasses.replace(bounds, high=bounds.at_most(size), pinned=False)
        limits = self._limits.with_range(name, lowered)
        try:
            with own_remarks():
                model = limits.rewritten(limits.ranges, keeps_casts=False)
                size = Planner(model, limits.dims).peaks().sizes.get(name, size)
                if bounds.pinned:
                    limits = limits.with_range(name, DimRange(size, size, pinned=True))
                    model = limits.rewritten(limits.ranges, keeps_casts=False)
                fitter = _Fitter(limits, self._layout, self._runtime)
                best = fitter._best(fitter._try(Attempt(model, self._layout)))
        except InputError:  # it runs at no such size
            return None
        if best.measured is None and best.peak_bytes <= limits.budget:
            return None
        return Reached(size, best.peak_bytes - _fixed_bytes(least.plan))


def _fixed_bytes(plan: Plan) -> int:
    """What a run takes at any size: the weights, mostly."""
    return plan.ort.run_peak_bytes - plan.ort.run_bytes


def _finished(attempt: Attempt, finish: Finish) -> Attempt:
    model = attempt.model.clone()
    for step in finish:
        step(model)
    return dataclasses.replace(attempt, model=model)


def _make_lazy(model: ir.Model) -> None:
    with own_remarks():
        LazyWeightsPass()(model)


def _step(subject: str, message: str) -> Remark:
    return Remark("budget", subject, True, message)


def _require_bounds(plan: Plan) -> None:
    if plan.unbounded:
        name = plan.unbounded[0]
        raise InputError(
            f"a budget needs an upper bound for {plan.sources.get(name, name)}, which depends on "
            f"data; add --dim '{name}=..N' with your own limit in place of N"
        )
