"""Copies of a model that share only its weights, and the inlining of its functions."""

from __future__ import annotations

import graphlib
from collections import Counter
from collections.abc import Callable

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from onnx_preflight.errors import InputError
from onnx_preflight.graph import all_graphs, all_nodes, nested_graphs

_MOST_ADDED_NODES = 100_000


def snapshot(model: ir.Model) -> ir.Model:
    """A copy with its own graphs, nodes, values and types."""
    try:
        copy = model.clone()
    except RuntimeError:  # cloning needs sorted nodes, and ONNX Runtime does not
        model.graph.sort()
        copy = model.clone()
    copy.meta.update(model.meta)
    for graph in all_graphs(copy):
        outputs = (value for node in graph for value in node.outputs)
        for value in (*graph.inputs, *graph.initializers.values(), *outputs):
            if isinstance(value.type, ir.TensorType):  # clones share it, and `dtype =` edits it
                value.type = ir.TensorType(value.type.dtype, denotation=value.type.denotation)
    return copy


def independent_copy(model: ir.Model) -> ir.Model:
    """A snapshot that is also safe from a pass that writes into a weight's array."""
    copy = snapshot(model)
    convert_tensors(copy, _own_array)
    return copy


def _own_array(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """The tensor, copied if a pass could write into its array."""
    raw = tensor.raw if type(tensor) is ir.Tensor else None
    if not isinstance(raw, np.ndarray) or not raw.flags.writeable:
        return tensor
    return ir.Tensor(
        raw.copy(),
        tensor.dtype,
        name=tensor.name,
        doc_string=tensor.doc_string,
        metadata_props=dict(tensor.metadata_props),
    )


def inline_functions(model: ir.Model) -> None:
    """Put the bodies of the model's functions in the place of their calls, as a runtime does.

    Raises:
        InputError: They cannot be inlined, or would expand to too many nodes.
    """
    if not model.functions:
        return
    if _count_added_nodes(model) > _MOST_ADDED_NODES:
        raise InputError(
            f"the model's functions expand to over {_MOST_ADDED_NODES:,} more nodes, which is "
            "too many; work on a part of the model"
        )
    try:
        InlinePass(criteria=_CallNumbering())(model)
    except (ValueError, RuntimeError) as error:
        raise InputError(
            f"cannot inline the model's functions ({error}); export it without functions"
        ) from None


class _CallNumbering:
    """Accepts each function for inlining, and gives its nodes and values the next free suffix.

    onnx-ir would try `x_2`, `x_3` and so on anew at every call, which takes quadratic time.
    """

    def __init__(self) -> None:
        self._stems: dict[ir.Node | ir.Value, str] = {}
        self._counts: Counter[tuple[str, str]] = Counter()

    def __call__(self, function: ir.Function) -> bool:
        for graph in nested_graphs(function.graph):
            for node in graph:
                self._number(node, "node")
                for value in node.outputs:
                    if value.name:
                        self._number(value, "value")
        return True

    def _number(self, item: ir.Node | ir.Value, kind: str) -> None:
        stem = self._stems.setdefault(item, item.name or kind)
        self._counts[kind, stem] += 1
        count = self._counts[kind, stem]
        item.name = stem if count == 1 else f"{stem}_{count}"


def without_functions(model: ir.Model) -> ir.Model:
    """The model itself if it has no functions, and else an inlined copy."""
    if model.functions:
        model = snapshot(model)
        inline_functions(model)
    return model


def inlined(model: ir.Model) -> ir.Model:
    """As `without_functions`, but a model that cannot be inlined is returned as it is."""
    try:
        return without_functions(model)
    except (InputError, RuntimeError, ValueError):  # ONNX Runtime will say what is wrong with it
        return model


def _count_added_nodes(model: ir.Model) -> int:
    """Counted without inlining: 40 functions that each call the next twice make 2**40 nodes."""
    main = [node.op_identifier() for node in model.graph.all_nodes()]
    bodies = {
        name: [node.op_identifier() for graph in nested_graphs(function.graph) for node in graph]
        for name, function in model.functions.items()
    }
    callees = {name: [op for op in ops if op in bodies] for name, ops in bodies.items()}
    expanded: dict[ir.OperatorIdentifier, int] = {}
    try:
        for name in graphlib.TopologicalSorter(callees).static_order():
            expanded[name] = len(bodies[name]) + sum(expanded[op] for op in callees[name])
    except graphlib.CycleError:
        raise InputError("a function of the model calls itself; export the model again") from None
    return sum(expanded.get(op, 0) for op in main) - sum(map(len, bodies.values()))


def convert_tensors(
    model: ir.Model, convert: Callable[[ir.TensorProtocol], ir.TensorProtocol]
) -> None:
    for graph in all_graphs(model):
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = convert(value.const_value)
    for node in all_nodes(model):
        for name, attr in list(node.attributes.items()):
            if attr.type is ir.AttributeType.TENSOR and not attr.is_ref():
                node.attributes[name] = ir.AttrTensor(name, convert(attr.value), attr.doc_string)
