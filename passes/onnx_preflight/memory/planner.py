"""From a user's dims and budget to the sizes that a plan is made for."""

from __future__ import annotations

import bisect
import dataclasses

import onnx_ir as ir

from onnx_preflight.analysis import MAX_DIM, Analysis, analyze
from onnx_preflight.copies import without_functions
from onnx_preflight.dims import (
    DimRange,
    DimSpecs,
    dim_labels,
    dim_names,
    effective_dims,
    with_labels,
)
from onnx_preflight.errors import InputError
from onnx_preflight.memory.dim_bounds import (
    follows_other_dims,
    implied_relations,
    named_dims,
    resolve_bounds,
    with_made_up_names,
)
from onnx_preflight.memory.estimator import Estimator
from onnx_preflight.memory.ort import OrtMemory
from onnx_preflight.memory.report import Peaks, Plan
from onnx_preflight.memory.tensor_sizes import TensorSizes


class Planner:
    """Plans a model at the upper ends of its ranges. It believes the model's dim names.

    Attributes:
        fit: The dim to make as large as a budget allows, under its name in the model.

    Raises:
        InputError: A dim has no bound, or the model cannot run within the bounds.
    """

    def __init__(self, model: ir.Model, dims: DimSpecs = None, fit: str | None = None) -> None:
        model = without_functions(model)
        specs, fit = with_made_up_names(model, dims, fit)
        relations = [(name, given) for name, given in specs if given.equals]
        named = named_dims(model, specs, fit)
        facts = analyze(model, relations).as_declared(apart=named)
        if implied := implied_relations(model, facts, named):
            facts = analyze(model, relations + implied).as_declared(apart=named)
        self._ranges, self.fit = resolve_bounds(model, facts, specs, fit)
        self._estimator = Estimator(model, facts, self._ranges)
        self._labels = dim_labels(model, apart=named)

    def plan(self, budget: int | None = None) -> Plan:
        try:
            if self.fit is not None and budget is not None:
                result = _plan_to_fit(self._estimator, self._ranges, self.fit, budget)
            else:
                result = _plan_at_bounds(self._estimator, self._ranges, budget)
        except InputError as error:
            raise InputError(self._labelled(str(error))) from None
        tensors = [
            dataclasses.replace(tensor, expression=self._labelled(tensor.expression))
            for tensor in result.peak_tensors
        ]
        branches = list(map(self._labelled, result.failing_branches))
        return dataclasses.replace(
            result, peak_tensors=tensors, failing_branches=branches, labels=self._labels
        )

    def peaks(self) -> Peaks:
        """The peaks of `plan()`, without the rest of it."""
        sizes = self._sizes(1)
        _require_that_it_runs(sizes)
        shown = (
            f"{self._labelled(name)} = {self._ranges[name].show(size)}"
            for name, size in sizes.dims.items()
            if name in self._ranges
        )
        return dataclasses.replace(self._estimator.peaks(sizes), at=", ".join(shown))

    def ort_memory(self) -> OrtMemory:
        """The `ort` of `plan()`, without the rest of it."""
        return self._estimator.ort_memory(self._sizes(1))

    def shapes(self, share: float = 1) -> tuple[dict[ir.Value, tuple[int, ...]], Analysis]:
        """Each value's shape, and the facts, with every open dim at a share of its upper bound."""
        sizes = self._sizes(share)
        if sizes.failure():
            sizes = self._sizes(1)
        return self._estimator.shapes(sizes), sizes.concrete

    def _sizes(self, share: float) -> TensorSizes:
        highs, floors = _highs(self._ranges), _floors(self._ranges)
        lowered = {name: max(int(highs[name] * share), floor) for name, floor in floors.items()}
        return self._estimator.at(highs | lowered, floors)

    def _labelled(self, text: str) -> str:
        return with_labels(text, self._labels)


def peaks_if_bounded(model: ir.Model, dims: DimSpecs = None) -> Peaks | None:
    """None if a dim has no upper bound, or if the model cannot run within the bounds."""
    try:
        has_bounds = any(limits.high is not None for limits in effective_dims(model, dims).values())
        return Planner(model, dims).peaks() if has_bounds or not dim_names(model) else None
    except InputError:
        return None


def _plan_at_bounds(estimator: Estimator, ranges: dict[str, DimRange], budget: int | None) -> Plan:
    """Over the budget, this also finds how far each dim would have to be lowered on its own."""
    sizes = estimator.at(_highs(ranges), _floors(ranges))
    result = _report(estimator, sizes, budget)
    if budget is not None and result.peak_bytes > budget and not result.unbounded:
        for name in estimator.leading_dims(sizes):
            if lower := estimator.largest(name, sizes.dims, budget, 1, max(sizes.dims[name], 1)):
                result.fit[name] = lower.dims[name]
    return result


def _plan_to_fit(estimator: Estimator, ranges: dict[str, DimRange], name: str, budget: int) -> Plan:
    """The plan at the largest size of one dim within the budget, or else at its smallest."""
    allowed = DimRange() if ranges[name].pinned else ranges[name]  # asking to fit it lifts a pin
    low, high = _floor(allowed), MAX_DIM if allowed.high is None else allowed.high
    # The other dims are settled first, while this one leaves them the most room.
    highs = _highs(ranges)
    least = estimator.smallest(name, highs, low, high).dims[name]
    others = estimator.at(highs | {name: least}, _floors(ranges)).dims
    # A mask that may not be longer than the cache grows with it, and sets its limit in turn.
    floors = {n: floor for n, floor in _floors(ranges).items() if n != name}

    def beside(size: int) -> dict[str, int]:
        return estimator.at(highs | {name: size}, floors).dims

    top = beside(high)
    followers = {n: floor for n, floor in floors.items() if top[n] > others[n]}
    followers = {n: f for n, f in followers.items() if not follows_other_dims(estimator.facts, n)}
    tops = {n: top[n] for n in followers}
    if followers:
        sizes = range(low, high)
        high = low + bisect.bisect_left(
            sizes, True, key=lambda n: tops.items() <= beside(n).items()
        )
    fitted = estimator.largest(name, others | tops, budget, low, high, followers)
    if fitted is None:
        return _report(estimator, estimator.smallest(name, others, low, high), budget)
    return dataclasses.replace(_report(estimator, fitted, budget), fit={name: fitted.dims[name]})


def _report(estimator: Estimator, sizes: TensorSizes, budget: int | None) -> Plan:
    _require_that_it_runs(sizes)
    return dataclasses.replace(estimator.report(sizes), budget_bytes=budget)


def _require_that_it_runs(sizes: TensorSizes) -> None:
    reason = sizes.failure()
    if reason and not sizes.dims:
        raise InputError(f"the model cannot run: {reason}; `check` says more")
    if reason:
        shown = ", ".join(f"{name}={size}" for name, size in sizes.dims.items())
        raise InputError(
            f"the model cannot run with {shown}: {reason}; give other sizes with --dim"
        )


def _highs(ranges: dict[str, DimRange]) -> dict[str, int]:
    return {name: limits.high for name, limits in ranges.items() if limits.high is not None}


def _floors(ranges: dict[str, DimRange]) -> dict[str, int]:
    """How far each dim may be lowered, if the model rejects the upper end of its range."""
    return {name: _floor(ranges[name]) for name in _highs(ranges) if not ranges[name].pinned}


def _floor(limits: DimRange) -> int:
    """An empty input is planned for only if the range has no other size."""
    return 0 if limits.high == 0 else limits.at_least(1)
