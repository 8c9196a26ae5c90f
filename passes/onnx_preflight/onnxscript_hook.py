"""onnxscript's optimizer, with our passes around it."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from onnx_preflight import storage
from onnx_preflight.analysis import INTEGER_RANGES, Analysis, Unknown, analyze, slice_bounds
from onnx_preflight.dims import input_axes
from onnx_preflight.graph import all_nodes, is_op
from onnx_preflight.pass_errors import surfacing_errors
from onnx_preflight.presets import pipeline

__all__ = ["optimize"]

_Model = TypeVar("_Model", onnx.ModelProto, ir.Model)
_HIDDEN = "onnx_preflight.hidden"
# On large integers, NumPy and the runtime get different results from these.
_INEXACT = ("Cast", "CastLike", "Pow", "ReduceProd", "ReduceSum")


def optimize(
    model: _Model, num_iterations: int = 2, *, verify: bool = False, **options: Any
) -> _Model:
    """A drop-in for `onnxscript.optimizer.optimize` that is safe from sentinels and overflow.

    An `ir.Model` is changed in place, and its weights need not be attached yet. For a proto, a
    new one is returned.

    Args:
        model: The model to optimize.
        num_iterations: As in onnxscript.
        verify: Compare the result with the original under ONNX Runtime. This catches what
            onnxscript's own rules get wrong, and then leaves the model as it was.
        **options: onnxscript's other keywords, such as `inline` and `input_size_limit`.

    Raises:
        VerificationError: With `verify`, the results changed or could not be compared.
    """
    step: ir.passes.PassBase = _GuardedOptimizer({"num_iterations": num_iterations, **options})
    if verify:
        from onnx_preflight.verification import Verified

        step = Verified(step)
    with surfacing_errors():
        if isinstance(model, ir.Model):
            return step(model).model
        return storage.to_proto(step(storage.from_proto(model)).model)


class _GuardedOptimizer(ir.passes.InPlacePass):
    """Our passes, then onnxscript's optimizer with hazards out of its sight, then ours again."""

    name = "onnxscript"

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        from onnxscript.optimizer import optimize_ir

        inspect.signature(optimize_ir).bind(model, **self._options)  # fail before any change
        if self._options.get("inline", True) and model.functions:
            InlinePass()(model)
        # Repair first: onnxscript never asks before it folds a poisoned annotation.
        pipeline(passes=["fold-constants", "slice-sentinels", "repair-shapes"])(model)
        with _hiding_hazards(model), _distinct_input_dims(model):
            optimize_ir(model, **self._options)
        pipeline(passes=["slice-sentinels", "repair-shapes"])(model)
        return ir.passes.PassResult(model, True)


@contextmanager
def _distinct_input_dims(model: ir.Model) -> Iterator[None]:
    """onnxscript would fold a dim declared as -1 to that number, and take all `?` for one size."""
    declared = {value: value.shape for value in model.graph.inputs}
    for value in declared:
        if (axes := input_axes(value)) is not None:
            value.shape = ir.Shape(axes)
    try:
        yield
    finally:
        for value, shape in declared.items():
            value.shape = shape


@contextmanager
def _hiding_hazards(model: ir.Model) -> Iterator[None]:
    """Make the nodes that onnxscript would misjudge look like custom ops.

    `should_fold` is not enough: it does not stop shape inference or the symbolic evaluators.
    """
    facts = analyze(model)
    hazards = [node for graph in facts.graphs() for node in graph if _is_hazard(node, facts)]
    for node in hazards:
        node.domain = _HIDDEN
    roots: list[ir.Graph | ir.Function] = [model.graph, *model.functions.values()]
    versions = [root.opset_imports.get("") for root in roots]
    for root in roots:
        root.opset_imports[_HIDDEN] = 1
    try:
        yield
    finally:
        for node in all_nodes(model):
            if node.domain == _HIDDEN:
                node.domain = ""
        for root, version in zip(roots, versions):
            root.opset_imports.pop(_HIDDEN, None)
            if version is not None:  # it looks unused if every standard node was hidden
                root.opset_imports.setdefault("", version)


def _is_hazard(node: ir.Node, facts: Analysis) -> bool:
    if is_op(node, "Slice"):
        try:
            bounds = slice_bounds(facts.call(node))
        except Unknown:
            return False
        # ONNX's inference and its reference evaluator each misread some reversals.
        is_static = facts[node.inputs[0]].count is not None
        return any(bound.ambiguous or (bound.backward and is_static) for bound in bounds)
    if not is_op(node, *_INEXACT) or facts[node.outputs[0]].dtype not in INTEGER_RANGES:
        return False
    # The analysis keeps a node's exact results only where its type may not hold them.
    return any(isinstance(exact, int) for exact in facts.unwrapped(node) or ())
