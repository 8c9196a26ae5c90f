"""Make stored type and shape annotations true, and write the ones that are missing."""

from __future__ import annotations

import re
from collections.abc import Iterator

import onnx_ir as ir

from onnx_preflight.analysis import Expr, Fact, Int, Stated, Symbol, annotated_values, fault
from onnx_preflight.dims import real_name
from onnx_preflight.graph import label, nested_graphs, subgraphs
from onnx_preflight.rewrites.support.base import RewritePass
from onnx_preflight.rewrites.support.narrow_weights import unannotated_values
from onnx_preflight.rewrites.support.ort_quirks.fragile import scan_outputs
from onnx_preflight.rewrites.support.ort_quirks.runtime_view import unfused_residuals
from onnx_preflight.rewrites.support.oversized import rederive
from onnx_preflight.rewrites.support.rounds import Round

_MAX_NAME = 80


class RepairShapesPass(RewritePass):
    """Replace annotations that are poisoned or disproven, and add what is proven.

    - A wrong type, rank or dim is replaced by the proven one, or dropped if there is none.
    - A dynamic dim is written as its expression, so dims with one name are equal.
    - A name on a dim stays. Only inside the graph does it give way, to a proven number.

    Left alone: the model's inputs, and whatever cannot be checked, as after an unknown op.
    """

    name = "repair-shapes"

    def _rewrite(self, model: ir.Model) -> None:
        for node, message in rederive(model):  # it needs the poisoned annotations
            self._applied(node, message, warning=True)
        look = Round(model)
        # The annotation of a scan output bears on the Loop's own result.
        while self._repair(look) and look.facts.maybe_empty_loops:
            known, look = look.facts, Round(model)
            if look.facts is known:
                break

    def _repair(self, look: Round) -> bool:
        model, done = look.model, len(self.remarks)
        values = list(_writable(look))
        names = _Names(look, values)
        # A name inside a function would claim that all its calls have the same size.
        named = set(nested_graphs(model.graph))
        filled = 0
        for value in values:
            fact = look.facts[value]
            wrong = fault(value, look.facts)
            if value.graph not in named and model.ir_version < 10 and value.type is None:
                continue  # such a file has no place for it
            if not _annotate(value, fact, look, names, value.graph in named):
                continue
            producer = value.producer()
            if wrong is None:
                filled += 1
            else:
                where = str(value.name) if producer is None else label(producer)
                self._applied(where, f"{wrong}; now {_show(value)}")
        if filled:
            self._applied(model.graph.name or "graph", f"completed {filled:,} annotations")
        return len(self.remarks) > done


def _writable(look: Round) -> Iterator[ir.Value]:
    # A scan output's annotation is its shape after zero iterations, even if it is wrong.
    loops = look.facts.maybe_empty_loops
    fixed = {v for loop in loops for v in scan_outputs(loop) if fault(v, look.facts)}
    fixed.update(v for node in look.fragile for body in subgraphs(node) for v in body.inputs)
    fixed.update(unannotated_values(look.model))
    for value in annotated_values(look.facts):
        if value not in fixed and value.producer() not in look.fragile:
            if value.graph is not None and look.may_edit(value.graph):
                yield value


class _Names:
    """One name for each expression, and never one name for two."""

    def __init__(self, look: Round, values: list[ir.Value]) -> None:
        self._owners: dict[str, Int | None] = dict(look.facts.input_dims)
        self._names: dict[Expr, str] = {}
        self._apart = unfused_residuals(look.model, look.facts, look.model.graph)
        for value in values:
            dims = look.facts[value].dims
            for axis, stated in enumerate(value.shape or ()):
                if (name := real_name(stated)) is not None:
                    self._owners.setdefault(name, dims[axis] if dims and axis < len(dims) else None)

    def of(self, dim: Expr, value: ir.Value, axis: int) -> str:
        if dim not in self._names:
            name = str(dim)
            # A huge number in a name would look like poison, and other tools parse names.
            if not isinstance(dim, Symbol) and (len(name) > _MAX_NAME or re.search(r"\d{9}", name)):
                name = f"{value.name}:{axis}"
            while self._owners.setdefault(name, dim) is not dim:
                name += "_"
            self._names[dim] = name
        # In brackets it says the same, but not to a runtime that compares names.
        return f"({self._names[dim]})" if value in self._apart else self._names[dim]


def _annotate(value: ir.Value, fact: Fact, look: Round, names: _Names, named: bool) -> bool:
    """Bring one annotation in line with a fact. Returns whether it changed."""
    if fact.container is not None or not isinstance(value.type, ir.TensorType | None):
        return False
    old_type, old_shape = value.dtype, value.shape
    if fact.dtype is not None and fact.dtype != old_type:
        value.type = ir.TensorType(fact.dtype)
    if value.type is None and old_shape is None:
        return False
    stated = Stated(value, look.facts)
    dims: list[int | str | None] = []
    for axis, proven in enumerate(stated.proven):
        kept = stated.kept(axis)
        if isinstance(proven, int) and not (
            isinstance(kept, str) and value in look.model.graph.outputs
        ):
            dims.append(proven)
        elif kept is None and isinstance(proven, Expr) and named:
            dims.append(names.of(proven, value, axis))
        else:
            dims.append(kept)
    if fact.dims is not None or old_shape is not None:
        if old_shape is None or [getattr(dim, "value", dim) for dim in old_shape] != dims:
            value.shape = ir.Shape(dims)
            if old_shape is not None and len(old_shape) == len(dims):
                for axis in range(len(dims)):
                    value.shape.set_denotation(axis, old_shape.get_denotation(axis))
    return value.shape is not old_shape or value.dtype != old_type


def _show(value: ir.Value) -> str:
    return f"{value.dtype}{value.shape}"
