"""onnxscript's optimizer, with our passes around it."""

from __future__ import annotations

import inspect
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from onnx_preflight import storage
from onnx_preflight.analysis import (
    INTEGER_RANGES,
    Analysis,
    Expr,
    Unknown,
    analyze,
    lower,
    slice_bounds,
)
from onnx_preflight.graph import all_nodes, is_op, nested_graphs, opset_version, producer_of
from onnx_preflight.pass_errors import surfacing_errors
from onnx_preflight.presets import pipeline
from onnx_preflight.rewrites import RepairShapesPass, ReplaceSliceSentinelsPass

__all__ = ["optimize"]

_Model = TypeVar("_Model", onnx.ModelProto, ir.Model)
_HIDDEN = "onnx_preflight.hidden"
_STAND_IN = "onnx_preflight_dim_"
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
        # Repair first: onnxscript never asks before it folds a poisoned annotation. But tell it
        # nothing new, since each constant or shape of ours lets more of its wrong rules match.
        ReplaceSliceSentinelsPass()(model)
        RepairShapesPass(complete=False)(model)
        facts = analyze(model)
        with _hiding_hazards(model, facts), _proven_dim_names(model, facts):
            optimize_ir(model, **self._options)
        _drop_early_allowzero(model)
        pipeline(passes=["fold-constants", "slice-sentinels", "repair-shapes"])(model)
        return ir.passes.PassResult(model, True)


@contextmanager
def _proven_dim_names(model: ir.Model, facts: Analysis) -> Iterator[None]:
    """For the block, give two dims one name only if they are proven equal.

    onnxscript believes every name. It would also take all `?` for one size, and fold a dim that
    is declared as -1 to that number.
    """
    declared = {value: value.shape for value in _values(model)}
    output_shapes = [value.shape for value in model.graph.outputs]
    stand_ins: dict[Hashable, str] = {}
    for value, shape in declared.items():
        if shape is None:
            continue
        proven = facts[value].dims or ()
        dims: list[int | str] = []
        for axis, dim in enumerate(shape):
            if isinstance(dim, int) and dim >= 0:
                dims.append(dim)
                continue
            is_known = len(proven) == len(shape) and isinstance(proven[axis], Expr)
            size = proven[axis] if is_known else (value, axis)
            dims.append(stand_ins.setdefault(size, f"{_STAND_IN}{len(stand_ins)}"))
        value.shape = ir.Shape(dims)
    try:
        yield
    finally:
        # An output may be a new value by now, or the same value as an input.
        declared.update(zip(model.graph.outputs, output_shapes))
        for value in _values(model):
            value.shape = _without_stand_ins(value.shape, declared.get(value))
        for value in model.graph.inputs:
            value.shape = declared[value]


def _values(model: ir.Model) -> Iterator[ir.Value]:
    """The inputs and node outputs outside functions."""
    for graph in nested_graphs(model.graph):
        yield from graph.inputs
        yield from (value for node in graph for value in node.outputs)


def _without_stand_ins(shape: ir.Shape | None, declared: ir.Shape | None) -> ir.Shape | None:
    """The declared shape, or else what onnxscript has inferred, less the names that we gave it."""
    if declared is not None or shape is None:
        return declared
    return ir.Shape([None if _STAND_IN in str(dim) else dim for dim in shape])


@contextmanager
def _hiding_hazards(model: ir.Model, facts: Analysis) -> Iterator[None]:
    """Make the nodes that onnxscript would misjudge look like custom ops.

    `should_fold` is not enough: it does not stop shape inference or the symbolic evaluators.
    """
    nodes, opset = (node for graph in facts.graphs() for node in graph), _opset(model)
    hazards = [node for node in nodes if _is_hazard(node, facts, opset)]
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


def _is_hazard(node: ir.Node, facts: Analysis, opset: int) -> bool:
    """Whether onnxscript would get this node wrong.

    Its rules ask neither for the model's opset nor whether a tensor is empty, and a real dim in
    place of a sentinel lets them match where they would not in the original.
    """
    if is_op(node, "Slice"):
        return _is_misread_slice(node, facts) or _becomes_a_bad_split(node, facts, opset)
    if is_op(node, "Reshape", "Flatten"):  # in the target that it writes, a 0 has other meanings
        return 0 in (facts[node.outputs[0]].dims or ())
    if is_op(node, "Concat"):
        return _joins_an_empty_misfit(node, facts)
    if is_op(node, "Min", "Max"):  # two become a Clip in the form of opset 12
        return opset < 12 and any(is_op(producer_of(v), "Min", "Max") for v in node.inputs)
    if is_op(node, "Softmax", "LogSoftmax", "Hardmax"):  # folded as in opset 13
        return opset < 13
    if is_op(node, "ScatterND"):  # taken for a copy of the updates
        return node.attributes.get_string("reduction", "none") != "none"
    if is_op(node, "SplitToSequence") and len(node.inputs) > 1:  # becomes a Split of opset 18
        return opset < 13 or (opset < 18 and not facts[node.inputs[1]].dims)
    if is_op(node, "Abs"):  # it takes any sum of dims and numbers for positive
        return any(lower(element) < 0 for element in facts[node.inputs[0]].elements or ())
    if not is_op(node, *_INEXACT) or facts[node.outputs[0]].dtype not in INTEGER_RANGES:
        return False
    # The analysis keeps a node's exact results only where its type may not hold them.
    return any(isinstance(exact, int) for exact in facts.unwrapped(node) or ())


def _is_misread_slice(node: ir.Node, facts: Analysis) -> bool:
    """ONNX's inference and its reference evaluator each misread some reversals."""
    try:
        bounds = slice_bounds(facts.call(node))
    except Unknown:
        return False
    is_static = facts[node.inputs[0]].count is not None
    return any(bound.ambiguous or (bound.backward and is_static) for bound in bounds)


def _becomes_a_bad_split(node: ir.Node, facts: Analysis, opset: int) -> bool:
    """The halves of the last axis become a Split of opset 18, which cuts an odd length later."""
    dims = facts[node.inputs[0]].dims
    if len(node.inputs) < 4 or not dims or not isinstance(length := dims[-1], int):
        return False
    start, end = (facts[bound].constant for bound in node.inputs[1:3])
    is_second_half = start == (length // 2,) and end == (length,)
    return is_second_half and (opset < 18 or length % 2 == 1)


def _joins_an_empty_misfit(node: ir.Node, facts: Analysis) -> bool:
    """It drops an empty operand. The runtime lets one have any shape, and may give that back."""
    shapes = [facts[value].dims or () for value in node.inputs]
    if not any(0 in dims for dims in shapes):
        return False
    axis = node.attributes.get_int("axis", 0)
    other_axes = {tuple(d for i, d in enumerate(dims) if i != axis % len(dims)) for dims in shapes}
    return len(other_axes) > 1


def _drop_early_allowzero(model: ir.Model) -> None:
    """onnxscript sets it in any opset. Its targets hold no 0, so it makes no difference."""
    if _opset(model) < 14:
        for node in all_nodes(model):
            if is_op(node, "Reshape"):
                node.attributes.pop("allowzero", None)


def _opset(model: ir.Model) -> int:
    """The standard opset of the main graph, or else of its functions."""
    roots: list[ir.Graph | ir.Function] = [model.graph, *model.functions.values()]
    return next(filter(None, map(opset_version, roots)), 1)
