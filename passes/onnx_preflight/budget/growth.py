"""Growing a region around a node, so that ever less crosses its border."""

from __future__ import annotations

from collections.abc import Container, Iterator

import onnx_ir as ir

from onnx_preflight.budget.liveness import Liveness
from onnx_preflight.graph import is_op
from onnx_preflight.pieces import Dependence, Region, dependence, region_of

_MOST_NODES = 96
_PRODUCTS = ("MatMul", "MatMulInteger", "Gemm")


class Grower:
    """Finds regions in one graph, among the nodes that are not `taken`."""

    def __init__(self, live: Liveness, taken: Container[ir.Node]) -> None:
        self._live, self._taken = live, taken
        self._dependences: dict[tuple[ir.Node, int], Dependence | None] = {}

    def regions(self, seed: ir.Node, axis: int) -> Iterator[Region]:
        """Larger and larger regions, each with fewer bytes at its border than the one before.

        Each step takes in a neighbour across the largest tensor at the border that allows it.
        """
        if self._dependence(seed, axis) is None:
            return
        live, axes, fewest = self._live, {seed: axis}, None
        while len(axes) < _MOST_NODES:
            inputs, outputs = self._inputs(axes), self._outputs(axes)
            # An output exists twice while its blocks are joined.
            crossing = sum(map(live.bytes, inputs)) + 2 * sum(map(live.bytes, outputs))
            if fewest is None or crossing < fewest:
                in_order = {node: axes[node] for node in sorted(axes, key=live.nodes.__getitem__)}
                if (region := region_of(in_order, outputs, live.facts)) is None:
                    return
                if region.inputs:  # else it only fills a tensor, which is needed whole anyway
                    fewest = crossing
                    yield region
            border = sorted([*outputs, *inputs], key=live.bytes, reverse=True)
            neighbours = (self._neighbour(axes, value) for value in border if live.bytes(value))
            if (joining := next(filter(None, neighbours), None)) is None:
                return
            axes |= joining

    def _inputs(self, axes: dict[ir.Node, int]) -> list[ir.Value]:
        read = (value for node in axes for value in self._live.reads(node))
        return list(dict.fromkeys(value for value in read if value.producer() not in axes))

    def _outputs(self, axes: dict[ir.Node, int]) -> list[ir.Value]:
        return [
            value
            for node in axes
            for value in node.outputs
            if value.is_graph_output() or any(n not in axes for n in self._live.readers(value))
        ]

    def _neighbour(self, axes: dict[ir.Node, int], value: ir.Value) -> dict[ir.Node, int] | None:
        """A node on the other side of a value at the border that can join, with its axis."""
        producer = value.producer()
        for node in self._live.readers(value) if producer in axes else [producer]:
            if node is None or node in axes or node in self._taken or node not in self._live.nodes:
                continue
            for axis in range(len(self._live.shapes.get(node.outputs[0], ()))):
                if self._links_up(axes, node, axis) and self._stays_in_one_piece([*axes, node]):
                    return {node: axis}
        return None

    def _links_up(self, axes: dict[ir.Node, int], node: ir.Node, axis: int) -> bool:
        """Whether the node reads the region along its axes, and is read so by the region."""
        joined = axes | {node: axis}
        readers = [n for value in node.outputs for n in self._live.readers(value) if n in axes]
        for reader in [node, *readers]:
            if (found := self._dependence(reader, joined[reader])) is None:
                return False
            for index, value in enumerate(reader.inputs):
                if value is not None and (producer := value.producer()) in joined:
                    assert producer is not None
                    if index not in found.follows or found.follows[index].axis != joined[producer]:
                        return False
        return True

    def _stays_in_one_piece(self, nodes: list[ir.Node]) -> bool:
        """False if a path leaves the nodes and comes back, as one through a reduction does."""
        live, members = self._live, set(nodes)
        inputs = [v for node in nodes for v in live.reads(node) if v.producer() not in members]
        return not live.upstream_bits(inputs) & sum(map(live.bit, nodes))

    def _dependence(self, node: ir.Node, axis: int) -> Dependence | None:
        if (node, axis) not in self._dependences:
            found = dependence(node, axis, self._live.facts)
            cut = [] if found is None else [node.inputs[index] for index in found.follows]
            # A matrix that is cut at run time cannot be packed at load.
            cuts_matrix = is_op(node, *_PRODUCTS) and not self._live.weights.isdisjoint(cut)
            has_sizes = all(value in self._live.shapes for value in [*cut, node.outputs[0]])
            self._dependences[node, axis] = found if has_sizes and not cuts_matrix else None
        return self._dependences[node, axis]
