"""From what was observed to a verdict. Nothing here runs a model, and nothing else judges."""

from __future__ import annotations

from dataclasses import dataclass, field

from onnx_preflight.verification.compare import Gap, Grade
from onnx_preflight.verification.report import Cause, Difference, Verdict, Verification

NOISE_FACTOR = 10  # an error below this many times A's own noise may be noise too
_NO_RUNS = "the models were not compared on any input"
_BLANK = (
    "every output of A was empty or all NaN in every run, which proves nothing; "
    "give a real sample with --inputs, or other sizes with --dim"
)
_CONSTANT = (
    "the outputs of A were the same whatever the input, which proves nothing; "
    "give a real sample with --inputs"
)
_ADVICE = "give --rtol and --atol if you know what difference is acceptable"
_AMPLIFIED = (
    "B rounds differently, and A amplifies rounding past the tolerance even by itself. Tracing "
    f"finds no jump, but the outputs cannot confirm it; {_ADVICE}"
)
_UNTRACED = (
    f"the outputs differ by what may be amplified rounding, and tracing cannot tell; {_ADVICE}"
)


@dataclass(frozen=True)
class Divergence:
    """What diagnosis found, given that some runs did not pass.

    Attributes:
        difference: The smallest failing input, and the node at which the models part on it.
        b_failed: Whether B does not run on that input.
        gap: Between the outputs, in the clearest failing run.
        noise: The largest error between A with the runtime's optimizations on and off.
        noisy: Whether A then differs from itself by more than the tolerance.
    """

    difference: Difference
    b_failed: bool
    gap: Gap
    noise: float = 0.0
    noisy: bool = False


@dataclass(frozen=True)
class BlindSpot:
    """A place where the models are not proven equal, and that no run could have seen."""

    node: str
    why: str
    changes_a_value: bool

    def __str__(self) -> str:
        return f"{self.node} {self.why}"


@dataclass(frozen=True)
class Observations:
    """What a verification found. The fields from `runs` on are explained in `Verification`.

    Attributes:
        strict: Whether the user said what passes, with `exact` or a tolerance.
        proven: Whether the proof holds, and no run has contradicted it.
        prove_only: Whether a proof alone is to pass.
        obstacle: Why the comparison could not be finished.
        interface: A change of inputs or outputs that breaks a caller of A.
        worst: The worst grade of any run. None if there was no run.
        divergence: Set if a run did not pass.
        blank: Whether A's outputs never held anything, although they could.
        constant: Whether A's outputs never varied with the input, although they could.
        blind_spots: What the runs could not have seen.
        optimization: How the runtime's default optimizations break B, and not A.
    """

    strict: bool = False
    proven: bool = False
    prove_only: bool = False
    obstacle: str | None = None
    interface: Difference | None = None
    worst: Grade | None = None
    divergence: Divergence | None = None
    blank: bool = False
    constant: bool = False
    blind_spots: tuple[BlindSpot, ...] = ()
    optimization: Difference | None = None
    runs: int = 0
    sizes: tuple[dict[str, int], ...] = ()
    rejected: int = 0
    max_error: float | None = None
    noise: float | None = None
    fp16_error: float | None = None
    optimized_runs: int = 0
    branches_not_run: tuple[str, ...] = ()
    pins: dict[str, int] = field(default_factory=dict)
    proven_within: str | None = None
    condition: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Decision:
    verdict: Verdict
    difference: Difference | None = None
    reason: str | None = None  # for `unverified`


def report_on(seen: Observations, *, exact: bool, seed: int) -> Verification:
    """The verdict with its evidence. Every `Verification` starts here."""
    decision = decide(seen)
    return Verification(
        verdict=decision.verdict,
        first_difference=decision.difference,
        reason=decision.reason,
        proven=seen.proven and decision.difference is None,
        unobserved=list(dict.fromkeys(spot.node for spot in seen.blind_spots)),
        runs=seen.runs,
        sizes=list(seen.sizes),
        rejected=seen.rejected,
        max_error=seen.max_error,
        noise=seen.noise,
        fp16_error=seen.fp16_error,
        optimized_runs=seen.optimized_runs,
        branches_not_run=list(seen.branches_not_run),
        pins=seen.pins,
        proven_within=seen.proven_within,
        condition=seen.condition,
        labels=seen.labels,
        notes=list(seen.notes),
        exact=exact,
        seed=seed,
    )


def decide(seen: Observations) -> Decision:
    """The verdict. The first case that applies wins, and a pass is the last."""
    if seen.obstacle is not None:
        return Decision(Verdict.UNVERIFIED, reason=seen.obstacle)
    if seen.interface is not None:
        return Decision(Verdict.DIFFERENT, seen.interface)
    if seen.prove_only and seen.proven:
        return Decision(Verdict.IDENTICAL)
    if seen.worst is None:
        return Decision(Verdict.UNVERIFIED, reason=_NO_RUNS)
    if (divergence := seen.divergence) is not None:
        if seen.strict or divergence.b_failed:
            return Decision(Verdict.DIFFERENT, divergence.difference)
        if not _is_mere_rounding(divergence):
            doubt = _doubt(divergence)
            verdict = Verdict.DIFFERENT if doubt is None else Verdict.UNVERIFIED
            return Decision(verdict, divergence.difference, doubt)
    if seen.blank:
        way_out = ". The graphs are proven equal, so --prove-only passes" if seen.proven else ""
        return Decision(Verdict.UNVERIFIED, reason=_BLANK + way_out)
    if seen.optimization is not None:
        return Decision(Verdict.DIFFERENT, seen.optimization)
    if changes := [spot for spot in seen.blind_spots if spot.changes_a_value]:
        advice = "give a sample that shows it with --inputs, or rule it out with --dim"
        return Decision(Verdict.UNVERIFIED, reason=f"{changes[0]}; {advice}")
    if seen.constant and not seen.proven:
        return Decision(Verdict.UNVERIFIED, reason=_CONSTANT)
    return Decision(Verdict.IDENTICAL if seen.worst is Grade.SAME else Verdict.CLOSE)


def _is_mere_rounding(divergence: Divergence) -> bool:
    """Whether the outputs are only a little past the tolerance, and no node jumps."""
    return divergence.difference.cause is Cause.ROUNDING and divergence.gap.grade is Grade.NEAR


def _doubt(divergence: Divergence) -> str | None:
    """Why the difference may be rounding that the model has amplified."""
    cause, gap = divergence.difference.cause, divergence.gap
    if cause is Cause.ROUNDING and divergence.noisy:
        return _AMPLIFIED
    like_noise = divergence.noisy and gap.error < NOISE_FACTOR * divergence.noise
    if cause is Cause.UNLOCATED and (gap.grade is Grade.NEAR or like_noise):
        return _UNTRACED
    return None
