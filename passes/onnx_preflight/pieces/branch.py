"""The whole graph as the branch of an If that is always taken, where it gets no memory pattern."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_preflight.graph import is_op, name_maker, opset_version
from onnx_preflight.pieces.loop import LEAST_OPSET
from onnx_preflight.pieces.node_list import NodeList
from onnx_preflight.targets import SIZE_TYPES, patternless_branch


def can_branch(model: ir.Model) -> bool:
    graph = model.graph
    gives_tensors = all(isinstance(value.type, ir.TensorType) for value in graph.outputs)
    has_opset = (opset_version(graph) or 0) >= LEAST_OPSET
    return has_opset and gives_tensors and _counted_input(graph) is not None


def put_in_branch(model: ir.Model) -> None:
    """Change a model that `can_branch`. Its weights stay outside, but for the filters."""
    graph, fresh, opset = model.graph, name_maker(model), opset_version(model.graph) or 0
    nodes, ports, counted = list(graph), list(graph.outputs), _counted_input(graph)
    assert counted is not None
    results = [value for value in dict.fromkeys(ports) if value.producer() is not None]
    outer = {
        value: ir.Value(name=value.name, type=value.type, shape=value.shape) for value in results
    }
    graph.outputs.clear()
    graph.remove(nodes)
    for value, port in outer.items():
        port.doc_string = value.doc_string
        port.metadata_props.update(value.metadata_props)
        value.name = fresh(f"{value.name}_inner")
    taken = ir.Graph([], results, nodes=nodes, name=fresh("pf_model"))

    before, unused = NodeList(opset, fresh), NodeList(opset, fresh)
    sequence = before.op("SequenceConstruct", before.op("Size", counted))
    always = before.op("Cast", before.op("SequenceLength", sequence), to=int(ir.DataType.BOOL))
    length = unused.op("SequenceLength", sequence)
    fillers = [unused.op("Cast", length, to=int(value.dtype or 0)) for value in results]
    for filler, value in zip(fillers, results):
        filler.type = value.type
    never = ir.Graph([], fillers, nodes=unused.nodes, name=fresh("pf_never"))
    branches = {"then_branch": taken, "else_branch": never}
    choice = ir.node("If", [always], branches, outputs=list(outer.values()), name=fresh("pf_if"))
    graph.extend([*before.nodes, choice])
    graph.outputs.extend(outer.get(value, value) for value in ports)
    move_filters_inside(graph, taken)


def take_out_of_branch(model: ir.Model) -> None:
    """Undo `put_in_branch`, if the model has its form."""
    if not (scaffold := patternless_branch(model)):
        return
    graph, choice = model.graph, scaffold[0]
    taken = choice.attributes["then_branch"].as_graph()
    results, nodes = list(taken.outputs), list(taken)
    is_plain = len(set(results)) == len(choice.outputs) and all(v.producer() for v in results)
    if not is_plain or any(node.outputs[0].is_graph_output() for node in scaffold[1:]):
        return
    if not _has_plain_scaffold(scaffold, results):
        return
    move_weights(taken, graph, list(taken.initializers.values()))
    taken.outputs.clear()
    taken.remove(nodes)
    graph.extend(nodes)
    for port, value in zip(choice.outputs, results):
        port.replace_all_uses_with(value, replace_graph_outputs=True)
        value.name, value.type, value.shape = port.name, port.type, port.shape
    for node in choice.attributes["else_branch"].as_graph():
        node.resize_inputs(0)
    for node in scaffold:
        if not any(value.uses() for value in node.outputs):
            graph.remove(node, safe=True)


def _has_plain_scaffold(scaffold: list[ir.Node], results: list[ir.Value]) -> bool:
    """Whether the nodes around the model are sure to load, as those of `put_in_branch` are."""
    choice, always, length, sequence, size = scaffold
    counted, never = size.inputs[0], choice.attributes["else_branch"].as_graph()
    if counted is None or counted.dtype not in SIZE_TYPES or not counted.is_graph_input():
        return False
    if len(never) != 1 + len(results) or never.initializers:
        return False
    count, *fillers = never
    if list(never.outputs) != [value for filler in fillers for value in filler.outputs]:
        return False
    return (
        all(_is_just(node, node.op_type, node.inputs) for node in (length, sequence, size))
        and _is_just(always, "Cast", length.outputs, to=ir.DataType.BOOL)
        and _is_just(count, "SequenceLength", sequence.outputs)
        and all(_is_just(f, "Cast", count.outputs, to=r.dtype) for f, r in zip(fillers, results))
    )


def _is_just(
    node: ir.Node, op_type: str, inputs: Sequence[ir.Value | None], **attributes: object
) -> bool:
    """Whether the node is this op on these inputs, with one output and only these attributes."""
    found = {name: attr.value for name, attr in node.attributes.items()}
    has_ports = tuple(node.inputs) == tuple(inputs) and len(node.outputs) == 1
    return is_op(node, op_type) and has_ports and found == attributes


def move_filters_inside(graph: ir.Graph, body: ir.Graph) -> None:
    """ONNX Runtime puts a Conv in its fast layout only if the weights are in the same graph.

    Other weights stay outside, since the load holds those of a body twice.
    """
    read = (value for node in body if is_op(node, "Conv") for value in node.inputs[1:] if value)
    filters = [
        weight
        for weight in dict.fromkeys(read)
        if weight.is_initializer()
        and weight.graph is graph
        and not (weight.is_graph_input() or weight.is_graph_output())
        and all(reader.graph is body for reader in weight.consumers())
    ]
    move_weights(graph, body, filters)


def move_weights(source: ir.Graph, destination: ir.Graph, weights: list[ir.Value]) -> None:
    for weight in weights:
        del source.initializers[str(weight.name)]
        destination.register_initializer(weight)


def _counted_input(graph: ir.Graph) -> ir.Value | None:
    """An input whose Size the runtime can take, but does not fold."""
    tensors = (value for value in graph.inputs if isinstance(value.type, ir.TensorType))
    return next((v for v in tensors if v.dtype in SIZE_TYPES and not v.is_initializer()), None)
