"""ONNX Runtime reuses a buffer for a value whose stated shape is the same. That can do harm."""

from __future__ import annotations

from collections.abc import Container, Iterator
from typing import NamedTuple

import onnx_ir as ir

from onnx_preflight.analysis import FLOAT_BITS, INTEGER_RANGES, Analysis, Expr, is_lazy_weight_gate
from onnx_preflight.graph import all_nodes, is_op, nested_graphs, opset_version, subgraphs

# How the dim names of `hide-sizes` start. Other runtimes read nothing into a name with `unk__`.
HIDDEN_DIM = "unk__hidden_"
# The types that ONNX Runtime's Size takes. It has no kernel for float16, but widens it first.
SIZE_TYPES = {*INTEGER_RANGES, *FLOAT_BITS, ir.DataType.STRING, ir.DataType.FLOAT16}


class Annotation(NamedTuple):
    value: ir.Value
    dtype: ir.DataType
    shape: ir.Shape


def misinfers_slices(model: ir.Model) -> bool:
    """Whether a Slice with constant bounds is inferred to have its input's dim names.

    Opset 10 does that, and the runtime then reuses a buffer of the wrong size.
    """
    return opset_version(model.graph) == 10


def slice_annotations(
    model: ir.Model, facts: Analysis, skip: Container[ir.Node]
) -> Iterator[Annotation]:
    """Annotations for the axes that Slices change. A stated dim overrules a misinferred one."""
    for graph in nested_graphs(model.graph):
        for node in graph:
            if (
                is_op(node, "Slice")
                and node not in skip
                and (annotation := _slice_annotation(node, facts))
            ):
                yield annotation


def _slice_annotation(node: ir.Node, facts: Analysis) -> Annotation | None:
    result = node.outputs[0]
    before, after = facts[node.inputs[0]], facts[result]
    if before.dims is None or after.dims is None or after.dtype is None:
        return None
    stated = list(result.shape or [ir.SymbolicDim(None)] * len(after.dims))
    dims: list[int | str | ir.SymbolicDim] = list(stated)
    for axis, (old, new, dim) in enumerate(zip(before.dims, after.dims, stated)):
        is_stated = isinstance(dim, int) or bool(dim.value)
        if isinstance(old, Expr) and old != new and not is_stated:
            dims[axis] = new if isinstance(new, int) else f"{result.name}:{axis}"
    return None if dims == stated else Annotation(result, after.dtype, ir.Shape(dims))


def hidden_zeros(model: ir.Model) -> list[ir.Node]:
    """The Adds `Size(x) + Neg(Size(x))`, by which `hide-sizes` makes a target unreadable."""
    sizes = (use.node for x in model.graph.inputs for use in x.uses() if is_op(use.node, "Size"))
    return [
        add
        for size in sizes
        for negation in size.successors()
        if is_op(negation, "Neg")
        for add in negation.successors()
        if is_op(add, "Add") and add.inputs == (size.outputs[0], negation.outputs[0])
    ]


def hiding_nodes(model: ir.Model) -> dict[ir.Node, ir.Node]:
    """The nodes that hide static sizes, each with the Size node that it starts from."""
    found: dict[ir.Node, ir.Node] = {}
    for zero in hidden_zeros(model):
        size, negation = zero.predecessors()
        targets = zero.successors()
        reshapes = [node for target in targets for node in target.successors()]
        found |= dict.fromkeys([size, negation, zero, *targets, *reshapes], size)
    return found


def hidden_values(model: ir.Model) -> set[ir.Value]:
    """The values whose static dims `hide-sizes` has stated as names."""
    nodes = all_nodes(model) if hidden_zeros(model) else ()
    return {
        value
        for node in nodes
        for value in node.outputs
        if any(str(dim).startswith(HIDDEN_DIM) for dim in value.shape or ())
    }


def unannotated_values(model: ir.Model) -> set[ir.Value]:
    """The values of a lazy model whose dims must not be stated.

    They are the weights behind a gate, the constants made from them, and their MatMul products.
    The runtime holds on to a buffer of known shape for reuse, which doubles the dirty memory.
    """
    gates = {node for node in all_nodes(model) if is_lazy_weight_gate(node)}
    if not gates:
        return set()
    found: set[ir.Value] = set()
    constant_nodes: set[ir.Node] = set()
    for node in all_nodes(model):
        inputs = [value for value in node.inputs if value is not None]
        computed_constants = [value for value in inputs if value.producer() in constant_nodes]
        only_constants = all(v.is_initializer() or v.producer() in constant_nodes for v in inputs)
        is_constant = node in gates or (only_constants and not subgraphs(node))
        if is_constant:
            constant_nodes.add(node)
        reads_lazy_weight = any(value in found for value in computed_constants)
        if node in gates or (reads_lazy_weight and (is_constant or is_op(node, "MatMul"))):
            found.update(value for value in node.outputs if not value.is_graph_output())
    return found
