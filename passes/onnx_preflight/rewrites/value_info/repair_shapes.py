"""Make stored type and shape annotations true, and write the ones that are missing."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.analysis import Expr, Int
from onnx_preflight.graph import is_op
from onnx_preflight.rewrites.support import PassContext, RewritePass, mend_oversized_constants
from onnx_preflight.rewrites.value_info.dim_naming import DimNaming
from onnx_preflight.sizes import Stated, annotated_values, fault
from onnx_preflight.targets import (
    hidden_values,
    misinferences,
    misinfers_slices,
    scan_outputs,
    slice_annotations,
    unannotated_values,
    unfused_residuals,
)

_Withheld = dict[Expr, set[ir.Node]]


class RepairShapesPass(RewritePass):
    """Replace annotations that are poisoned or disproven, and add what is proven.

    1. A wrong type, rank or number is replaced by the proven one, or dropped if there is none.
    2. A name on an output of the model stays. Inside the graph, one stays if it is proven.
    3. A dynamic dim with no name gets that of the input dim that it equals.

    Left alone: the model's inputs, and numbers that cannot be checked, as after an unknown op.
    Not added: a name that stands for two sizes, a name that would set off a slower fusion, and a
    number that comes of broadcasting a dynamic dim, which tract would refuse.

    Args:
        expressions: Name every other dynamic dim by its expression, such as `min(T, 512)`.
            Some runtimes refuse a model with such names.
        complete: Add what is proven. Without it, only what is wrong is changed.
    """

    name = "repair-shapes"

    def __init__(self, *, expressions: bool = False, complete: bool = True) -> None:
        super().__init__()
        self._expressions, self._complete = expressions, complete

    def rewrite(self, context: PassContext) -> None:
        mend_oversized_constants(context)  # first, since it needs the poisoned annotations
        withheld = self._withheld(context)
        while True:
            changes_before = context.changes
            _repair_all(context, withheld, expressions=self._expressions, complete=self._complete)
            if context.changes == changes_before or not withheld:
                return
            # If the runtime can now infer a withheld name anyway, it need not be withheld.
            earlier, withheld = withheld, self._withheld(context)
            if withheld == earlier:
                return

    def _withheld(self, context: PassContext) -> _Withheld:
        only_input_dims = not self._expressions
        return unfused_residuals(context.model, context.facts, only_input_dims=only_input_dims)


def _repair_all(
    context: PassContext, withheld: _Withheld, *, expressions: bool, complete: bool
) -> None:
    model = context.model
    values = _writable_values(context)
    shapes = _TrueShapes(context, values, withheld, expressions=expressions)
    completed, new_work = 0, _annotations_matter(context)
    for value in values:
        if shapes.is_in_function(value) and model.ir_version < 10 and value.type is None:
            continue  # such a file has no place for it
        wrong = fault(value, context.facts)
        if (wrong is None and not complete) or not _repair(context, value, shapes):
            continue
        if wrong is None:
            completed += 1
        else:
            where = value.producer() or str(value.name)
            context.applied(where, f"{wrong}; now {value.dtype}{value.shape}", new_work=new_work)
    if misinfers_slices(model):
        for value, dtype, shape in slice_annotations(model, context.facts, context.frozen_nodes()):
            context.edit.annotate(value, dtype, shape)
            completed += 1
    if completed:
        message = f"completed {completed:,} annotations"
        context.applied(model.graph.name or "graph", message, new_work=new_work)


def _annotations_matter(context: PassContext) -> bool:
    """Whether new annotations can change the facts, or let another pass do more."""
    # A scan output's annotation is the shape of its Loop's result after zero iterations.
    if context.facts.maybe_empty_loops or misinferences(context.edit.analysis):
        return True
    # An Identity before a subgraph's output stays as long as that output's shape is unproven.
    inner = (graph for graph in context.edit.graphs if graph is not context.model.graph)
    return any(is_op(value.producer(), "Identity") for graph in inner for value in graph.outputs)


def _writable_values(context: PassContext) -> list[ir.Value]:
    facts = context.facts
    kept = unannotated_values(context.model) | hidden_values(context.model)
    # A scan output's annotation is its shape after zero iterations, even if it is wrong.
    for loop in facts.maybe_empty_loops:
        kept.update(value for value in scan_outputs(loop) if fault(value, facts))
    return [
        value
        for value in annotated_values(facts)
        if value not in kept and context.may_annotate(value)
    ]


class _TrueShapes:
    """The dims to state for each value."""

    def __init__(
        self,
        context: PassContext,
        values: list[ir.Value],
        withheld: _Withheld,
        *,
        expressions: bool,
    ) -> None:
        self._model, self._facts = context.model, context.facts
        self._naming = DimNaming(self._model, self._facts, values, expressions=expressions)
        self._withheld = withheld
        self._outside_functions = set(context.edit.graphs.within(self._model.graph))

    def is_in_function(self, value: ir.Value) -> bool:
        return value.graph not in self._outside_functions

    def dims(self, value: ir.Value) -> list[int | str | None]:
        stated = Stated(value, self._facts)
        return [self._dim(value, stated.kept(i), size) for i, size in enumerate(stated.proven)]

    def _dim(self, value: ir.Value, stated: int | str | None, size: Int | None) -> int | str | None:
        if isinstance(stated, str) and not self._naming.keeps(value, stated, size):  # case 2
            stated = None
        is_output_name = isinstance(stated, str) and value in self._model.graph.outputs
        if isinstance(size, int) and not is_output_name:  # case 1
            return size if stated is not None or self._naming.adds_number(value, size) else None
        # A name inside a function would claim that all its calls have the same size.
        if stated is not None or not isinstance(size, Expr) or self.is_in_function(value):
            return stated
        is_withheld = value.producer() in self._withheld.get(size, ())
        return self._naming.new_name(value, size, only_if_needed=is_withheld)  # case 3


def _repair(context: PassContext, value: ir.Value, shapes: _TrueShapes) -> bool:
    """Bring one annotation in line with the facts. Returns whether it changed."""
    fact = context.facts[value]
    if fact.container is not None or not isinstance(value.type, ir.TensorType | None):
        return False
    old_dtype, old_shape = value.dtype, value.shape
    context.edit.annotate(value, fact.dtype, old_shape)
    # ONNX stores a shape inside a type, so without a type none can be added.
    if old_shape is not None or (fact.dims is not None and value.type is not None):
        dims = shapes.dims(value)
        if old_shape is None or [_plain(dim) for dim in old_shape] != dims:
            context.edit.annotate(value, None, _with_denotations(dims, old_shape))
    return value.shape is not old_shape or value.dtype != old_dtype


def _plain(dim: int | ir.SymbolicDim) -> int | str | None:
    return dim if isinstance(dim, int) else dim.value


def _with_denotations(dims: list[int | str | None], old: ir.Shape | None) -> ir.Shape:
    if old is None or len(old) != len(dims):
        return ir.Shape(dims)
    return ir.Shape(dims, denotations=[old.get_denotation(axis) for axis in range(len(old))])
