"""Make stored type and shape annotations true, and write the ones that are missing."""

from __future__ import annotations

import re

import onnx_ir as ir

from onnx_preflight.analysis import Expr, Int, Stated, Symbol, annotated_values, fault
from onnx_preflight.dims import real_name
from onnx_preflight.graph import nested_graphs
from onnx_preflight.rewrites.support import (
    PassContext,
    RewritePass,
    mend_oversized_constants,
    scan_outputs,
    unannotated_values,
    unfused_residuals,
)

_MAX_NAME_LENGTH = 80
_MAX_ROUNDS = 64  # deeper than a file can nest Loops


class RepairShapesPass(RewritePass):
    """Replace annotations that are poisoned or disproven, and add what is proven.

    1. A wrong type, rank or dim is replaced by the proven one, or dropped if there is none.
    2. A dynamic dim is written as its expression, so dims with one name are equal.
    3. A name on a dim stays. Only inside the graph does it give way, to a proven number.

    Left alone: the model's inputs, and whatever cannot be checked, as after an unknown op.
    """

    name = "repair-shapes"

    def rewrite(self, context: PassContext) -> None:
        mend_oversized_constants(context)  # first, since it needs the poisoned annotations
        for _ in range(_MAX_ROUNDS):
            changes_before = context.changes
            _repair_all(context)
            # The only annotation that the facts depend on is a scan output's: it is the shape
            # of the Loop's result after zero iterations.
            if context.changes == changes_before or not context.facts.maybe_empty_loops:
                break
            context.reanalyze()


def _repair_all(context: PassContext) -> None:
    model = context.model
    values = _writable_values(context)
    names = _DimNames(context, values)
    outside_functions = set(nested_graphs(model.graph))
    completed = 0
    for value in values:
        in_function = value.graph not in outside_functions
        if in_function and model.ir_version < 10 and value.type is None:
            continue  # such a file has no place for it
        wrong = fault(value, context.facts)
        # A name inside a function would claim that all its calls have the same size.
        if not _repair(context, value, None if in_function else names):
            continue
        if wrong is None:
            completed += 1
        else:
            where = value.producer() or str(value.name)
            context.applied(where, f"{wrong}; now {value.dtype}{value.shape}")
    if completed:
        context.applied(model.graph.name or "graph", f"completed {completed:,} annotations")


def _writable_values(context: PassContext) -> list[ir.Value]:
    facts = context.facts
    kept = unannotated_values(context.model)
    # A scan output's annotation is its shape after zero iterations, even if it is wrong.
    for loop in facts.maybe_empty_loops:
        kept.update(value for value in scan_outputs(loop) if fault(value, facts))
    return [
        value
        for value in annotated_values(facts)
        if value not in kept and context.may_annotate(value)
    ]


class _DimNames:
    """One name for each expression, and never one name for two."""

    def __init__(self, context: PassContext, values: list[ir.Value]) -> None:
        self._names: dict[Expr, str] = {}
        self._disguised = unfused_residuals(context.model, context.facts)
        self._meanings: dict[str, Int | None] = dict(context.facts.input_dims)
        for value in values:
            proven = context.facts[value].dims or ()
            for axis, stated in enumerate(value.shape or ()):
                if (name := real_name(stated)) is not None:
                    self._meanings.setdefault(name, proven[axis] if axis < len(proven) else None)

    def name_of(self, dim: Expr, value: ir.Value, axis: int) -> str:
        if dim not in self._names:
            self._names[dim] = self._new_name(dim, fallback=f"{value.name}:{axis}")
        # In brackets it says the same, but not to a runtime that compares names.
        return f"({self._names[dim]})" if value in self._disguised else self._names[dim]

    def _new_name(self, dim: Expr, fallback: str) -> str:
        name = str(dim)
        # A huge number in a name would look like poison, and other tools parse names.
        is_unwieldy = len(name) > _MAX_NAME_LENGTH or re.search(r"\d{9}", name)
        if is_unwieldy and not isinstance(dim, Symbol):
            name = fallback
        while self._meanings.setdefault(name, dim) is not dim:
            name += "_"
        return name


def _repair(context: PassContext, value: ir.Value, names: _DimNames | None) -> bool:
    """Bring one annotation in line with the facts. Returns whether it changed."""
    fact = context.facts[value]
    if fact.container is not None or not isinstance(value.type, ir.TensorType | None):
        return False
    old_dtype, old_shape = value.dtype, value.shape
    context.edit.annotate(value, fact.dtype, old_shape)
    # ONNX stores a shape inside a type, so without a type none can be added.
    if old_shape is not None or (fact.dims is not None and value.type is not None):
        dims = _true_dims(context, value, names)
        if old_shape is None or [_plain(dim) for dim in old_shape] != dims:
            context.edit.annotate(value, None, _with_denotations(dims, old_shape))
    return value.shape is not old_shape or value.dtype != old_dtype


def _true_dims(
    context: PassContext, value: ir.Value, names: _DimNames | None
) -> list[int | str | None]:
    stated = Stated(value, context.facts)
    dims: list[int | str | None] = []
    for axis, proven in enumerate(stated.proven):
        kept = stated.kept(axis)
        if isinstance(kept, str) and value in context.model.graph.outputs:  # case 3
            dims.append(kept)
        elif isinstance(proven, int):  # case 1
            dims.append(proven)
        elif kept is None and isinstance(proven, Expr) and names is not None:  # case 2
            dims.append(names.name_of(proven, value, axis))
        else:
            dims.append(kept)
    return dims


def _plain(dim: int | ir.SymbolicDim) -> int | str | None:
    return dim if isinstance(dim, int) else dim.value


def _with_denotations(dims: list[int | str | None], old: ir.Shape | None) -> ir.Shape:
    if old is None or len(old) != len(dims):
        return ir.Shape(dims)
    return ir.Shape(dims, denotations=[old.get_denotation(axis) for axis in range(len(old))])
