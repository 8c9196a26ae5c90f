"""Find the value of A that a value of B stands for.

B's values come in order, and each is computed from A's data wherever an earlier one was matched.
So a value is near its partner unless its own layer is at fault, and there are three ways to tell:

1. By name, also through Casts and QDQ pairs, unless a value after it in A is much nearer.
2. By data: the nearest of A's values that follow from the same matched ones. This sees through
   renames and fusions.
3. By structure: the result of the same op on the same inputs. This finds a renamed faulty layer.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_preflight.comparison.forms import behind_conversions, is_conversion, is_quantized
from onnx_preflight.comparison.sums import Array, ErrorSums, widened
from onnx_preflight.graph import all_graphs, all_nodes, is_op
from onnx_preflight.verification import is_float, operands

_Partners = Mapping[ir.Value, ir.Value]  # A's value for each of some of B's

_SAMPLED = 256  # elements that stand for a value
_NEAR = 0.2
_SURELY_NAMED = 0.01  # so near that no other partner is sought
_MOST_AHEAD = 300  # values of A that one layer of B may stand for
_INTEGER_OPS = ("DynamicQuantizeLinear", "MatMulInteger", "ConvInteger")


class LayerNodes(NamedTuple):
    """The nodes that compute a value from matched ones, its `sources`. The last node is first."""

    nodes: list[ir.Node]
    sources: list[ir.Value]


class Flow:
    """What is known of a copy of one model before it runs. It puts the nodes in the order to run.

    Attributes:
        own: The nodes that the original has too, and so are not there only to round fp16.
        varying: The values that depend on an input. The others count as part of their readers.
        results: Those of them that a layer ends in, after the conversions that follow it.
    """

    def __init__(self, model: ir.Model, original: ir.Model) -> None:
        self.model = model
        self.varying = {value for value in model.graph.inputs if not value.is_initializer()}
        for node in model.graph.all_nodes():
            if any(value in self.varying for value in operands(node)):
                self.varying.update(node.outputs)
        for graph in all_graphs(model):
            self._delay_constants(graph)
        self.positions = {node: n for n, node in enumerate(model.graph.all_nodes())}
        names = {value.name for node in all_nodes(original) for value in node.outputs}
        self.own = {node for node in self.positions if node.outputs[0].name in names}
        self.results = {value for value in self.varying if _ends_a_layer(value)}

    def _delay_constants(self, graph: ir.Graph) -> None:
        """Decode each weight just before its first use. A quantizer puts them all at the start."""
        order = {node: n for n, node in enumerate(graph)}
        waiting = {node for node in order if self.varying.isdisjoint(node.outputs)}
        for node in [node for node in order if node not in waiting]:
            needed, pending = [], operands(node)
            while pending:
                if (producer := pending.pop().producer()) and producer in waiting:
                    waiting.remove(producer)
                    needed.append(producer)
                    pending += operands(producer)
            graph.insert_before(node, sorted(needed, key=order.__getitem__))
        graph.extend(sorted(waiting, key=order.__getitem__))

    def region(self, value: ir.Value, matched: Container[ir.Value]) -> LayerNodes:
        nodes: dict[ir.Node, None] = {}
        sources: dict[ir.Value, None] = {}
        pending = deque([value])
        while pending:
            node = pending.popleft().producer()
            if node is not None and node not in nodes:
                nodes[node] = None
                for operand in operands(node):
                    if operand in matched:
                        sources[operand] = None
                    elif operand in self.varying:
                        pending.append(operand)
        return LayerNodes(list(nodes), list(sources))


class _Glimpse(NamedTuple):
    """Enough of a value to tell whether another is near it."""

    shape: tuple[int, ...]
    is_float: bool
    elements: Array


class Matcher:
    """Matches the values of one run. `offer` it all of A's, and then `match` B's in order.

    Attributes:
        partners: A's value for each of B's that has one.
        matched: Those values of A.
    """

    def __init__(self, a: Flow, b: Flow, inputs: _Partners, outputs: _Partners) -> None:
        self._a, self._b = a, b
        self._glimpses: dict[ir.Value, _Glimpse] = {}
        self.partners = dict(inputs)
        self.matched = set(inputs.values())
        self._named = _namesakes(a, b) | {theirs: [ours] for theirs, ours in outputs.items()}
        self._reserved = {value for values in self._named.values() for value in values}

    def offer(self, value: ir.Value, data: Array) -> None:
        self._glimpses[value] = _glimpse(data)

    def match(self, value: ir.Value, real: Array) -> ir.Value | None:
        """`real` is the data of B's value, dequantized if it is on a grid."""
        seen = _glimpse(real)
        namesakes = (v for link in behind_conversions(value) for v in self._named.get(link, ()))
        partner = next((other for other in namesakes if self._is_like(other, seen)), None)
        distance = math.inf if partner is None else self._distance(partner, seen)
        is_settled = partner is not None and (distance < _SURELY_NAMED or value.is_graph_output())
        if seen.is_float and not is_settled:
            region = self._b.region(value, self.partners)
            candidates = self._candidates(value, region, seen)
            distances = {other: self._distance(other, seen) for other in candidates}
            nearest = min(distances, key=distances.__getitem__, default=None)
            if nearest is not None and distances[nearest] < min(_NEAR, distance / 4):
                partner = nearest
            elif partner is None:
                partner = self._by_structure(value, region, candidates, seen)
        if partner is not None:
            self.partners[value] = partner
            self.matched.add(partner)
        return partner

    def _is_like(self, value: ir.Value, seen: _Glimpse) -> bool:
        return value in self._glimpses and self._glimpses[value][:2] == seen[:2]

    def _distance(self, value: ir.Value, seen: _Glimpse) -> float:
        return ErrorSums.of(self._glimpses[value].elements, seen.elements).error

    def _candidates(self, value: ir.Value, region: LayerNodes, seen: _Glimpse) -> list[ir.Value]:
        """A's values of this shape that follow from all of the region's float sources."""
        sources = [self.partners[source] for source in region.sources]
        first, *others = map(self._ahead_of, self._floats(sources) or sources or [value])
        return [
            other
            for other in first
            if all(other in ahead for ahead in others)
            if self._is_like(other, seen) and other not in self._reserved
            # B may add a bias in a node of its own, which A's Conv or Gemm holds.
            if self._gets_bias(other, self._a) or not self._gets_bias(value, self._b)
        ]

    def _floats(self, values: Iterable[ir.Value]) -> list[ir.Value]:
        return [v for v in values if v in self._glimpses and self._glimpses[v].is_float]

    def _ahead_of(self, source: ir.Value) -> dict[ir.Value, None]:
        """The values after this one, the nearest first, up to those that are matched."""
        found: dict[ir.Value, None] = {}
        pending = deque([source])
        while pending and len(found) < _MOST_AHEAD:
            for reader in pending.popleft().consumers():
                new = [value for value in reader.outputs if value not in found]
                found |= dict.fromkeys(new)
                pending.extend(value for value in new if value not in self.matched)
        return found

    def _gets_bias(self, value: ir.Value, flow: Flow) -> bool:
        return any(
            is_op(reader, "Add") and not flow.varying.issuperset(operands(reader))
            for reader in value.consumers()
        )

    def _by_structure(
        self, value: ir.Value, region: LayerNodes, candidates: list[ir.Value], seen: _Glimpse
    ) -> ir.Value | None:
        nodes = [node for node in region.nodes if not is_conversion(node)]
        # A runtime's own op, such as SkipLayerNormalization, may stand for any nodes.
        is_fused = any(node.domain and not is_quantized(node) for node in nodes[:1])
        sources = set(self._floats(self.partners[source] for source in region.sources))
        readers = {reader.op_type for reader in value.consumers()}

        def is_same_layer(other: ir.Value) -> bool:
            theirs = self._a.region(other, self.matched)
            computing = [n for n in theirs.nodes if self._floats(n.outputs)]
            has_same_inputs = set(self._floats(theirs.sources)) == sources
            return has_same_inputs and (is_fused or _does_the_work(nodes, computing))

        def likeness(other: ir.Value) -> tuple[bool, float, bool]:
            is_read_alike = any(reader.op_type in readers for reader in other.consumers())
            cosine = ErrorSums.of(self._glimpses[other].elements, seen.elements).whole.cosine
            return is_fused and is_read_alike, round(abs(cosine), 3), other not in self.matched

        return max(filter(is_same_layer, candidates), key=likeness, default=None)


def _does_the_work(in_b: list[ir.Node], in_a: list[ir.Node]) -> bool:
    """`MatMulNBits` does that of a MatMul, and a quantizer's range that of a Relu after it."""
    in_a = [node for node in in_a if not is_conversion(node)]
    needed = [node for node in in_a if not is_op(node, "Relu", "Clip")] or in_a
    done = " ".join(map(_family, in_b))
    return 0 < len(needed) <= len(in_b) and all(_family(node) in done for node in needed)


def _family(node: ir.Node) -> str:
    return node.op_type.replace("Gemm", "MatMul")


def _ends_a_layer(value: ir.Value) -> bool:
    root = behind_conversions(value)[-1]
    producer = root.producer()
    if value.is_graph_output():
        return value.producer() is not None
    if producer is None or all(map(is_conversion, value.consumers())):
        return False
    # Dynamic quantization spells one layer out: integer sums, and the product of two scales.
    feeders = [operand.producer() for operand in producer.inputs if operand is not None]
    is_scale = is_op(producer, "Mul") and any(is_op(n, "DynamicQuantizeLinear") for n in feeders)
    return not is_op(producer, *_INTEGER_OPS) and not is_scale


def _namesakes(a: Flow, b: Flow) -> dict[ir.Value, list[ir.Value]]:
    """A's values of the name that each of B's has. None, if the names agree only by chance."""
    by_name: dict[str | None, list[ir.Value]] = {}  # two branches may use one name
    for node in filter(a.own.__contains__, a.positions):
        for value in node.outputs:
            if value in a.varying:
                by_name.setdefault(value.name, []).append(value)
    named = {value: by_name[value.name] for value in b.varying if value.name in by_name}

    def op_of(value: ir.Value) -> str | None:
        producer = behind_conversions(value)[-1].producer()
        return None if producer is None else producer.op_type

    agreeing = sum(op_of(value) == op_of(others[0]) for value, others in named.items())
    return named if 2 * agreeing >= len(named) else {}


def _glimpse(data: Array) -> _Glimpse:
    flat = data.reshape(-1)
    if flat.size > _SAMPLED:  # a large prime as the stride, which falls in step with no axis
        flat = flat[np.arange(_SAMPLED) * 2_147_483_647 % flat.size]
    return _Glimpse(data.shape, is_float(data), widened(flat.copy()))
