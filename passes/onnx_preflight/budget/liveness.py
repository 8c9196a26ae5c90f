"""One graph's activations at the planned sizes: how large they are, and when they are alive."""

from __future__ import annotations

import math
from collections.abc import Mapping

import onnx_ir as ir

from onnx_preflight.analysis import Analysis
from onnx_preflight.graph import is_op, nested_graphs, values_read

Shapes = Mapping[ir.Value, tuple[int, ...]]

_VIEWS = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


class Liveness:
    """A quick guide for choosing regions, in the graph's own order. The plan has the last word.

    Attributes:
        nodes: Those that work on activations, each with its position.
        weights: The values that are the same in every run.
    """

    def __init__(self, graph: ir.Graph, facts: Analysis, shapes: Shapes, weights: set[ir.Value]):
        self.graph, self.facts, self.shapes, self.weights = graph, facts, shapes, weights
        working = (node for node in graph if not weights.issuperset(node.outputs))
        self.nodes = {node: position for position, node in enumerate(working)}
        self._reads = {node: list(dict.fromkeys(values_read(node))) for node in self.nodes}
        self._readers: dict[ir.Value, list[ir.Node]] = {}
        self._ancestors: dict[ir.Node, int] = {}  # as bits, by position
        self._buffer: dict[ir.Value, ir.Value] = {}
        last_use: dict[ir.Value, int] = {}
        for node, position in self.nodes.items():
            self._ancestors[node] = self.upstream_bits(self._reads[node])
            for value in self._reads[node]:
                self._readers.setdefault(value, []).append(node)
                last_use[self.buffer(value)] = position
            if is_op(node, *_VIEWS) and node.inputs[0] is not None:
                self._buffer[node.outputs[0]] = self.buffer(node.inputs[0])
        last_use |= dict.fromkeys(map(self.buffer, graph.outputs), len(self.nodes) - 1)
        self._alive: list[list[ir.Value]] = [[] for _ in self.nodes]
        for node, born in self.nodes.items():
            for value in node.outputs:
                if self.buffer(value) is value and self.bytes(value):
                    for position in range(born, last_use.get(value, born) + 1):
                        self._alive[position].append(value)

    def bytes(self, value: ir.Value) -> int:
        """0 for a weight and for shape arithmetic."""
        fact = self.facts[value]
        if value in self.weights or value not in self.shapes or fact.elements is not None:
            return 0
        if fact.dtype is None or fact.dtype.is_string():
            return 0
        return math.prod(self.shapes[value]) * fact.dtype.bitwidth // 8

    def scratch_bytes(self, node: ir.Node) -> int:
        """What a kernel takes while it runs. Only the scores of an Attention dwarf its operands."""
        if not is_op(node, "Attention"):
            return 0
        query, key = (self.shapes.get(value, ()) if value else () for value in node.inputs[:2])
        if min(len(query), len(key)) < 3:
            return 0
        heads = 1 if len(query) == 4 else node.attributes.get_int("q_num_heads", 1)
        return math.prod(query[:-1]) * heads * key[-2] * ir.DataType.FLOAT.bitwidth // 8

    def bytes_at(self, node: ir.Node) -> int:
        return sum(map(self.bytes, self.alive_at(node))) + self.scratch_bytes(node)

    def buffer(self, value: ir.Value) -> ir.Value:
        """The value that owns the memory of this one, which may be a view."""
        return self._buffer.get(value, value)

    def alive_at(self, node: ir.Node) -> list[ir.Value]:
        return self._alive[self.nodes[node]]

    def reads(self, node: ir.Node) -> list[ir.Value]:
        """Its operands, and the outer values that its subgraphs read."""
        return self._reads[node]

    def readers(self, value: ir.Value) -> list[ir.Node]:
        return self._readers.get(value, [])

    def bit(self, node: ir.Node) -> int:
        return 1 << self.nodes[node]

    def upstream_bits(self, values: list[ir.Value]) -> int:
        """The nodes that must run before these values exist."""
        bits = 0
        for value in values:
            if (producer := value.producer()) is not None and producer in self._ancestors:
                bits |= self._ancestors[producer] | self.bit(producer)
        return bits

    def join(self, nodes: list[ir.Node]) -> None:
        """These run as one from now on, so whatever needs one of them needs them all."""
        own = sum(map(self.bit, nodes))
        before = own
        for node in nodes:
            before |= self._ancestors[node]
        for node, bits in self._ancestors.items():
            if (bits | self.bit(node)) & own:
                self._ancestors[node] = bits | before


def fixed_values(model: ir.Model) -> set[ir.Value]:
    """The initializers, and all that is computed from them alone."""
    found: set[ir.Value] = set()
    for graph in nested_graphs(model.graph):
        found.update(graph.initializers.values())
        for node in graph:
            if found.issuperset(values_read(node)):
                found.update(node.outputs)
    return found
