"""Do each piece of shape work once, or not at all."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Callable, Hashable
from typing import Any

import onnx_ir as ir

from onnx_preflight.analysis import INTEGER_RANGES, Fact, is_wait
from onnx_preflight.graph import (
    RANDOM_OPS,
    is_op,
    nested_graphs,
    producer_of,
    stored_tensor,
    subgraphs,
)
from onnx_preflight.rewrites.support.idle import constant_target, does_nothing
from onnx_preflight.rewrites.support.rounds import Round, RoundsPass
from onnx_preflight.rewrites.support.sizes import Sizes

# Runtimes match each of these with one neighbour, so exporters repeat them on purpose.
_NEVER_SHARED = RANDOM_OPS | {"DequantizeLinear", "DynamicQuantizeLinear", "QuantizeLinear"}
_SMALL = 256  # bytes of a constant that is compared by its contents


class SimplifyShapesPass(RoundsPass):
    """Remove repeated and needless shape arithmetic.

    - Small integer tensors with the same proven contents are computed once. A dim of an input
      is read from that input, and any other from the first tensor that was asked for it.
    - A computed Reshape or Expand target becomes a constant where one is exact at every size.
    - A Reshape, Expand, Cast, Pad or Slice that is proven to do nothing goes.
    - Equal nodes over shapes and constants, such as masks and position tables, are shared.
    - A tensor is not computed, or kept waiting, only to have its shape read.

    Left alone: float math on data, random ops, and the nodes that delay lazy weights.
    """

    name = "simplify-shapes"

    def _round(self, look: Round) -> None:
        for root in (look.model.graph, *(f.graph for f in look.model.functions.values())):
            _Walk(look, root, self._applied).graph(root)


class _Walk:
    """One walk through a main graph or a function, in order."""

    def __init__(self, look: Round, root: ir.Graph, note: Callable[[ir.Node, str], None]) -> None:
        self._look, self._note = look, note
        self._sizes = Sizes(look)
        for value in root.inputs:
            self._sizes.note_input(value)
        self._seen: ChainMap[Hashable, ir.Node] = ChainMap()
        self._shape_only: set[ir.Value | None] = {None}  # values that depend on no input's data
        self._readers = Counter(
            value
            for graph in nested_graphs(root)
            for node in graph
            if node.op_type != "Shape"
            for value in node.inputs
        )
        self._last_read: dict[ir.Value | None, int] = {}
        self._clock = 0  # counts the nodes that work on data

    def graph(self, graph: ir.Graph) -> None:
        look = self._look
        if not look.may_edit(graph) or not look.facts.covers(graph):
            return
        self._sizes.enter()
        self._seen = self._seen.new_child()
        for value in graph.inputs:
            self._sizes.note_tensor(value)
        for value in graph.initializers.values():
            if stored_tensor(value, look.model) is not None:
                self._shape_only.add(value)
        for node in graph:
            if node.op_type != "Shape":
                for operand in node.inputs:
                    self._readers[operand] -= 1
            plain = node.domain == "" and node not in look.fragile and not is_wait(node)
            bodies = subgraphs(node)
            for body in bodies:
                self.graph(body)
            if not (plain and not bodies and self._simplify(node)):
                self._keep(node, shareable=plain and not bodies)
        self._sizes.leave()
        self._seen = self._seen.parents

    def _simplify(self, node: ir.Node) -> bool:
        """Returns whether the node is gone."""
        look = self._look
        if len(node.outputs) == 1:
            fact = look.facts[node.outputs[0]]
            if does_nothing(node, look.facts):
                return self._bypass(
                    node, node.inputs[0], f"removed a {node.op_type} that does nothing"
                )
            if (
                fact.elements is not None
                and fact.dtype in INTEGER_RANGES
                and self._size(node, fact)
            ):
                return True
            if node.op_type in ("Reshape", "Expand"):
                self._fix_target(node)
        key = self._identity(node)
        twin = None if key is None else self._seen.setdefault(key, node)
        if twin is None or twin is node or any(value.is_graph_output() for value in node.outputs):
            return False
        for old, new in zip(node.outputs, twin.outputs):
            look.edit.replace(old, new)
        look.edit.remove(node)
        self._note(node, "shared with an equal node")
        return True

    def _size(self, node: ir.Node, fact: Fact) -> bool:
        """Simplify a node that makes a small integer tensor. Returns whether it is gone."""
        sizes, output = self._sizes, node.outputs[0]
        if fact in sizes.computed:
            return self._bypass(node, sizes.computed[fact], "reused an equal size")
        if fact.constant is not None or not self._can_build(node):
            return False
        if is_op(node, "Identity") and output.is_graph_output():
            return False
        found = sizes.cheaper(node, fact)
        if found is None and is_op(node, "Shape") and self._only_measured(node.inputs[0]):
            found = sizes.without_tensor(node, fact)
        if found is None:
            return False
        self._shape_only.add(found)
        self._look.facts.record(found, fact)
        sizes.computed[fact] = found
        return self._bypass(node, found, "read a size from where it first appears")

    def _can_build(self, node: ir.Node) -> bool:
        assert node.graph is not None
        return self._look.edit.can_store(node.graph, ir.DataType.INT64)

    def _only_measured(self, value: ir.Value | None) -> bool:
        producer = producer_of(value)
        if producer is None:
            return False
        return not any(
            v.is_graph_output() or self._readers[v] or v in self._last_read
            for v in producer.outputs
        )

    def _fix_target(self, node: ir.Node) -> None:
        target = constant_target(node, self._look.facts)
        if target is not None and self._can_build(node):
            self._look.edit.set_input(node, 1, self._look.integers(node.graph, target))
            node.attributes.pop("allowzero", None)
            self._note(node, f"its target is now the constant {target}")

    def _bypass(self, node: ir.Node, source: ir.Value | None, message: str) -> bool:
        assert source is not None
        (output,) = node.outputs
        self._readers[source] += self._readers[output] + output.is_graph_output()
        if self._look.edit.bypass(node, source):
            self._note(node, message)
        return True

    def _identity(self, node: ir.Node) -> Hashable | None:
        """A key that equal nodes share. None for a node that is no shape or index work."""
        facts = self._look.facts
        if node.op_type in _NEVER_SHARED or node.op_type == "Constant":
            return None
        indexing = all(facts[value].dtype in INTEGER_RANGES for value in node.outputs)
        if not indexing and not all(map(self._is_shape_only, node.inputs)):
            return None
        attributes = sorted((name, _attribute(attr)) for name, attr in node.attributes.data.items())
        outputs = tuple(bool(value.name) for value in node.outputs)
        return node.op_type, outputs, *map(self._operand, node.inputs), *attributes

    def _is_shape_only(self, value: ir.Value | None) -> bool:
        return value in self._shape_only or stored_tensor(value, self._look.model) is not None

    def _operand(self, value: ir.Value | None) -> Hashable:
        fact = self._look.facts[value]
        if fact.elements is not None and fact.dtype in INTEGER_RANGES:
            return fact
        tensor = stored_tensor(value, self._look.model)
        return value if tensor is None else _contents(tensor)

    def _keep(self, node: ir.Node, *, shareable: bool) -> None:
        measures = is_op(node, "Shape", "Size")
        pure = shareable and node.op_type not in RANDOM_OPS
        if measures or (pure and all(map(self._is_shape_only, node.inputs))):
            self._shape_only.update(node.outputs)
        else:
            self._clock += 1
        if is_op(node, "Shape"):
            self._hoist(node)
        else:
            self._last_read.update(dict.fromkeys(node.inputs, self._clock))
        for value in node.outputs:
            fact = self._look.facts[value]
            self._sizes.note_tensor(value)
            if fact.elements is not None and fact.dtype in INTEGER_RANGES and value.name:
                self._sizes.computed.setdefault(fact, value)

    def _hoist(self, shape: ir.Node) -> None:
        """Move a Shape up, if its tensor would otherwise wait for it while other work runs."""
        tensor, graph = shape.inputs[0], shape.graph
        producer = producer_of(tensor)
        if tensor is None or producer is None or graph is None or producer.graph is not graph:
            return
        done = not self._readers[tensor] and not tensor.is_graph_output()
        if (
            done
            and self._last_read.get(tensor, self._clock) < self._clock
            and shape not in self._look.fragile
        ):
            graph.remove(shape)
            graph.insert_after(producer, shape)
            self._note(shape, "moved next to the tensor that it measures")


def _contents(tensor: ir.TensorProtocol) -> Hashable:
    if tensor.dtype == ir.DataType.STRING or tensor.nbytes > _SMALL:
        return id(tensor)
    try:
        return tensor.dtype, tensor.shape.numpy(), tensor.tobytes()
    except (OSError, ValueError):  # its file is not there
        return id(tensor)


def _attribute(attr: ir.Attr) -> Any:
    if attr.is_ref():
        return "@", attr.ref_attr_name
    if attr.type == ir.AttributeType.TENSOR:
        return _contents(attr.value)
    simple = isinstance(attr.value, int | float | str | bytes | tuple | list)
    # By its text, which tells 0.0 from -0.0.
    return repr(attr.value) if simple and attr.type != ir.AttributeType.TENSORS else id(attr)
