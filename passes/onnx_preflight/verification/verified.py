"""Verify a pass as it runs, and name the pass at fault."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterable
from contextvars import Context
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnx_preflight.conditions import Condition, InputValues
from onnx_preflight.copies import independent_copy
from onnx_preflight.dims import DimSpecs
from onnx_preflight.pass_errors import surfacing_errors
from onnx_preflight.remarks import collect_remarks
from onnx_preflight.runtime import Libraries
from onnx_preflight.sizes import first_where
from onnx_preflight.value_ranges import RangeSpecs
from onnx_preflight.verification.checkpoint import Checkpoint
from onnx_preflight.verification.inputs import Inputs
from onnx_preflight.verification.options import VerifyOptions
from onnx_preflight.verification.report import Verdict, Verification, VerificationError
from onnx_preflight.verification.verifier import verify_with


class _Wrapper(ir.passes.PassBase):
    wrapped: ir.passes.PassBase

    @property
    def in_place(self) -> bool:
        return self.wrapped.in_place

    @property
    def changes_input(self) -> bool:
        return self.wrapped.changes_input


class Verified(_Wrapper):
    """Run any pass or pass manager, and raise if it changes the model's results.

    On any error the caller's model is put back as it was, in its own graph and function objects.
    The keywords are those of `verify`; with `exact=True`, rounding is a change too. What our own
    passes pin, set, freeze or drop need not be given again.

    Attributes:
        wrapped: The pass.
        report: The verification of the latest call.

    Raises:
        VerificationError: The results changed, or could not be compared.
    """

    def __init__(
        self,
        wrapped: ir.passes.PassBase,
        *,
        dims: DimSpecs = None,
        inputs: Inputs = None,
        range: RangeSpecs = None,
        rtol: float | None = None,
        atol: float | None = None,
        seed: int = 0,
        exact: bool = False,
        provider: str | None = None,
        custom_ops: Libraries = None,
        time_limit: float | None = None,
        memory_limit: int | str | None = None,
        prove_only: bool = False,
        set: InputValues = None,
        freeze_defaults: bool = False,
        outputs: Iterable[str] | None = None,
    ) -> None:
        self.wrapped = wrapped
        self._options = VerifyOptions(
            dims=dims,
            condition=Condition.parse(set, freeze_defaults, outputs),
            inputs=inputs,
            range=range,
            rtol=rtol,
            atol=atol,
            seed=seed,
            exact=exact,
            provider=provider,
            custom_ops=custom_ops,
            time_limit=time_limit,
            memory_limit=memory_limit,
            prove_only=prove_only,
        )
        self.report: Verification | None = None

    def __repr__(self) -> str:
        return f"Verified({self.wrapped!r})"

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        checkpoint = Checkpoint(model)
        try:
            with surfacing_errors():
                result = self.wrapped(model)
                # Even if the pass says that it changed nothing, since it may be wrong.
                self.report = verify_with(checkpoint.original, result.model, self._options)
                if not self.report.ok:
                    blame(checkpoint.original, self.wrapped, self.report, self._options)
                    raise VerificationError(self.report)
        except BaseException:
            checkpoint.restore()
            raise
        return result


def blame(
    original: ir.Model,
    passes: ir.passes.PassBase | Iterable[ir.passes.PassBase],
    report: Verification,
    options: VerifyOptions | None = None,
) -> str | None:
    """Name the first pass after which the reported difference shows, and put it in the report.

    The passes run again, on copies. None if there is no difference, or the passes do not repeat it.

    Args:
        original: The model before the passes. It is not changed.
        passes: A pass, a pass manager, or several.
        report: What `verify` said of their result.
        options: Those that `verify` was given.
    """
    difference = report.first_difference
    steps = [passes] if isinstance(passes, ir.passes.PassBase) else list(passes)
    if report.verdict != Verdict.DIFFERENT or difference is None or not steps:
        return None
    options = options or VerifyOptions(exact=report.exact)
    if difference.inputs is not None:
        options = replace(options, inputs=difference.inputs)
    stages: list[_Stage] = []
    replay = ir.passes.Sequential(*(_recording(step, stages) for step in steps))
    # In a context of its own, apart from the caller's remarks.
    Context().run(_run_quietly, replay, independent_copy(original))

    def is_broken(stage: _Stage) -> bool:
        return verify_with(original, stage.model, options).verdict == Verdict.DIFFERENT

    broken = first_where(stages, is_broken)
    difference.pass_name = None if broken is None else broken.pass_name
    return difference.pass_name


@dataclass
class _Stage:
    pass_name: str
    model: ir.Model


def _run_quietly(passes: ir.passes.PassBase, model: ir.Model) -> None:
    # After a pass that breaks the graph the next may raise; the stages so far hold the fault.
    with collect_remarks(), contextlib.suppress(Exception):
        passes(model)


def _recording(step: ir.passes.PassBase, stages: list[_Stage]) -> ir.passes.PassBase:
    """The pass or pass manager, made to add the model to `stages` after each single pass."""
    if isinstance(step, Verified):
        return _recording(step.wrapped, stages)
    if not isinstance(step, ir.passes.Sequential):
        return _Recorded(step, stages)
    manager = copy.copy(step)
    manager.passes = tuple(_recording(inner, stages) for inner in step.passes)
    return manager


class _Recorded(_Wrapper):
    def __init__(self, wrapped: ir.passes.PassBase, stages: list[_Stage]) -> None:
        self.wrapped, self._stages = wrapped, stages

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        result = self.wrapped(model)
        name = getattr(self.wrapped, "name", None) or type(self.wrapped).__name__
        stage = _Stage(name, result.model)
        self._stages.append(stage)  # first, so that a model too broken to copy is kept as it is
        stage.model = independent_copy(result.model)
        return result
