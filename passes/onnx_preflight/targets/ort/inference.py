"""The shapes that a runtime infers when it loads a model, which are fewer than we can prove."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Sequence

import onnx
import onnx_ir as ir

from onnx_preflight.analysis import MAX_ELEMENTS, Fact
from onnx_preflight.graph import is_fixed_initializer
from onnx_preflight.storage import outline

_MAX_FLOATS = 8  # enough for the scales of a Resize

Shapes = dict[ir.Value, ir.Shape | None]


def inferred_shapes(model: ir.Model, wanted: Container[ir.Node]) -> Shapes:
    """The shapes that ONNX infers for some nodes of the main graph. Reads no weight."""
    nodes = [node for node in model.graph if node in wanted]
    outputs = [value for value in model.graph.outputs if value.producer() in wanted]
    defaults = {id(v.const_value) for v in model.graph.inputs if not is_fixed_initializer(v, model)}

    def keeps_data(tensor: ir.TensorProtocol) -> bool:
        most = MAX_ELEMENTS if tensor.dtype.is_integer() else _MAX_FLOATS
        return tensor.size <= most and id(tensor) not in defaults

    proto = outline(model, nodes, outputs, keeps_data=keeps_data)
    proto.ir_version = max(model.ir_version, 4)
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        proto = onnx.shape_inference.infer_shapes(proto)
    return _read_shapes(model.graph, nodes, proto.graph)


def is_hidden(fact: Fact, seen: ir.Shape | None) -> bool:
    """Whether we know a rank or a size that the runtime does not."""
    if fact.dims is None or seen is None:
        return fact.dims is not None
    pairs = zip(fact.dims, seen)
    return any(isinstance(dim, int) and not isinstance(stated, int) for dim, stated in pairs)


def is_misjudged(fact: Fact, seen: ir.Shape | None) -> bool:
    """Whether the runtime takes a size for another number than the proven one."""
    pairs = zip(fact.dims or (), seen or ())
    return any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)


def _read_shapes(graph: ir.Graph, nodes: Sequence[ir.Node], proto: onnx.GraphProto) -> Shapes:
    types = {v.name: v.type for v in (*proto.input, *proto.value_info, *proto.output)}
    shapes: Shapes = {}
    for value in (*graph.inputs, *(value for node in nodes for value in node.outputs)):
        if value.name in types:
            shapes[value] = ir.serde.deserialize_type_proto_for_shape(types[value.name])
    bodies = [body for node in nodes for body in _bodies(node).values()]
    outlines = [attr.g for node in proto.node for attr in node.attribute if attr.HasField("g")]
    for body, body_outline in zip(bodies, outlines):
        shapes |= _read_shapes(body, body, body_outline)
    return shapes


def _bodies(node: ir.Node) -> dict[str, ir.Graph]:
    return {a.name: a.value for a in node.attributes.values() if a.type is ir.AttributeType.GRAPH}
