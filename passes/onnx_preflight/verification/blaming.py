"""Verify a pass as it runs, and name the pass at fault."""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Iterable
from contextvars import Context
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnx_preflight.dims import DimSpecs
from onnx_preflight.remarks import collect_remarks
from onnx_preflight.runtime import Libraries
from onnx_preflight.verification.copying import convert_tensors, snapshot
from onnx_preflight.verification.options import VerifyOptions
from onnx_preflight.verification.report import Verification, VerificationError
from onnx_preflight.verification.samples import Inputs
from onnx_preflight.verification.verifier import verify_with

_MODEL_FIELDS = (
    "graph",
    "ir_version",
    "producer_name",
    "producer_version",
    "domain",
    "model_version",
    "doc_string",
)


class Verified(ir.passes.PassBase):
    """Run any pass or pass manager, and raise if it changes the model's results.

    On any error the caller's model is put back as it was. The keywords are those of `verify`;
    with `exact=True`, rounding is a change too.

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
        rtol: float | None = None,
        atol: float | None = None,
        seed: int = 0,
        exact: bool = False,
        provider: str | None = None,
        custom_ops: Libraries = None,
        time_limit: float | None = None,
        memory_limit: int | str | None = None,
    ) -> None:
        self.wrapped = wrapped
        self._options = VerifyOptions(
            dims=dims,
            inputs=inputs,
            rtol=rtol,
            atol=atol,
            seed=seed,
            exact=exact,
            provider=provider,
            custom_ops=custom_ops,
            time_limit=time_limit,
            memory_limit=memory_limit,
        )
        self.report: Verification | None = None

    def __repr__(self) -> str:
        return f"Verified({self.wrapped!r})"

    @property
    def in_place(self) -> bool:
        return self.wrapped.in_place

    @property
    def changes_input(self) -> bool:
        return self.wrapped.changes_input

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        original = _independent(model)
        try:
            result = self.wrapped(model)
            # `modified` is the pass's own claim, so it earns no shortcut.
            self.report = report = verify_with(original, result.model, self._options)
            if not report.ok:
                blame(original, self.wrapped, report, self._options)
                raise VerificationError(report)
        except BaseException:
            _restore(model, original)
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
    if report.verdict != "different" or difference is None:
        return None
    options = options or VerifyOptions(exact=report.exact)
    if difference.inputs is not None:
        options = replace(options, inputs=difference.inputs)
    stages: list[tuple[str, ir.Model]] = []
    steps = [passes] if isinstance(passes, ir.passes.PassBase) else passes
    Context().run(_replay, _independent(original), steps, stages)  # no remark is heard twice

    def broken(stage: tuple[str, ir.Model]) -> bool:
        return verify_with(original, stage[1], options).verdict == "different"

    index = bisect.bisect_left(stages, True, key=broken)
    difference.pass_name = stages[index][0] if index < len(stages) else None
    return difference.pass_name


def _replay(
    model: ir.Model, passes: Iterable[ir.passes.PassBase], stages: list[tuple[str, ir.Model]]
) -> None:
    """Run the passes one by one, as their managers would, and keep the model after each."""

    def run(step: ir.passes.PassBase, model: ir.Model) -> ir.passes.PassResult:
        if isinstance(step, Verified):
            return run(step.wrapped, model)
        if not isinstance(step, ir.passes.Sequential):
            result = step(model)
            name = getattr(step, "name", None) or type(step).__name__
            stages.append((name, result.model))  # stays if it is too broken to copy
            stages[-1] = name, _independent(result.model)
            return result
        modified = False
        for _ in range(getattr(step, "steps", 1)):
            changed = False
            for inner in step.passes:
                result = run(inner, model)
                model, changed = result.model, changed or result.modified
            modified |= changed
            if not changed and getattr(step, "early_stop", True):
                break
        return ir.passes.PassResult(model, modified)

    # After a pass that breaks the graph the next may raise; the stages so far hold the fault.
    with collect_remarks(), contextlib.suppress(Exception):
        for step in passes:
            model = run(step, model).model


def _independent(model: ir.Model) -> ir.Model:
    copy = snapshot(model)
    convert_tensors(copy, _own_array)
    return copy


def _own_array(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """The tensor, copied if a pass could write into its array."""
    raw = tensor.raw if type(tensor) is ir.Tensor else None
    if not isinstance(raw, np.ndarray) or not raw.flags.writeable:
        return tensor
    notes = {"doc_string": tensor.doc_string, "metadata_props": dict(tensor.metadata_props)}
    return ir.Tensor(raw.copy(), tensor.dtype, name=tensor.name, **notes)  # type: ignore[arg-type]


def _restore(model: ir.Model, original: ir.Model) -> None:
    for name in _MODEL_FIELDS:
        setattr(model, name, getattr(original, name))
    model.functions.clear()
    model.functions.update(original.functions)
    model.metadata_props.clear()
    model.metadata_props.update(original.metadata_props)
    model.meta.clear()
    model.meta.update(original.meta)
