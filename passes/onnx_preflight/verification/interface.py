"""Compare what two models take and give, without running them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from onnx_preflight.analysis import analyze
from onnx_preflight.dims import dynamic_axes, input_axes
from onnx_preflight.graph import callable_inputs
from onnx_preflight.verification.report import Cause, Difference

_ByName = dict[str | None, ir.Value]
_Changes = Iterator[tuple[ir.Value, str]]  # a value, and what changed about it


def interface_difference(a: ir.Model, b: ir.Model) -> Difference | None:
    """The first change of inputs or outputs that would break a caller of A."""
    for value, message in _changes(a, b):
        return Difference.at(value, {}, message, Cause.INTERFACE)
    return None


def fixed_dims(a: ir.Model, b: ir.Model) -> dict[str, int]:
    """The dims that A leaves open and B fixes. Axes of one name that B sizes apart go by label."""
    axes_in_b = {value.name: input_axes(value) or () for value in b.graph.inputs}
    by_name: dict[str, dict[str, int | None]] = {}
    for axis in dynamic_axes(a):
        if axis.default is None:
            theirs = dict(enumerate(axes_in_b.get(axis.input, ()))).get(axis.axis)
            size = theirs if isinstance(theirs, int) else None
            by_name.setdefault(axis.declared or axis.label, {})[axis.label] = size
    fixed: dict[str, int | None] = {}
    for name, by_label in by_name.items():
        first, *others = set(by_label.values())
        fixed |= by_label if others else {name: first}
    return {name: size for name, size in fixed.items() if size is not None}


def _changes(a: ir.Model, b: ir.Model) -> _Changes:
    inputs_a, inputs_b = _by_name(callable_inputs(a)), _by_name(callable_inputs(b))
    outputs_a, outputs_b = _by_name(a.graph.outputs), _by_name(b.graph.outputs)
    for name, value in inputs_b.items():
        if value.is_initializer():
            continue
        if name not in inputs_a:
            yield value, f"B needs an input {name} that A does not have"
        elif inputs_a[name].is_initializer():
            yield value, f"input {name} has a default in A and none in B"
    yield from _lost_or_retyped("input", inputs_a, inputs_b, a)
    yield from _lost_or_retyped("output", outputs_a, outputs_b, a)
    for name, value in outputs_b.items():
        if name not in outputs_a:
            yield value, f"B has an output {name} that A does not have"
    for ours, theirs in zip(a.graph.outputs, b.graph.outputs):  # one may be listed twice
        if ours.name != theirs.name:
            yield ours, f"B has output {theirs.name} in the place of {ours.name}"
    if (count := len(a.graph.outputs)) != len(b.graph.outputs):
        yield a.graph.outputs[-1], f"A lists {count} outputs, and B {len(b.graph.outputs)}"


def _lost_or_retyped(role: str, in_a: _ByName, in_b: _ByName, a: ir.Model) -> _Changes:
    for name, value in in_a.items():
        if name not in in_b:
            kind = "overridable input" if role == "input" and value.is_initializer() else role
            yield value, f"B has no {kind} {name}"
            continue
        ours, theirs = value.type, in_b[name].type
        if ours is None or theirs is None or ours == theirs:
            continue
        is_repair = isinstance(theirs, ir.TensorType) and analyze(a)[value].dtype == theirs.dtype
        # B may correct an output whose declared type in A is not the one that A computes.
        if role == "input" or not is_repair or ours.dtype == theirs.dtype:
            yield value, f"{role} {name} is {ours} in A and {theirs} in B"


def _by_name(values: Iterable[ir.Value]) -> _ByName:
    return {value.name: value for value in values}
