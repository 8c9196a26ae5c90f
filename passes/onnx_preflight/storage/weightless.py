"""A model without its large tensors, for tools that only need types and shapes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable

import onnx
import onnx_ir as ir

from onnx_preflight.graph import is_op, stored_tensor
from onnx_preflight.storage.protos import maps_untyped, restore_maps
from onnx_preflight.storage.tensors import streamed


def outline(
    model: ir.Model,
    nodes: Iterable[ir.Node],
    outputs: Iterable[ir.Value],
    *,
    initializers: Iterable[ir.Value] | None = None,
    keeps_data: Callable[[ir.TensorProtocol], bool],
    keeps_annotation: Callable[[ir.Value], bool] = lambda value: True,
    node_name: Callable[[ir.Node], str] = lambda node: node.name or "",
    read_instead: Callable[[ir.Value | None], ir.Value | None] = lambda value: value,
) -> onnx.ModelProto:
    """Some nodes of the main graph as a model, in which each large tensor is an input.

    `initializers` are those of the main graph to write, by default all.
    A function cannot read the model's inputs, so it keeps its tensors.
    """
    proto = onnx.ModelProto(ir_version=model.ir_version)
    proto.opset_import.extend(_opset_ids(model.opset_imports.items()))
    writer = _Writer(model, proto.graph, keeps_data, keeps_annotation, node_name, read_instead)
    with maps_untyped(model):
        writer.write_graph(proto.graph, model.graph, nodes, outputs, initializers)
    for function in model.functions.values():
        writer.write_function(proto.functions.add(), function)
    restore_maps(proto.graph, model)
    return proto


class _Writer:
    def __init__(
        self,
        model: ir.Model,
        main: onnx.GraphProto,
        keeps_data: Callable[[ir.TensorProtocol], bool],
        keeps_annotation: Callable[[ir.Value], bool],
        node_name: Callable[[ir.Node], str],
        read_instead: Callable[[ir.Value | None], ir.Value | None],
    ) -> None:
        self._model, self._main = model, main
        self._keeps_data, self._keeps_annotation = keeps_data, keeps_annotation
        self._node_name, self._read_instead = node_name, read_instead
        self._numbers = itertools.count()
        self._in_function = False

    def write_graph(
        self,
        proto: onnx.GraphProto,
        graph: ir.Graph,
        nodes: Iterable[ir.Node],
        outputs: Iterable[ir.Value],
        initializers: Iterable[ir.Value] | None = None,
    ) -> None:
        proto.name = "outline"
        proto.input.extend(map(ir.serde.serialize_value, graph.inputs))
        for value in outputs:
            is_kept = self._keeps_annotation(value)
            bare = onnx.ValueInfoProto(name=value.name)
            proto.output.append(ir.serde.serialize_value(value) if is_kept else bare)
        for value in graph.initializers.values() if initializers is None else initializers:
            tensor = value.const_value
            if tensor is not None and (self._in_function or self._keeps_data(tensor)):
                proto.initializer.append(ir.serde.serialize_tensor(streamed(tensor)))
                proto.initializer[-1].name = _name(value)
            elif not value.is_graph_input():
                self._add_input(proto, value, tensor)
        for node in nodes:
            is_constant = is_op(node, "Constant") and node.outputs and not self._in_function
            tensor = stored_tensor(node.outputs[0], self._model) if is_constant else None
            if tensor is not None and not self._keeps_data(tensor):
                self._add_input(proto, node.outputs[0], tensor)
                continue
            self._write_node(proto.node.add(), node)
            for value in node.outputs:
                is_annotated = value.type is not None and not value.is_graph_output()
                if value.name and is_annotated and self._keeps_annotation(value):
                    proto.value_info.append(ir.serde.serialize_value(value))

    def write_function(self, proto: onnx.FunctionProto, function: ir.Function) -> None:
        self._in_function = True
        proto.domain, proto.name, proto.overload = function.identifier()
        proto.opset_import.extend(_opset_ids(function.opset_imports.items()))
        proto.input.extend(map(_name, function.inputs))
        proto.output.extend(map(_name, function.outputs))
        for name, attr in function.attributes.items():
            if attr.value is None:
                proto.attribute.append(name)
            else:
                proto.attribute_proto.append(ir.serde.serialize_attribute(attr))
        for node in function:
            self._write_node(proto.node.add(), node)

    def _add_input(
        self, proto: onnx.GraphProto, value: ir.Value, tensor: ir.TensorProtocol | None
    ) -> None:
        if tensor is None:  # its data is not attached yet
            info = ir.serde.serialize_value(value)
        else:
            dims = tensor.shape.numpy()
            info = onnx.helper.make_tensor_value_info(_name(value), tensor.dtype, dims)
        if proto is not self._main:  # sibling subgraphs may use one name for different tensors
            info.name = f"{value.name}#outline{next(self._numbers)}"
            proto.node.add(op_type="Identity", input=[info.name], output=[_name(value)])
        self._main.input.append(info)

    def _write_node(self, proto: onnx.NodeProto, node: ir.Node) -> None:
        proto.op_type, proto.domain, proto.name = node.op_type, node.domain, self._node_name(node)
        if node.overload:
            proto.overload = node.overload
        proto.input.extend(_name(self._read_instead(value)) for value in node.inputs)
        proto.output.extend(map(_name, node.outputs))
        for name, attr in node.attributes.items():
            if attr.is_ref():
                ir.serde.serialize_reference_attribute_into(proto.attribute.add(), attr)
            elif attr.type is ir.AttributeType.GRAPH:
                body = proto.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
                self.write_graph(body, attr.value, attr.value, attr.value.outputs)
            elif attr.type is ir.AttributeType.TENSOR:
                held = ir.AttrTensor(name, streamed(attr.value))
                proto.attribute.append(ir.serde.serialize_attribute(held))
            else:
                proto.attribute.append(ir.serde.serialize_attribute(attr))


def _opset_ids(imports: Iterable[tuple[str, int]]) -> list[onnx.OperatorSetIdProto]:
    return [onnx.helper.make_opsetid(domain, version) for domain, version in imports]


def _name(value: ir.Value | None) -> str:
    return "" if value is None or value.name is None else value.name
