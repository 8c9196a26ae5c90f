"""`plan`: from a user's arguments to a report."""

from __future__ import annotations

import dataclasses
import os

import onnx_ir as ir

from onnx_preflight.analysis import (
    MAX_DIM,
    Analysis,
    ModelSource,
    Origin,
    analyze,
    as_model,
    symbols_of,
)
from onnx_preflight.dims import (
    DimRange,
    DimSpecs,
    dim_names,
    effective_dims,
    find_dim,
    parse_dims,
    stored_dims,
)
from onnx_preflight.errors import InputError
from onnx_preflight.memory.estimator import Estimator, is_tied
from onnx_preflight.memory.plotting import check_target, draw
from onnx_preflight.memory.program import without_functions
from onnx_preflight.memory.report import Plan
from onnx_preflight.memory.sizing import Sizes
from onnx_preflight.units import parse_bytes


def plan(
    model: ModelSource,
    *,
    dims: DimSpecs = None,
    budget: int | str | None = None,
    fit: str | None = None,
    measure: bool = False,
    plot: str | os.PathLike[str] | None = None,
) -> Plan:
    """Work out the memory that a model needs with each dim at its upper bound.

    Args:
        model: A path, an `ir.Model` or a `ModelProto`. It is not changed.
        dims: Pins and ranges, which override those stored in the model.
        budget: Bytes, or text such as `256MiB`, to compare `ort_peak_bytes` with.
        fit: A dim to make as large as the budget and its range allow. The plan is for that size.
        measure: Also run ONNX Runtime in a worker process, for `measured_bytes`.
        plot: An image file in which to draw memory over the node order. Needs matplotlib.

    Raises:
        InputError: A dim has no bound, or the model cannot run within the bounds.
    """
    limit = None if budget is None else parse_bytes(budget, "a budget")
    if fit is not None and limit is None:
        raise InputError(f"--fit {fit} needs a budget to fit in; add one, such as --budget 256MiB")
    if plot is not None:
        check_target(plot)
    loaded = without_functions(as_model(model))
    facts = analyze(loaded)
    bounds, fit = _bounds(loaded, facts, dims, fit)
    estimator = Estimator(loaded, facts, bounds)
    highs = {name: r.high for name, r in bounds.items() if r.high is not None}
    floors = {name: _floor(r) for name, r in bounds.items() if name in highs and not r.pinned}
    sizes, fitted = None, None
    if fit is not None and limit is not None:
        wanted = DimRange() if bounds[fit].pinned else bounds[fit]
        span = _floor(wanted), MAX_DIM if wanted.high is None else wanted.high
        others = estimator.at(
            highs | {fit: estimator.smallest(fit, highs, *span).sizes[fit]}, floors
        )
        fitted = estimator.largest(fit, others.sizes, limit, *span)
        sizes = fitted or estimator.smallest(fit, others.sizes, *span)
    sizes = sizes or estimator.at(highs, floors)
    if reason := sizes.failure():
        where = ", ".join(f"{name}={size}" for name, size in sizes.sizes.items())
        way_out = "give other sizes with --dim" if where else "`check` says more"
        raise InputError(f"the model cannot run{where and f' with {where}'}: {reason}; {way_out}")

    result = dataclasses.replace(estimator.report(sizes), budget_bytes=limit)
    if fit is not None and fitted is not None:
        result.fit[fit] = fitted.sizes[fit]
    elif fit is None and limit is not None and not result.within_budget and not result.unbounded:
        for name in estimator.leading_dims(sizes):
            if lower := estimator.largest(name, sizes.sizes, limit, 1, max(sizes.sizes[name], 1)):
                result.fit[name] = lower.sizes[name]
    if measure:
        result = _measured(result, model, dim_names(loaded))
    if plot is not None:
        draw(result, plot)
    return result


def _floor(bounds: DimRange) -> int:
    return max(bounds.low, 0 if bounds.high == 0 else 1)


def _bounds(
    model: ir.Model, facts: Analysis, specs: DimSpecs, fit: str | None
) -> tuple[dict[str, DimRange], str | None]:
    """The range of each dim and data-dependent length, and the name that `fit` means."""
    given, inputs = parse_dims(specs), dim_names(model)
    written = {name for name, _ in given} | set(stored_dims(model)) | ({fit} if fit else set())
    others = _data_names(facts, written) if written.difference(inputs) else set()
    # A length may only get a name of its own once the inputs' sizes are known.
    if unknown := written.difference(inputs, others):
        known = effective_dims(model, [(n, r) for n, r in given if n not in unknown], others=others)
        pins = {n: r.high for n, r in known.items() if r.high is not None and n in inputs}
        others |= _data_names(Sizes(facts, pins).concrete, unknown)
    bounds = effective_dims(model, given, others=sorted(others))
    if fit is not None:
        name = fit if fit in others else find_dim(model, fit)
        if isinstance(name, int):
            raise InputError(f"dim {fit} is fixed at {name} in the model, so --fit cannot vary it")
        fit = name
        bounds.setdefault(fit, DimRange())
    for name, limits in list(bounds.items()):
        if limits.high is not None and limits.high > MAX_DIM:
            raise InputError(f"the bound of dim {name} is above 2**40; give the real limit")
        if str(facts.input_dims.get(name)) in inputs:  # the model needs the two to be equal
            bounds.setdefault(str(facts.input_dims[name]), limits)
    bounded = {name for name, r in bounds.items() if r.high is not None}
    bounded |= {fit, str(facts.input_dims.get(fit or ""))} if fit else set()
    missing = [n for n in inputs if n not in bounded and not is_tied(n, facts.input_dims[n])]
    if missing:
        raise InputError(
            f"no upper bound for {', '.join(missing)}; add --dim {missing[0]}=SIZE or --dim "
            f"{missing[0]}=..HIGH{', and likewise for the rest' * (len(missing) > 1)}. "
            f"The model's dims are {', '.join(inputs)}"
        )
    return bounds, fit


def _data_names(facts: Analysis, names: set[str]) -> set[str]:
    """Those of `names` that mean a data-dependent length, or a value of unknown size."""
    shapes = facts.shapes
    dims = {dim for shape in shapes.values() for dim in shape or ()}
    found = names & {s.name for s in symbols_of(dims) if s.origin is not Origin.INPUT}
    sizeless = (None, ir.DataType.STRING)
    return found | {
        n for n in names if n in shapes and (shapes[n] is None or facts[n].dtype in sizeless)
    }


def _measured(result: Plan, model: ModelSource, inputs: list[str]) -> Plan:
    from onnx_preflight.verification import Probe, RunError  # a plan alone never needs it

    try:
        with Probe(model) as probe:
            peak = probe.peak_bytes({n: size for n, size in result.sizes.items() if n in inputs})
    except RunError as error:
        return dataclasses.replace(result, measure_error=str(error))
    return dataclasses.replace(result, measured_bytes=peak)
