"""`plan`: the estimate, and on request a measurement of it."""

from __future__ import annotations

import dataclasses
import os

from onnx_preflight.analysis import ModelSource, as_model
from onnx_preflight.conditions import InputValues, with_values
from onnx_preflight.dims import DimSpecs
from onnx_preflight.errors import InputError
from onnx_preflight.memory import Plan, Planner, check_chart_path, draw_chart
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
    planner = Planner(as_model(model), dims, fit)
    result = planner.plan(limit)
    if measure:
        result = _measured(result, model)
    elif result.unmodelled_ops:  # no size is known to fit
        result = dataclasses.replace(result, fit={})
    if measure and planner.fit is not None and limit is not None:
        result = _refitted(result, model, planner, planner.fit, limit)
    if plot is not None:
        draw_chart(result, plot)
    return result


def _measured(result: Plan, model: ModelSource) -> Plan:
    from onnx_preflight.verification import Probe, RunError  # a plan alone never needs it

    try:
        with Probe(model) as probe:
            measured = probe.measure(result.sizes)
    except RunError as error:
        return dataclasses.replace(result, measure_error=str(error))
    return dataclasses.replace(result, measured_bytes=measured.peak_bytes + measured.input_bytes)


def _refitted(result: Plan, model: ModelSource, planner: Planner, dim: str, budget: int) -> Plan:
    """Lower the fitted dim until the measurement is within the budget too."""
    for _ in range(_REFITS):
        if result.peak_bytes <= budget or not result.fit:
            break
        # The estimate was too low by this ratio, so fit it to a budget as much lower.
        lower = int(result.ort_peak_bytes * budget / result.peak_bytes * _REFIT_MARGIN)
        refitted = dataclasses.replace(planner.plan(lower), budget_bytes=budget)
        result = _measured(refitted, model)
    return dataclasses.replace(result, fit={dim: result.sizes[dim]} if result.within_budget else {})
