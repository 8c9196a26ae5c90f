"""From failing trials to one difference: the smallest sizes, the node, and jump or rounding."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from onnx_preflight.dims import DimRange
from onnx_preflight.graph import label
from onnx_preflight.runtime import FailureKind, RunError
from onnx_preflight.verification.compare import Gap, Grade
from onnx_preflight.verification.diagnose.locator import Location, Locator
from onnx_preflight.verification.diagnose.shrinker import shrink
from onnx_preflight.verification.report import Cause, Difference, show_sizes
from onnx_preflight.verification.runs import Comparison, Outcome, Trial, affordable
from onnx_preflight.verification.verdict import Divergence

_TRACE_SECONDS = 2.0  # of A's runs, as estimated; tracing takes several times as long
_MOST_TRACES = 12
_MOST_TRACED_NODES = 10_000


def find_divergence(
    comparison: Comparison, ranges: Mapping[str, DimRange], noise: Mapping[Trial, Gap]
) -> Divergence:
    """Where and how the models start to differ, given that some trials fail.

    Args:
        noise: For some trials, the gap between A with the runtime's optimizations on and off.
    """
    failing = comparison.failing()
    worst = failing[0]
    if (comparison.a.unseeded or comparison.b.unseeded) and not worst.failure:
        raise RunError(
            "the random ops in the .ort file cannot be seeded like those of the other model; "
            "verify the .onnx file that it was made from"
        )

    def suspicion(outcome: Outcome) -> tuple[bool, bool, float]:
        a_is_steady = outcome.trial in noise and noise[outcome.trial].grade <= Grade.CLOSE
        return outcome.failure is not None, a_is_steady, outcome.gap.share

    smallest = shrink(comparison, worst, ranges)
    others = sorted(failing, key=suspicion, reverse=True)
    outcome, location = _locate(comparison, [smallest, *others])

    difference = difference_at_outputs(comparison, outcome)
    if location and (node := location.value.producer()):
        difference = replace(
            difference,
            node=label(node),
            op_type=node.op_type,
            value=location.value.name,
            detail=location.detail,
            cause=location.cause,
        )
    return Divergence(
        difference,
        b_failed=outcome.failure is not None,
        gap=worst.gap,
        noise=max((gap.error for gap in noise.values()), default=0.0),
        noisy=any(gap.grade > Grade.CLOSE for gap in noise.values()),
    )


def narrowed_interface(comparison: Comparison, fixed: dict[str, int]) -> Difference | None:
    """The difference, if B rejects an input for not having a size that it has fixed."""
    for outcome in comparison.failing():
        if outcome.failure and not outcome.trial.sample.agrees_with(fixed):
            flags = " ".join(f"--dim {name}={size}" for name, size in fixed.items())
            message = (
                f"B fixes {show_sizes(fixed)} (give {flags} if that is meant), "
                "and so rejects an input that A accepts"
            )
            difference = difference_at_outputs(comparison, outcome)
            return replace(difference, cause=Cause.INTERFACE, message=message)
    return None


def difference_at_outputs(comparison: Comparison, outcome: Outcome) -> Difference:
    """A failing outcome as a difference in an output of A, without a search for its cause."""
    outputs, sample = comparison.a.model.graph.outputs, outcome.trial.sample
    output = next((value for value in outputs if value.name == outcome.gap.output), outputs[0])
    if outcome.failure is None:
        message = f"output {output.name} {outcome.gap.message}"
    elif outcome.failure.kind is FailureKind.LOAD:
        message = f"B does not load: {outcome.failure}"
    else:
        message = f"B fails where A runs: {outcome.failure}"
    difference = Difference.at(output, sample.dims, message)
    return replace(difference, inputs=sample.feed(), input_file=sample.origin)


def _locate(comparison: Comparison, failing: list[Outcome]) -> tuple[Outcome, Location | None]:
    """Trace one outcome after another, since rounding in one must not hide a bug in the next."""
    if comparison.a.opaque or comparison.b.opaque:
        return _first_failure(failing), None
    by_trial = {outcome.trial: outcome for outcome in failing}
    most = min(_MOST_TRACES, _MOST_TRACED_NODES // (len(comparison.a.model.graph) + 1))
    traced: dict[Outcome, Location | None] = {}
    with contextlib.suppress(RunError, ir.serde.SerdeError):  # B may be too broken to trace
        locator = Locator(comparison.a, comparison.b, min(map(comparison.time_limit, by_trial)))
        for trial in affordable(by_trial, _TRACE_SECONDS, most):
            location = traced[by_trial[trial]] = locator.locate(trial.sample.feed())
            if location and location.cause is not Cause.ROUNDING:
                return by_trial[trial], location
    # No node jumps. What rounding does not explain is reported before what it does.
    unexplained = [outcome for outcome, location in traced.items() if location is None]
    chosen = unexplained[0] if unexplained else _first_failure(failing)
    return chosen, None if chosen.failure else traced.get(chosen)


def _first_failure(failing: list[Outcome]) -> Outcome:
    """The first on which B does not run, or else the first."""
    return next((outcome for outcome in failing if outcome.failure), failing[0])
