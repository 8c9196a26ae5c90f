"""Real runs at sizes from the ranges, for limits that the analysis does not know."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_preflight.analysis import Analysis, Certainty, evaluate
from onnx_preflight.checks.findings import (
    MODEL,
    Entry,
    Kind,
    Section,
    finding,
    show_sizes,
    warning,
)
from onnx_preflight.dims import DimRange, axis_ranges, show_ranges
from onnx_preflight.errors import InputError
from onnx_preflight.graph import label
from onnx_preflight.runtime import RunError, Settings, node_and_cause
from onnx_preflight.sizes import (
    CostModel,
    InputConstraints,
    Sizes,
    distinct_requirements,
    find_sizes,
    scattered,
    starting_from_smallest,
)
from onnx_preflight.verification import Probe

_LIVE_BYTES = 2**29
_UNBOUNDED = 1024  # sizes that are sampled from a range with no upper end


class _Budget(NamedTuple):
    runs: int
    seconds: float  # for all runs, as the cost model estimates them
    weight_bytes: int  # a larger model is not run


_IF_DECIDED = _Budget(8, 0.25, 2**26)
_IF_UNDECIDED = _Budget(24, 3.0, 2**30)


class Sampled(NamedTuple):
    """The sizes at which the model ran, and a finding if it failed at others."""

    ran: list[Sizes]
    entries: list[Entry]


def run_samples(
    model: ir.Model,
    facts: Analysis,
    ranges: Mapping[str, DimRange],
    so_far: Sequence[Entry],
    settings: Settings | None,
) -> Sampled:
    """Run the model at the ends of the ranges and at sizes between, as far as that is cheap.

    Args:
        so_far: What the analysis has made of the ranges.
        settings: None if the model must not be loaded.
    """
    by_label = axis_ranges(facts.input_axes, ranges)
    given = {a.dim: r for a in facts.input_axes if (r := by_label.get(a.label)) and r.is_bounded}
    sections = {entry.section for entry in so_far if entry.finding.kind == Kind.SIZE_CONFLICT.key}
    sampled = Sampled([], [])
    if not given or Section.FINDINGS in sections:
        return sampled
    is_undecided = Section.UNPROVEN in sections
    budget = _IF_UNDECIDED if is_undecided else _IF_DECIDED
    if settings is not None and _weight_bytes(model) <= budget.weight_bytes:
        if chosen := _affordable(model, facts, given, budget):
            sampled = _run(model, facts, given, chosen, settings)
    if is_undecided and not sampled.ran and not sampled.entries:
        message = f"whether it works at {show_ranges(given)} is not known, and it was not run"
        fix = "Try those sizes with `onnx-preflight verify MODEL MODEL --dim ...`."
        return Sampled([], [warning(MODEL, Kind.UNDECIDED_RANGE, message, fix)])
    return sampled


def _run(
    model: ir.Model,
    facts: Analysis,
    given: Mapping[str, DimRange],
    chosen: Sequence[Sizes],
    settings: Settings,
) -> Sampled:
    from_smallest = starting_from_smallest(facts, given)
    ran: list[Sizes] = []
    failed: list[tuple[Sizes, str]] = []
    # It may not load, or reach a limit of time or memory. What ran until then still counts.
    with contextlib.suppress(RunError, InputError), Probe(model, settings) as probe:
        for sizes in chosen:
            if (error := probe.error_at(sizes)) is None:
                ran.append(sizes)
            elif not ran and not failed and probe.error_at({}) is not None:
                break  # the generated values are at fault, and not the sizes
            else:
                failed.append((sizes, error))
                if ran and not _is_too_small(sizes, ran, from_smallest):
                    break
    faults = [fault for fault in failed if not _is_too_small(fault[0], ran, from_smallest)]
    if faults and _may_have_to_agree(facts, given):
        message = f"a run fails at {show_sizes(faults[0][0], given)}; perhaps these must agree"
        fix = "If so, give a relation such as --dim S=P+T."
        return Sampled(ran, [warning(MODEL, Kind.UNDECIDED_RANGE, message, fix)])
    return Sampled(ran, [_failure(model, *fault, given) for fault in faults[:1]])


def _may_have_to_agree(facts: Analysis, given: Mapping[str, DimRange]) -> bool:
    """Whether two dims vary that are in no one input, and that no known relation ties."""
    inputs = {
        name: {axis.input for axis in facts.input_axes if axis.dim == name}
        for name, bounds in given.items()
        if bounds.low != bounds.high and not bounds.equals
    }
    groups = facts.linked_dims()
    pairs = itertools.combinations(inputs, 2)
    return any(inputs[a].isdisjoint(inputs[b]) and groups[a] != groups[b] for a, b in pairs)


def _weight_bytes(model: ir.Model) -> int:
    stored = [
        value.const_value for graph in model.graphs() for value in graph.initializers.values()
    ]
    attributes = (attr for node in model.graph.all_nodes() for attr in node.attributes.values())
    stored += [attr.value for attr in attributes if attr.type is ir.AttributeType.TENSOR]
    return sum(t.nbytes for t in stored if t is not None and t.dtype != ir.DataType.STRING)


def _affordable(
    model: ir.Model, facts: Analysis, given: Mapping[str, DimRange], budget: _Budget
) -> list[Sizes]:
    """Sizes of the given dims that meet the known requirements, from the cheapest up."""
    costs = CostModel(InputConstraints(model))
    chosen: dict[tuple[int, ...], tuple[float, Sizes]] = {}
    seconds = 0.0
    for sizes in _meeting_requirements(facts, given, 3 * budget.runs):
        cost, key = costs.at(sizes), tuple(sizes[name] for name in given)
        # No one run takes most of the time, unless it is the only one.
        room = (budget.seconds - seconds) / (3 if chosen else 1)
        if key not in chosen and cost.seconds <= room and cost.live_bytes <= _LIVE_BYTES:
            chosen[key] = cost.seconds, dict(zip(given, key))
            seconds += cost.seconds
        if len(chosen) == budget.runs:
            break
    return [sizes for _, sizes in sorted(chosen.values(), key=lambda pair: pair[0])]


def _meeting_requirements(
    facts: Analysis, given: Mapping[str, DimRange], count: int
) -> Iterator[Sizes]:
    allowed = {name: _sizes_of(bounds) for name, bounds in given.items()}
    free = dict.fromkeys(facts.input_dims, range(1, 2**24)) | allowed
    known = [r for r in facts.possible_requirements if r.certainty is not Certainty.AT_MOST]
    known = distinct_requirements(known)
    related = {name: facts.input_dims[name] for name, bounds in given.items() if bounds.equals}
    for wanted in scattered(allowed, count):
        if sizes := find_sizes(known, dict.fromkeys(free, 1) | wanted, free):
            sizes |= {name: evaluate(size, sizes) for name, size in related.items()}
            if all(sizes[name] in bounds for name, bounds in given.items()):
                yield sizes


def _sizes_of(bounds: DimRange) -> range:
    low = bounds.at_least(1)
    high = low + _UNBOUNDED * bounds.step if bounds.high is None else min(bounds.high, 2**62)
    return range(low, max(high, low) + 1, bounds.step)


def _is_too_small(sizes: Sizes, ran: list[Sizes], from_smallest: set[str]) -> bool:
    """Whether it lies below the smallest size that works, in a range that starts from that."""
    return bool(ran) and any(all(sizes[n] < each[n] for each in ran) for n in from_smallest)


def _failure(model: ir.Model, sizes: Sizes, error: str, given: Mapping[str, DimRange]) -> Entry:
    name, cause = node_and_cause(error)
    nodes = (node for node in model.graph.all_nodes() if name and node.name == name)
    where = next(map(label, nodes), MODEL)
    message = f"at {show_sizes(sizes, given)}, a run fails: {cause}"
    fix = "Keep the inputs to sizes that work, and narrow --dim to them."
    return finding(where, Kind.SIZE_CONFLICT, message, fix, sizes)
