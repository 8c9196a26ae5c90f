"""The verdict in a target, and what it means for the whole verification."""

from __future__ import annotations

from dataclasses import replace

from onnx_preflight.analysis import ModelSource
from onnx_preflight.errors import PreflightError
from onnx_preflight.graph import all_nodes, is_op, label
from onnx_preflight.runtime import DrivenRuntime, Feed, MachineError, Mode, RunError, Runtime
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
from onnx_preflight.verification.runs import ModelUnderTest, restrict_alike

_NOISE_FACTOR = 10  # an error within this many times A's own noise shows nothing


class _UndecidedError(PreflightError):
    """The runs could not show whether the target is right."""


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
    unverified = TargetVerdict(target.name, Verdict.UNVERIFIED)
    if not report.ok:
        return replace(report, target=unverified)
    try:
        difference, runs = _try_target(a, b, target, options)
    except (_UndecidedError, RunError, MachineError) as error:
        reason = f"not shown in {target.title}: {error}"
        if required:
            return replace(report, target=unverified, verdict=Verdict.UNVERIFIED, reason=reason)
        return replace(report, target=unverified, notes=[*report.notes, reason])
    if difference is None:
        return replace(report, target=TargetVerdict(target.name, Verdict.CLOSE, runs))
    different = TargetVerdict(target.name, Verdict.DIFFERENT, runs)
    return replace(report, target=different, verdict=Verdict.DIFFERENT, first_difference=difference)


def _try_target(
    a: ModelSource, b: ModelSource, target: Target, options: VerifyOptions
) -> tuple[Difference | None, int]:
    """The first difference, and the number of runs."""
    if options.prove_only:
        raise _UndecidedError("nothing runs with --prove-only")
    if advice := target.missing():
        raise _UndecidedError(f"it is not installed; {advice}")
    settings = options.settings
    driven = DrivenRuntime(settings, target.driver)
    with Runtime(settings) as runtime, driven:
        session = TargetSession(target, driven, options.tolerance)
        trial = _TargetTrial(ModelUnderTest(a, runtime), ModelUnderTest(b, runtime), session)
        return trial.run(options), trial.runs


class _TargetTrial:
    def __init__(self, a: ModelUnderTest, b: ModelUnderTest, session: TargetSession) -> None:
        self._a, self._b, self._session = a, b, session
        self._title = session.target.title
        self.runs = 0

    def run(self, options: VerifyOptions) -> Difference | None:
        a, b = self._a, self._b
        restrict_alike(a, b, options.condition)
        if b.opaque:
            raise _UndecidedError("a .ort file is for ONNX Runtime alone; give a .onnx file")
        is_random = has_random_op(a.model) or has_random_op(b.model)
        if is_random:
            a.prepare(make_draws_constant)
            b.prepare(make_draws_constant)
        doubt = None
        for sample, expected in ordinary_runs(a, b, options):
            try:
                if not self.runs:
                    is_whole = b.model is b.restriction.whole
                    as_given = b.path is not None and is_whole and not is_random
                    self._session.load(*((b.model, b.path) if as_given else (b.copy(),)))
                gap = self._session.gap(sample.feed(), expected)
            except RunError as error:
                if error.kind.is_limit:
                    raise
                return self._located(sample, f"B fails in {self._title}: {error}", Cause.FAILURE)
            self.runs += 1
            if gap is None:
                continue
            if not (reason := self._excuse(sample, expected, gap)):
                message = f"in {self._title}, output {gap.output} {gap.message}"
                return self._located(sample, message, Cause.JUMP)
            doubt = reason
        if unread := ", ".join(sorted(self._session.unread)):
            doubt = f"B runs there, but its Python binding cannot read the output {unread}"
        if doubt or not self.runs:
            raise _UndecidedError(doubt or "A ran on no ordinary input; give one with --inputs")
        return None

    def _excuse(self, sample: Sample, expected: Feed, gap: Gap) -> str | None:
        """Why other values in the target need be no fault of its own."""
        if any(is_op(node, "Bernoulli", "Multinomial") for node in all_nodes(self._b.model)):
            return "B runs there, but draws random numbers that cannot be compared"
        noise = compare_runs(expected, self._a.run(sample.feed(), Mode.OPTIMIZED), Tolerance())
        if noise.grade > Grade.CLOSE and gap.error <= _NOISE_FACTOR * noise.error:
            return (
                f"B runs there and differs by {gap.error:.2g}, but A amplifies rounding: it "
                f"differs from itself by {noise.error:.2g} under ONNX Runtime's optimizations"
            )
        return None

    def _located(self, sample: Sample, message: str, cause: Cause) -> Difference:
        feed = sample.feed()
        difference = Difference(None, None, sample.dims, message, inputs=feed)
        if found := first_wrong_node(self._b, self._session, feed):
            node, difference.detail = found
            difference.node, difference.op_type = label(node), node.op_type
            difference.value, difference.cause = node.outputs[0].name, cause
        return difference
