"""The bounds that a plan is made for: of input dims, and of sizes that depend on data."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Collection, Mapping

import onnx_ir as ir

from onnx_preflight.analysis import (
    MAX_DIM,
    Analysis,
    Int,
    Origin,
    Symbol,
    substitute,
    symbol,
    symbols_of,
)
from onnx_preflight.dims import (
    DimRange,
    DimSpecs,
    DimSum,
    dim_labels,
    dim_names,
    dynamic_axes,
    effective_dims,
    find_dim,
    parse_dims,
    stored_besides,
    stored_dims,
    unread_ranges,
)
from onnx_preflight.errors import InputError


def with_made_up_names(
    model: ir.Model, specs: DimSpecs, fit: str | None
) -> tuple[list[tuple[str, DimRange]], str | None]:
    """The arguments, with a label such as `waveform:0` turned back into the exporter's `s16`.

    It then sets every axis named `s16`, unless another argument sets one of those axes.
    """
    given = parse_dims(specs)
    written = {name for name, _ in given} | {fit}
    names = {}
    for name, label in dim_labels(model).items():
        others = {axis.label for axis in dynamic_axes(model) if axis.declared == name} - {label}
        if written.isdisjoint({name, *others}):
            names[label] = name
    return [(names.get(name, name), r) for name, r in given], fit and names.get(fit, fit)


def implied_relations(
    model: ir.Model, facts: Analysis, given: Collection[str]
) -> list[tuple[str, DimRange]]:
    """`b = a` for each input dim that is not `given`, but must equal another unless it is empty.

    The analysis does not take the columns of a table for equally long, since Concat skips an
    empty operand. A plan is for inputs that are not empty.
    """
    free = [name for name in facts.input_dims if not follows_other_dims(facts, name)]
    if len(free) < 2 or all(name in given for name in free):
        return []
    not_empty = dict.fromkeys(dim_names(model), DimRange(low=1))
    filled = Analysis(model, not_empty).as_declared(apart=given).input_dims
    leaders: dict[Int, str] = {}
    relations = []
    for name in sorted(free, key=lambda name: name not in given):  # a given dim leads
        if isinstance(size := filled.get(name), Symbol):
            leader = leaders.setdefault(size, name)
            if leader != name and name not in given:
                relations.append((name, DimRange(equals=DimSum(((leader, 1),)))))
    return relations


def simplified(size: Int, ranges: Mapping[str, DimRange], planned: Mapping[str, int]) -> Int:
    """A size as it is within the ranges, for inputs that are not empty."""
    narrowed = {}
    for dim in symbols_of([size]):
        if dim.name in ranges and planned.get(dim.name):
            limits, at = ranges[dim.name], planned[dim.name]
            low = max(dim.lo, 1, 0 if limits.pinned else min(limits.low, at))
            # A range of one size would turn the name into a number.
            high = max(min(dim.hi, limits.high or dim.hi), at, low + 1)
            narrowed[dim] = symbol(dim.name, low, high, dim.origin)
    result: Int = substitute(size, narrowed)
    return result


def named_dims(model: ir.Model, specs: DimSpecs, fit: str | None) -> set[str]:
    """The input dims that the user's arguments or the stored ranges give a size of their own."""
    found = set()
    for name in [*dict(parse_dims(specs)), fit or ""]:
        with contextlib.suppress(InputError):  # it may name a length that depends on data
            found.add(str(find_dim(model, name)))
    return found.union(stored_besides(model, found))


def resolve_bounds(
    model: ir.Model, facts: Analysis, specs: DimSpecs, fit: str | None
) -> tuple[dict[str, DimRange], str | None]:
    """The range of each name, and the model's name for `fit`. Every input dim must get a bound."""
    given = parse_dims(specs)
    data_names = _data_names_in_use(model, facts, given, fit)
    ranges = effective_dims(model, given, others=sorted(data_names))
    if fit is not None:
        fit = fit if fit in data_names else _dynamic_dim(model, fit)
        ranges.setdefault(fit, DimRange())
    for name, limits in list(ranges.items()):
        if limits.high is not None and limits.high > MAX_DIM:
            raise InputError(f"the bound of dim {name} is above 2**40; give the real limit")
        if equal := equal_dim(facts, name):
            ranges.setdefault(equal, limits)
    bounded = {name for name, limits in ranges.items() if limits.high is not None}
    if fit is not None:  # the budget bounds it
        bounded |= {fit, equal_dim(facts, fit) or fit}
    _require_bounds(model, bounded, facts)
    return ranges, fit


def follows_other_dims(facts: Analysis, name: str) -> bool:
    """Whether the model only runs with an input dim at a size that the other dims decide."""
    if name not in facts.input_dims:
        return False
    return all(symbol.name != name for symbol in symbols_of([facts.input_dims[name]]))


def equal_dim(facts: Analysis, name: str) -> str | None:
    """The earlier input dim that the model needs this one to equal."""
    dim = facts.input_dims.get(name)
    if isinstance(dim, Symbol) and dim.name != name and dim.name in facts.input_dims:
        return dim.name
    return None


def _dynamic_dim(model: ir.Model, written: str) -> str:
    dim = find_dim(model, written)
    if isinstance(dim, int):
        raise InputError(f"dim {written} is fixed at {dim} in the model, so --fit cannot vary it")
    return dim


def _require_bounds(model: ir.Model, bounded: set[str], facts: Analysis) -> None:
    inputs = list(facts.input_dims)
    missing = [n for n in inputs if n not in bounded and not follows_other_dims(facts, n)]
    if not missing:
        return
    labels = dim_labels(model, apart=bounded)
    missing, inputs = ([labels.get(name, name) for name in names] for names in (missing, inputs))
    flags = " ".join(f"--dim {shlex.quote(f'{name}=..16')}" for name in missing)
    advice = f"add {flags} with your own limits in place of 16"
    if unread_ranges(model):
        advice += ", since the ranges that PyTorch stored match no input dims"
    raise InputError(
        f"no upper bound for {', '.join(missing)}; {advice}. "
        f"The model's dims are {', '.join(inputs)}"
    )


def _data_names_in_use(
    model: ir.Model, facts: Analysis, given: list[tuple[str, DimRange]], fit: str | None
) -> set[str]:
    """The names in the arguments and the stored ranges that mean a size that depends on data."""
    inputs = dim_names(model)
    written = {name for name, _ in given} | set(stored_dims(model))
    if fit:
        written.add(fit)
    if written.issubset(inputs):
        return set()
    found = _data_names(facts, written)
    # A length may only get a name of its own once the inputs' sizes are known.
    if unknown := written.difference(inputs, found):
        understood = [(name, limits) for name, limits in given if name not in unknown]
        ranges = effective_dims(model, understood, others=found)
        highs = {n: r.high for n, r in ranges.items() if r.high is not None and n in inputs}
        found |= _data_names(facts.at(highs), unknown)
    return found


def _data_names(facts: Analysis, names: set[str]) -> set[str]:
    """Those of `names` that mean a length that depends on data, or a value of unknown size."""
    shapes = facts.shapes
    dims = {dim for shape in shapes.values() for dim in shape or ()}
    lengths = {symbol.name for symbol in symbols_of(dims) if symbol.origin is not Origin.INPUT}
    opaque = {
        name
        for name in names.intersection(shapes)
        if shapes[name] is None or facts[name].dtype in (None, ir.DataType.STRING)
    }
    return (names & lengths) | opaque
