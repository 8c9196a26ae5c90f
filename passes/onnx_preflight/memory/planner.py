"""`plan`: from a user's arguments to a report."""

from __future__ import annotations

import bisect
import dataclasses
import os

from onnx_preflight.analysis import MAX_DIM, ModelSource, analyze, as_model
from onnx_preflight.conditions import InputValues, with_values
from onnx_preflight.dims import DimRange, DimSpecs, dim_names, parse_dims
from onnx_preflight.errors import InputError
from onnx_preflight.memory.chart import check_chart_path, draw_chart
from onnx_preflight.memory.dim_bounds import follows_other_dims, named_dims, resolve_bounds
from onnx_preflight.memory.estimator import Estimator
from onnx_preflight.memory.functions import without_functions
from onnx_preflight.memory.report import Plan
from onnx_preflight.memory.tensor_sizes import TensorSizes
from onnx_preflight.units import parse_bytes

_REFITS = 3  # further measurements, where a fitted size is measured to be over the budget
_REFIT_MARGIN = 0.95


def plan(
    model: ModelSource,
    *,
    dims: DimSpecs = None,
    budget: int | str | None = None,
    fit: str | None = None,
    measure: bool = False,
    plot: str | os.PathLike[str] | None = None,
    set: InputValues = None,
) -> Plan:
    """Work out the memory that a model needs with each dim at its upper bound.

    Args:
        model: A path, an `ir.Model` or a `ModelProto`. It is not changed.
        dims: Pins and ranges, which override those stored in the model.
        set: Values that take the place of inputs, such as `{"sr": 16000}`.
        budget: Bytes, or text such as `256MiB`, to compare the peak with.
        fit: A dim to make as large as the budget and its range allow. The plan is for that size.
        measure: Also run ONNX Runtime in a worker process, and judge the budget by that.
        plot: An image file in which to draw memory over the node order. Needs matplotlib.

    Raises:
        InputError: A dim has no bound, or the model cannot run within the bounds.
    """
    limit = None if budget is None else parse_bytes(budget, "a budget")
    if fit is not None and limit is None:
        raise InputError(f"--fit {fit} needs a budget to fit in; add one, such as --budget 256MiB")
    if plot is not None:
        check_chart_path(plot)
    if set:
        model = with_values(as_model(model), set)
    loaded = without_functions(as_model(model))
    specs = parse_dims(dims)
    relations = [(name, given) for name, given in specs if given.equals]
    facts = analyze(loaded, relations).as_declared(apart=named_dims(loaded, specs, fit))
    ranges, fit = resolve_bounds(loaded, facts, specs, fit)
    estimator = Estimator(loaded, facts, ranges)
    if fit is not None and limit is not None:
        result = _plan_to_fit(estimator, ranges, fit, limit)
    else:
        result = _plan_at_bounds(estimator, ranges, limit)
    if measure:
        result = _measured(result, model, dim_names(loaded))
        for _ in range(_REFITS):
            if fit is None or limit is None or result.peak_bytes <= limit or not result.fit:
                break
            # The estimate was too low by this ratio, so fit it to a budget as much lower.
            lower = int(result.ort_peak_bytes * limit / result.peak_bytes * _REFIT_MARGIN)
            refitted = _plan_to_fit(estimator, ranges, fit, lower)
            refitted = dataclasses.replace(refitted, budget_bytes=limit)
            result = _measured(refitted, model, dim_names(loaded))
        if fit is not None:
            fitted = {fit: result.sizes[fit]} if result.within_budget else {}
            result = dataclasses.replace(result, fit=fitted)
    if plot is not None:
        draw_chart(result, plot)
    return result


def _plan_at_bounds(estimator: Estimator, ranges: dict[str, DimRange], budget: int | None) -> Plan:
    """Over the budget, this also finds how far each dim would have to be lowered on its own."""
    sizes = estimator.at(_highs(ranges), _floors(ranges))
    result = _report(estimator, sizes, budget)
    if budget is not None and not result.within_budget and not result.unbounded:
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
    reason = sizes.failure()
    if reason and not sizes.dims:
        raise InputError(f"the model cannot run: {reason}; `check` says more")
    if reason:
        shown = ", ".join(f"{name}={size}" for name, size in sizes.dims.items())
        raise InputError(
            f"the model cannot run with {shown}: {reason}; give other sizes with --dim"
        )
    return dataclasses.replace(estimator.report(sizes), budget_bytes=budget)


def _highs(ranges: dict[str, DimRange]) -> dict[str, int]:
    return {name: limits.high for name, limits in ranges.items() if limits.high is not None}


def _floors(ranges: dict[str, DimRange]) -> dict[str, int]:
    """How far each dim may be lowered, if the model rejects the upper end of its range."""
    return {name: _floor(ranges[name]) for name in _highs(ranges) if not ranges[name].pinned}


def _floor(limits: DimRange) -> int:
    """An empty input is planned for only if the range has no other size."""
    return 0 if limits.high == 0 else max(limits.low, 1)


def _measured(result: Plan, model: ModelSource, inputs: list[str]) -> Plan:
    from onnx_preflight.verification import Probe, RunError  # a plan alone never needs it

    try:
        with Probe(model) as probe:
            peak = probe.peak_bytes({n: size for n, size in result.sizes.items() if n in inputs})
    except RunError as error:
        return dataclasses.replace(result, measure_error=str(error))
    return dataclasses.replace(result, measured_bytes=peak)
