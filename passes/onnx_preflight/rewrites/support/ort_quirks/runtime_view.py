"""What a runtime's load-time inference sees, where that decides what it does."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterable

import onnx
import onnx_ir as ir

from onnx_preflight.analysis import MAX_ELEMENTS, Analysis, Expr, analyze
from onnx_preflight.dims import real_name
from onnx_preflight.graph import is_op, nested_graphs, opset_version, stored_tensor, upstream

_NORMS = ("LayerNormalization", "SimplifiedLayerNormalization", "RMSNormalization", "ReduceMean")


def inferred_shapes(model: ir.Model, wanted: Container[ir.Node]) -> dict[ir.Value, ir.Shape | None]:
    """The shapes that ONNX infers for some nodes of the main graph. Reads no weight."""
    proto = onnx.helper.make_model(
        _outline(model, model.graph, wanted),
        ir_version=max(model.ir_version, 4),
        opset_imports=[onnx.helper.make_opsetid(*pair) for pair in model.opset_imports.items()],
        functions=[ir.serde.serialize_function(function) for function in model.functions.values()],
    )
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        proto = onnx.shape_inference.infer_shapes(proto)
    shapes, pending = {}, [(model.graph, proto.graph)]
    while pending:
        graph, outline = pending.pop()
        types = {v.name: v.type for v in (*outline.input, *outline.value_info, *outline.output)}
        nodes = [node for node in graph if graph is not model.graph or node in wanted]
        for value in (*graph.inputs, *(value for node in nodes for value in node.outputs)):
            if value.name in types:
                shapes[value] = ir.serde.deserialize_type_proto_for_shape(types[value.name])
        inner = [a.g for node in outline.node for a in node.attribute if a.HasField("g")]
        pending += zip((body for node in nodes for body in _bodies(node).values()), inner)
    return shapes


def _bodies(node: ir.Node) -> dict[str, ir.Graph]:
    return {a.name: a.value for a in node.attributes.values() if a.type is ir.AttributeType.GRAPH}


def _outline(
    model: ir.Model, graph: ir.Graph, wanted: Container[ir.Node] | None
) -> onnx.GraphProto:
    """A graph in which a large tensor is only a type and a shape."""
    proto = onnx.GraphProto(name="outline")
    proto.input.extend(map(ir.serde.serialize_value, graph.inputs))
    proto.output.extend(
        ir.serde.serialize_value(v)
        for v in graph.outputs
        if wanted is None or v.producer() in wanted
    )

    def store(name: str | None, tensor: ir.TensorProtocol | None) -> None:
        if tensor is not None and tensor.size <= (MAX_ELEMENTS if tensor.dtype.is_integer() else 8):
            proto.initializer.append(onnx.numpy_helper.from_array(tensor.numpy(), name))
        elif tensor is not None:
            proto.value_info.append(
                onnx.helper.make_tensor_value_info(str(name), tensor.dtype, tensor.shape.numpy())
            )

    for value in graph.initializers.values():
        store(value.name, stored_tensor(value, model))
    for node in (node for node in graph if wanted is None or node in wanted):
        if (
            is_op(node, "Constant")
            and (tensor := stored_tensor(node.outputs[0], model)) is not None
        ):
            store(node.outputs[0].name, tensor)
            continue
        bodies = _bodies(node)
        inputs, outputs = (
            [v.name or "" if v else "" for v in vs] for vs in (node.inputs, node.outputs)
        )
        made = proto.node.add(
            op_type=node.op_type, domain=node.domain, input=inputs, output=outputs
        )
        made.attribute.extend(
            onnx.helper.make_attribute(name, _outline(model, bodies[name], None))
            if name in bodies
            else ir.serde.serialize_attribute(attr)
            for name, attr in node.attributes.items()
        )
        typed = (v for v in node.outputs if v.type is not None and not v.is_graph_output())
        proto.value_info.extend(map(ir.serde.serialize_value, typed))
    return proto


def name_sliced_dims(model: ir.Model) -> None:
    """Annotate the axes that opset 10's Slices change.

    Once its bounds are constant, that version's inference gives the result the input's dim names,
    and ONNX Runtime then reuses a buffer of the wrong size. A stated dim takes precedence.
    """
    if opset_version(model.graph) != 10:
        return
    facts = analyze(model)
    for node in (n for graph in nested_graphs(model.graph) for n in graph if is_op(n, "Slice")):
        result = node.outputs[0]
        before, after = facts[node.inputs[0]].dims, facts[result]
        if before is None or after.dims is None or after.dtype is None:
            continue
        stated = list(result.shape or [ir.SymbolicDim(None)] * len(after.dims))
        dims: list[int | str | ir.SymbolicDim] = list(stated)
        for axis, (old, new, dim) in enumerate(zip(before, after.dims, stated)):
            if isinstance(old, Expr) and old != new and not (isinstance(dim, int) or dim.value):
                dims[axis] = new if isinstance(new, int) else f"{result.name}:{axis}"
        if dims != stated:
            result.dtype, result.shape = after.dtype, ir.Shape(dims)


def unfused_residuals(model: ir.Model, facts: Analysis, nodes: Iterable[ir.Node]) -> set[ir.Value]:
    """Operands of residual Adds whose sameness ONNX Runtime does not see yet.

    Once it does, it fuses the Add and the layer norm after it into SkipLayerNormalization, which
    on a CPU is slower than the two.
    """
    open_ = {node: side for node in nodes if (side := _unnamed_operand(node, facts)) is not None}
    if not open_:
        return set()
    shapes = inferred_shapes(model, upstream(node.outputs[0] for node in open_))
    # ONNX invents names for unknown dims, and the runtime does not.
    values = (*model.graph.inputs, *(value for node in model.graph for value in node.outputs))
    names = {real_name(dim) for value in values for dim in value.shape or ()} - {None}

    def evident(node: ir.Node) -> bool:
        a, b = (shapes.get(value) for value in node.inputs if value is not None)
        return a is not None and a == b and all(isinstance(d, int) or d.value in names for d in a)

    return {side for node, side in open_.items() if not evident(node)}


def _unnamed_operand(node: ir.Node, facts: Analysis) -> ir.Value | None:
    if not is_op(node, "Add") or len(node.inputs) != 2:
        return None
    dims = facts[node.inputs[0]].dims or ()
    if len(dims) != 3 or dims != facts[node.inputs[1]].dims:
        return None
    if not any(is_op(user, *_NORMS) for user in node.outputs[0].consumers()):
        return None
    for value in node.inputs:
        if value is not None and value.producer() is not None and len(value.uses()) == 1:
            stated = value.shape if value.shape is not None and len(value.shape) == 3 else [0] * 3
            if any(
                isinstance(dim, Expr) and not real_name(name) for dim, name in zip(dims, stated)
            ):
                return value
    return None
