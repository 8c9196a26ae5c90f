"""From failing trials to one difference: the smallest sizes, the node, and jump or rounding."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import NamedTuple

import onnx_ir as ir

from onnx_preflight.dims import DimRange
from onnx_preflight.graph import label
from onnx_preflight.proof import Proof
from onnx_preflight.runtime import FailureKind, RunError
from onnx_preflight.verification.compare import Grade
from onnx_preflight.verification.diagnose.locator import Location, Locator, jump_at_mismatch
from onnx_preflight.verification.diagnose.shrinker import shrink
from onnx_preflight.verification.report import Cause, Difference, show_sizes
from onnx_preflight.verification.runs import Comparison, Trial, affordable
from onnx_preflight.verification.verdict import Divergence

_TRACE_SECONDS = 2.0  # of A's runs, as estimated; tracing takes several times as long
_MOST_TRACES = 12
_MOST_TRACED_NODES = 10_000


class _Traced(NamedTuple):
    trial: Trial
    location: Location | None


def find_divergence(
    comparison: Comparison, ranges: Mapping[str, DimRange], proof: Proof
) -> Divergence:
    """Where and how the models part, given that some trials fail."""
    failing = comparison.failing()
    clearest = failing[0]
    if (comparison.a.unseeded or comparison.b.unseeded) and not clearest.failure:
        raise RunError(
            "the random ops in the .ort file cannot be seeded like those of the other model; "
            "verify the .onnx file that it was made from"
        )
    smallest = shrink(comparison, clearest, ranges)
    others = sorted(failing, key=_suspicion, reverse=True)
    trial, location = smallest, jump_at_mismatch(comparison, proof.mismatches, smallest)
    if location is None:
        trial, location = _most_telling(comparison, [smallest, *others])

    difference = trial_difference(comparison, trial)
    if location and (node := location.value.producer()):
        difference.node = label(node)
        difference.op_type = node.op_type
        difference.value = location.value.name
        difference.detail = location.detail
        difference.cause = location.cause
    noise = [each.noise for each in comparison.trials if each.noise is not None]
    return Divergence(
        difference,
        b_failed=trial.failure is not None,
        gap=clearest.gap,
        noise=max((gap.error for gap in noise), default=0.0),
        noisy=any(gap.grade > Grade.CLOSE for gap in noise),
    )


def narrowed_interface(comparison: Comparison, fixed: dict[str, int]) -> Difference | None:
    """The difference, if B rejects an input for not having a size that it has fixed."""
    for trial in comparison.failing():
        if trial.failure and not trial.sample.agrees_with(fixed):
            difference = trial_difference(comparison, trial)
            flags = " ".join(f"--dim {name}={size}" for name, size in fixed.items())
            difference.cause = Cause.INTERFACE
            difference.message = (
                f"B fixes {show_sizes(fixed)} (give {flags} if that is meant), "
                "and so rejects an input that A accepts"
            )
            return difference
    return None


def trial_difference(comparison: Comparison, trial: Trial) -> Difference:
    """A failing trial as seen at the outputs."""
    outputs = comparison.a.model.graph.outputs
    output = next((value for value in outputs if value.name == trial.gap.output), outputs[0])
    if trial.failure is None:
        message = f"output {output.name} {trial.gap.message}"
    elif trial.failure.kind is FailureKind.LOAD:
        message = f"B does not load: {trial.failure}"
    else:
        message = f"B fails where A runs: {trial.failure}"
    difference = Difference.at(output, trial.sample.dims, message)
    difference.inputs = trial.sample.feed()
    difference.input_file = trial.sample.origin
    return difference


def _suspicion(trial: Trial) -> tuple[bool, bool, float]:
    """Highest for a failure, then for a gap that A's own noise does not explain, then by size."""
    quiet = trial.noise is not None and trial.noise.grade <= Grade.CLOSE
    return trial.failure is not None, quiet, trial.gap.share


def _most_telling(comparison: Comparison, trials: list[Trial]) -> _Traced:
    """The first trial with a jump. Rounding in one trial must not hide a bug in another."""
    traced = _trace_until_jump(comparison, trials)
    if traced and _shows_jump(traced[-1]):
        return traced[-1]
    unexplained = [each for each in traced if each.location is None]
    failed = [_Traced(trial, None) for trial in trials if trial.failure]
    candidates = [*unexplained, *failed, *traced, _Traced(trials[0], None)]
    return candidates[0]


def _trace_until_jump(comparison: Comparison, trials: list[Trial]) -> list[_Traced]:
    if comparison.a.opaque or comparison.b.opaque:
        return []
    traced: list[_Traced] = []
    most = min(_MOST_TRACES, _MOST_TRACED_NODES // (len(comparison.a.model.graph) + 1))
    with contextlib.suppress(RunError, ir.serde.SerdeError):  # B may be too broken to trace
        locator = Locator(comparison.a, comparison.b, min(map(comparison.time_limit, trials)))
        for trial in affordable(trials, _TRACE_SECONDS, most):
            traced.append(_Traced(trial, locator.locate(trial.sample.feed())))
            if _shows_jump(traced[-1]):
                break
    return traced


def _shows_jump(traced: _Traced) -> bool:
    return traced.location is not None and traced.location.cause is not Cause.ROUNDING
