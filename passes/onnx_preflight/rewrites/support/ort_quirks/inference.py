"""The shapes that a runtime infers when it loads a model, which are fewer than we can prove."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterable, Sequence

import onnx
import onnx_ir as ir

from onnx_preflight.analysis import MAX_ELEMENTS, Fact
from onnx_preflight.graph import is_op, stored_tensor

_MAX_FLOATS = 8  # enough for the scales of a Resize

Shapes = dict[ir.Value, ir.Shape | None]


def inferred_shapes(model: ir.Model, wanted: Container[ir.Node]) -> Shapes:
    """The shapes that ONNX infers for some nodes of the main graph. Reads no weight."""
    nodes = [node for node in model.graph if node in wanted]
    outputs = [value for value in model.graph.outputs if value.producer() in wanted]
    proto = onnx.helper.make_model(
        _outline(model, model.graph, nodes, outputs),
        ir_version=max(model.ir_version, 4),
        opset_imports=[onnx.helper.make_opsetid(*pair) for pair in model.opset_imports.items()],
        functions=[ir.serde.serialize_function(function) for function in model.functions.values()],
    )
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        proto = onnx.shape_inference.infer_shapes(proto)
    return _read_shapes(model.graph, nodes, proto.graph)


def is_hidden(fact: Fact, seen: ir.Shape | None) -> bool:
    """Whether we know a rank or a size that the runtime does not."""
    if fact.dims is None or seen is None:
        return fact.dims is not None
    pairs = zip(fact.dims, seen)
    return any(isinstance(dim, int) and not isinstance(stated, int) for dim, stated in pairs)


def _read_shapes(graph: ir.Graph, nodes: Sequence[ir.Node], outline: onnx.GraphProto) -> Shapes:
    types = {v.name: v.type for v in (*outline.input, *outline.value_info, *outline.output)}
    shapes: Shapes = {}
    for value in (*graph.inputs, *(value for node in nodes for value in node.outputs)):
        if value.name in types:
            shapes[value] = ir.serde.deserialize_type_proto_for_shape(types[value.name])
    bodies = [body for node in nodes for body in _bodies(node).values()]
    outlines = [attr.g for node in outline.node for attr in node.attribute if attr.HasField("g")]
    for body, body_outline in zip(bodies, outlines):
        shapes |= _read_shapes(body, body, body_outline)
    return shapes


def _bodies(node: ir.Node) -> dict[str, ir.Graph]:
    return {a.name: a.value for a in node.attributes.values() if a.type is ir.AttributeType.GRAPH}


def _outline(
    model: ir.Model, graph: ir.Graph, nodes: Iterable[ir.Node], outputs: Iterable[ir.Value]
) -> onnx.GraphProto:
    """Some nodes of a graph, in which a large tensor is only a type and a shape."""
    proto = onnx.GraphProto(name="outline")
    proto.input.extend(map(ir.serde.serialize_value, graph.inputs))
    proto.output.extend(map(ir.serde.serialize_value, outputs))
    for value in graph.initializers.values():
        if (tensor := stored_tensor(value, model)) is not None:
            _add_tensor(proto, str(value.name), tensor)
    for node in nodes:
        tensor = stored_tensor(node.outputs[0], model) if is_op(node, "Constant") else None
        if tensor is not None:
            _add_tensor(proto, str(node.outputs[0].name), tensor)
        else:
            _add_node(proto, model, node)
    return proto


def _add_tensor(proto: onnx.GraphProto, name: str, tensor: ir.TensorProtocol) -> None:
    if tensor.size <= (MAX_ELEMENTS if tensor.dtype.is_integer() else _MAX_FLOATS):
        proto.initializer.append(onnx.numpy_helper.from_array(tensor.numpy(), name))
    else:
        info = onnx.helper.make_tensor_value_info(name, tensor.dtype, tensor.shape.numpy())
        proto.value_info.append(info)


def _add_node(proto: onnx.GraphProto, model: ir.Model, node: ir.Node) -> None:
    added = proto.node.add(
        op_type=node.op_type,
        domain=node.domain,
        input=map(_name, node.inputs),
        output=map(_name, node.outputs),
    )
    bodies = _bodies(node)
    for name, attr in node.attributes.items():
        if name in bodies:
            body = bodies[name]
            outline = _outline(model, body, body, body.outputs)
            added.attribute.append(onnx.helper.make_attribute(name, outline))
        else:
            added.attribute.append(ir.serde.serialize_attribute(attr))
    for value in node.outputs:
        if value.type is not None and not value.is_graph_output():
            proto.value_info.append(ir.serde.serialize_value(value))


def _name(value: ir.Value | None) -> str:
    return "" if value is None or value.name is None else value.name
