"""Questions about a graph's structure that onnx-ir does not answer itself."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterable, Iterator

import numpy as np
import onnx_ir as ir

_GRAPH, _GRAPHS = ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS
_LITERAL_TYPES = {
    ir.AttributeType.INT: np.int64,
    ir.AttributeType.INTS: np.int64,
    ir.AttributeType.FLOAT: np.float32,
    ir.AttributeType.FLOATS: np.float32,
}

# The names of the nodes that make a model fail beyond the sizes that it was rewritten for.
SIZE_GUARD = "pf_size_guard_"
RANDOM_OPS = frozenset(
    {
        "Bernoulli",
        "Dropout",
        "Multinomial",
        "RandomNormal",
        "RandomNormalLike",
        "RandomUniform",
        "RandomUniformLike",
    }
)


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    """Whether the node is one of these standard ops."""
    return node is not None and node.op_type in op_types and node.domain == ""


def is_size_guard(node: ir.Node) -> bool:
    return node.name is not None and SIZE_GUARD in node.name


def producer_of(value: ir.Value | None) -> ir.Node | None:
    return None if value is None else value.producer()


def label(node: ir.Node) -> str:
    """What reports call a node: its name, or else its op and first output."""
    return node.name or f"{node.op_type}({node.outputs[0].name if node.outputs else ''})"


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    """The graphs in a node's own attributes."""
    return _held_by((node,)) if node.attributes.data else []


def _held_by(nodes: Iterable[ir.Node]) -> list[ir.Graph]:
    found = []
    for node in nodes:
        for attr in node.attributes.data.values():
            kind = attr.type
            if kind is _GRAPH and not attr.is_ref():
                found.append(attr.value)
            elif kind is _GRAPHS and not attr.is_ref():
                found.extend(attr.value)
    return found


def nested_graphs(root: ir.Graph) -> Iterator[ir.Graph]:
    """A graph and all graphs inside it, each before those that it holds.

    `ir.Graph.subgraphs` does this too, but raises in a function that takes a graph as an attribute.
    """
    pending = [root]
    while pending:
        graph = pending.pop()
        yield graph
        pending.extend(reversed(_held_by(graph)))


def captured_values(node: ir.Node) -> Iterator[ir.Value]:
    """The outer values that a node's subgraphs read, once for each read."""
    for body in subgraphs(node):
        graphs = list(nested_graphs(body))
        inside = set(graphs)
        for reader in itertools.chain.from_iterable(graphs):
            yield from (v for v in reader.inputs if v is not None and v.graph not in inside)


def values_read(node: ir.Node) -> Iterator[ir.Value]:
    """A node's operands, and the outer values that its subgraphs read."""
    yield from filter(None, node.inputs)
    yield from captured_values(node)


def root_graphs(model: ir.Model) -> list[ir.Graph]:
    """The main graph and the bodies of the functions."""
    return [model.graph, *(function.graph for function in model.functions.values())]


def all_graphs(model: ir.Model) -> Iterator[ir.Graph]:
    """The main graph, function bodies, and every subgraph of them."""
    for root in root_graphs(model):
        yield from nested_graphs(root)


def all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    """Every node of the model. The current node may be changed or removed meanwhile."""
    for graph in all_graphs(model):
        yield from graph


class GraphList:
    """A model's graphs, without a search through all nodes each time that they are wanted."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._nested: dict[ir.Graph, list[ir.Graph]] = {}

    def __iter__(self) -> Iterator[ir.Graph]:
        """As `all_graphs`."""
        for root in root_graphs(self._model):
            yield from self.within(root)

    def within(self, root: ir.Graph) -> list[ir.Graph]:
        """As `nested_graphs`."""
        if root not in self._nested:
            self._nested[root] = list(nested_graphs(root))
        return self._nested[root]

    def nodes(self) -> Iterator[ir.Node]:
        """As `all_nodes`."""
        return itertools.chain.from_iterable(self)

    def refresh(self) -> None:
        """Call this when a node with a subgraph has come or gone."""
        self._nested.clear()


def opset_versions(graph: ir.Graph | ir.Function) -> dict[str, int]:
    """The opsets that a main graph or function imports, with the standard one under ""."""
    return {"" if name == "ai.onnx" else name: v for name, v in graph.opset_imports.items()}


def opset_version(graph: ir.Graph | ir.Function, domain: str = "") -> int | None:
    """The version that a main graph or function imports for a domain."""
    return opset_versions(graph).get(domain)


def is_fixed_initializer(value: ir.Value, model: ir.Model) -> bool:
    """Whether the value is an initializer that no caller can override. Its data may be absent."""
    return value.is_initializer() and (model.ir_version < 4 or not value.is_graph_input())


def callable_inputs(model: ir.Model) -> list[ir.Value]:
    """The inputs that a caller may feed. Before IR version 4 an initializer is not one."""
    return [v for v in model.graph.inputs if model.ir_version >= 4 or not v.is_initializer()]


def stored_tensor(value: ir.Value | None, model: ir.Model) -> ir.TensorProtocol | None:
    """The tensor of a fixed initializer, or of a Constant node's `value`. Reads no data."""
    if value is None:
        return None
    producer = value.producer()
    if producer is None:
        return value.const_value if is_fixed_initializer(value, model) else None
    attr = producer.attributes.get("value") if is_op(producer, "Constant") else None
    # Not `as_tensor()`, whose protocol check takes longer than analyzing the node.
    return attr.value if attr is not None and attr.type is ir.AttributeType.TENSOR else None


def constant_tensor(node: ir.Node) -> ir.TensorProtocol | None:
    """A Constant node's value, in whichever attribute it is."""
    if not is_op(node, "Constant") or len(node.attributes) != 1 or len(node.outputs) != 1:
        return None
    (attr,) = node.attributes.values()
    if attr.is_ref():
        return None
    if attr.type is ir.AttributeType.TENSOR:
        tensor: ir.TensorProtocol = attr.value
        return tensor
    if attr.type not in _LITERAL_TYPES:
        return None
    try:
        return ir.Tensor(np.array(attr.value, _LITERAL_TYPES[attr.type]))
    except OverflowError:  # a model in memory can hold a number that no file could
        return None


def live_nodes(model: ir.Model) -> set[ir.Node]:
    """The nodes that an output of the model, or of their function, depends on."""
    return upstream(value for root in root_graphs(model) for value in root.outputs)


def upstream(values: Iterable[ir.Value | None], skip: Container[ir.Node] = ()) -> set[ir.Node]:
    """The nodes that these values depend on, through subgraphs too."""
    found: set[ir.Node] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        node = None if value is None else value.producer()
        if node is not None and node not in found and node not in skip:
            found.add(node)
            pending.extend(node.inputs)
            for graph in subgraphs(node):
                pending.extend(graph.outputs)
    return found


def name_maker(model: ir.Model) -> Callable[[str], str]:
    """A function that makes names which the model does not have now, from a stem."""
    taken = {node.name for node in all_nodes(model)}
    for graph in all_graphs(model):
        made = (value for node in graph for value in node.outputs)
        taken.update(value.name for value in (*graph.inputs, *graph.initializers.values(), *made))
    serials = itertools.count()
    return lambda stem: next(name for n in serials if (name := f"{stem}_{n}") not in taken)
