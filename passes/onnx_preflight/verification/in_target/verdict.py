"""The verdict in a target, and what it means for the whole verification."""

from __future__ import annotations

from dataclasses import replace

from onnx_preflight.analysis import ModelSource
from onnx_preflight.graph import all_nodes, is_op
from onnx_preflight.runtime import Feed, MachineError, Mode, RunError, Runtime
from onnx_preflight.targets import Target
from onnx_preflight.verification.compare import Gap, Grade, Tolerance, compare_runs
from onnx_preflight.verification.in_target.bisection import first_wrong_node
from onnx_preflight.verification.in_target.samples import (
    has_random_op,
    make_draws_constant,
    ordinary_runs,
)
from onnx_preflight.verification.in_target.session import TargetSession
from onnx_preflight.verification.inputs import Sample
from onnx_preflight.verification.options import VerifyOptions
from onnx_preflight.verification.report import (
    Cause,
    Difference,
    TargetVerdict,
    Verdict,
    Verification,
)
from onnx_preflight.verification.runs import ModelUnderTest, load_original, restrict_alike
from onnx_preflight.verification.verdict import NOISE_FACTOR


def with_target_verdict(
    report: Verification,
    a: ModelSource,
    b: ModelSource,
    target: Target,
    options: VerifyOptions,
    *,
    required: bool = True,
) -> Verification:
    """The report, after B has also run in the target. A difference there is its verdict too.

    Args:
        required: Whether a target that gives no answer leaves the whole unverified, or is noted.
    """
    there, runs = Verdict.UNVERIFIED, 0
    verdict, difference = report.verdict, report.first_difference
    reason, notes = report.reason, report.notes
    try:
        if report.ok:
            difference, runs = _try_target(a, b, target, options)
            there = Verdict.CLOSE if difference is None else Verdict.DIFFERENT
            verdict = verdict if difference is None else Verdict.DIFFERENT
    except (RunError, MachineError) as error:
        why = f"not shown in {target.title}: {error}"
        if required:
            verdict, reason = Verdict.UNVERIFIED, why
        else:
            notes = [*notes, why]
    return replace(
        report,
        target=TargetVerdict(target.name, there, runs),
        verdict=verdict,
        first_difference=difference,
        reason=reason,
        notes=notes,
    )


def _try_target(
    a: ModelSource, b: ModelSource, target: Target, options: VerifyOptions
) -> tuple[Difference | None, int]:
    """The first difference, and the number of runs. Raises RunError if they show nothing."""
    if options.prove_only:
        raise RunError("nothing runs with --prove-only")
    if advice := target.missing():
        raise RunError(f"it is not installed; {advice}")
    with Runtime(options.settings) as runtime:
        runs = _TargetRuns(ModelUnderTest(a, runtime), ModelUnderTest(b, runtime), options)
        no_answer = None
        for backend, driven in target.runtimes(options.settings):
            try:
                with driven:
                    session = TargetSession(target, backend, driven, options.tolerance)
                    if difference := runs.first_difference(session):
                        return difference, runs.count
            except (RunError, MachineError) as error:  # another backend may still differ
                which = f"in the {backend} backend, " if len(target.backends) > 1 else ""
                no_answer = no_answer or RunError(f"{which}{error}")
        if no_answer is not None:
            raise no_answer
        return None, runs.count


class _TargetRuns:
    """Runs of B in a target's backends, on the same inputs in each.

    Attributes:
        count: How many runs have ended, in all backends.
    """

    def __init__(self, a: ModelUnderTest, b: ModelUnderTest, options: VerifyOptions) -> None:
        restrict_alike(a, b, options.condition)
        if b.opaque:
            raise RunError("a .ort file is for ONNX Runtime alone; give a .onnx file")
        self._is_random = has_random_op(a.model) or has_random_op(b.model)
        if self._is_random:
            a.prepare(make_draws_constant)
            b.prepare(make_draws_constant)
        load_original(a, b)
        self._a, self._b, self._options = a, b, options
        self.count = 0

    def first_difference(self, session: TargetSession) -> Difference | None:
        b, is_loaded = self._b, False
        inconclusive = None
        for sample, expected in ordinary_runs(self._a, b, self._options):
            try:
                if not is_loaded:
                    is_whole = b.model is b.restriction.whole
                    as_given = b.path is not None and is_whole and not self._is_random
                    session.load(*((b.model, b.path) if as_given else (b.copy(),)))
                    is_loaded = True
                gap = session.gap(sample.feed(), expected)
            except RunError as error:
                if error.kind.is_limit:
                    raise
                message = f"B fails in {session.title}: {error}"
                return self._located(session, sample, message, Cause.FAILURE)
            self.count += 1
            if gap is None:
                continue
            if not (reason := self._why_inconclusive(sample, expected, gap)):
                message = f"in {session.title}, output {gap.output} {gap.message}"
                return self._located(session, sample, message, Cause.JUMP)
            inconclusive = reason
        if unread := ", ".join(sorted(session.unread)):
            inconclusive = f"B runs there, but its Python binding cannot read the output {unread}"
        if inconclusive or not is_loaded:
            raise RunError(inconclusive or "A ran on no ordinary input; give one with --inputs")
        return None

    def _why_inconclusive(self, sample: Sample, expected: Feed, gap: Gap) -> str | None:
        """Why a difference in the values may not be the target's fault."""
        if any(is_op(node, "Bernoulli", "Multinomial") for node in all_nodes(self._b.model)):
            return "B runs there, but draws random numbers that cannot be compared"
        noise = compare_runs(expected, self._a.run(sample.feed(), Mode.OPTIMIZED), Tolerance())
        if noise.grade > Grade.CLOSE and gap.error <= NOISE_FACTOR * noise.error:
            return (
                f"B runs there and differs by {gap.error:.2g}, but A amplifies rounding: it "
                f"differs from itself by {noise.error:.2g} under ONNX Runtime's optimizations"
            )
        return None

    def _located(
        self, session: TargetSession, sample: Sample, message: str, cause: Cause
    ) -> Difference:
        feed = sample.feed()
        found = first_wrong_node(self._b, session, feed)
        if found is None:
            return Difference(None, None, sample.dims, message, inputs=feed)
        node, detail = found
        difference = Difference.at(node.outputs[0], sample.dims, message, cause)
        return replace(difference, detail=detail, inputs=feed)
