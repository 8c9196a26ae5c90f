"""Graph edits that are right in subgraphs, functions and old IR versions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_preflight.graph import (
    all_graphs,
    is_fixed_initializer,
    is_op,
    nested_graphs,
    opset_version,
    subgraphs,
)

_FLOATS = (ir.DataType.FLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE)


class Editor:
    """Adds and replaces nodes for one run of one pass. Call `sweep` when done."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self._counts: Counter[str] = Counter()
        self._constants: dict[tuple[Any, ...], ir.Value] = {}
        self._released: dict[ir.Value, None] = {}

    @cached_property
    def _names(self) -> Counter[str | None]:
        # One pool for the whole model: onnx-ir's own names can collide with a subgraph's.
        names: list[str | None] = []
        for graph in all_graphs(self.model):
            names += {*graph.initializers, *(value.name for value in graph.inputs)}
            for node in graph:
                names += {node.name, *(value.name for value in node.outputs)}
        return Counter(names)

    @cached_property
    def _functions(self) -> dict[ir.Graph, ir.Function]:
        functions = self.model.functions.values()
        return {graph: owner for owner in functions for graph in nested_graphs(owner.graph)}

    def opset(self, graph: ir.Graph | None) -> int:
        """The standard opset in force in a graph."""
        assert graph is not None
        return opset_version(self._functions.get(graph, self.model.graph)) or 1

    def fresh_name(self, stem: str) -> str:
        """A name that no value or node of the model has."""
        name = stem
        while name in self._names:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._names[name] = 1
        return name

    def unshared_name(self, name: str) -> str:
        """`name`, or a fresh one if something else in the model has it too."""
        return name if self._names[name] == 1 else self.fresh_name(name)

    def insert(
        self, before: ir.Node, op_type: str, inputs: Sequence[ir.Value | None], **attributes: Any
    ) -> ir.Value:
        """Put a new standard node ahead of `before`, and return its output."""
        output = ir.Value(name=self.fresh_name(f"pf_{op_type.lower()}"))
        before.prepend(ir.node(op_type, inputs, attributes, outputs=[output], name=output.name))
        self.release(output)
        return output

    def holds_initializers(self, graph: ir.Graph) -> bool:
        """Functions have no initializers, and before IR 4 each one would be a new input."""
        return self.model.ir_version >= 4 and graph not in self._functions

    def can_store(self, graph: ir.Graph, dtype: ir.DataType, *, as_node: bool = False) -> bool:
        """Whether `constant` is valid here: before opset 9, Constant nodes are floats."""
        return (
            (self.holds_initializers(graph) and not as_node)
            or self.opset(graph) >= 9
            or dtype in _FLOATS
        )

    def constant(
        self, graph: ir.Graph | None, array: NDArray[Any], stem: str = "pf_const"
    ) -> ir.Value:
        """A constant that all of the graph can read. Equal ones are shared."""
        assert graph is not None
        key = (graph, array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            tensor = ir.Tensor(np.array(array, order="C"), name=self.fresh_name(stem))
            value = ir.val(tensor.name, tensor.dtype, array.shape)
            if self.holds_initializers(graph):
                value.const_value = tensor
                graph.register_initializer(value)
            else:
                node = ir.node("Constant", [], {"value": tensor}, outputs=[value], name=value.name)
                graph.insert_before(graph[0], node)
            self._constants[key] = value
            self.release(value)
        return self._constants[key]

    def become(
        self, node: ir.Node, op_type: str, inputs: Sequence[ir.Value], **attributes: Any
    ) -> None:
        """Turn a node into another standard op. Its name, metadata and outputs stay."""
        for value in node.inputs:
            self.release(value)
        node.resize_inputs(0)
        node.resize_inputs(len(inputs))
        for index, value in enumerate(inputs):
            node.replace_input_with(index, value)
        node.domain, node.op_type, node.overload = "", op_type, ""
        node.attributes.clear()
        for attr in ir.convenience.convert_attributes(attributes):
            node.attributes.add(attr)

    def bypass(self, node: ir.Node, source: ir.Value) -> bool:
        """Let `source` stand for a node's only output. False if that changes nothing."""
        (output,) = node.outputs
        if not output.is_graph_output():
            self.replace(output, source)
            self.remove(node)
        elif is_op(node, "Identity", "Constant"):
            return False
        else:
            self.become(node, "Identity", [source])
        return True

    def integers(self, graph: ir.Graph | None, values: int | Sequence[int]) -> ir.Value:
        return self.constant(graph, np.array(values, np.int64))

    def set_input(self, node: ir.Node, index: int, value: ir.Value | None) -> None:
        self.release(node.inputs[index])
        node.replace_input_with(index, value)

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Make `new` stand for a node's output. A graph output keeps its name, on an Identity."""
        self.release(old)
        for user, index in old.uses():
            user.replace_input_with(index, new)
        if old.is_graph_output():
            producer, graph = old.producer(), old.graph
            assert producer is not None and graph is not None
            alias = self.insert(producer, "Identity", [new])
            name, old.name = old.name, self.fresh_name("pf_unused")
            alias.name, alias.type, alias.shape = name, old.type, old.shape
            alias.doc_string = old.doc_string
            alias.metadata_props.update(old.metadata_props)
            old.replace_all_uses_with(alias, replace_graph_outputs=True)

    def release(self, value: ir.Value | None) -> None:
        """Have `sweep` look at a value that may have lost its last user."""
        if value is not None:
            self._released[value] = None

    def remove(self, node: ir.Node) -> None:
        """Delete a node whose outputs nobody reads, with its subgraphs' hold on outer values."""
        inner = (n for sub in subgraphs(node) for graph in nested_graphs(sub) for n in graph)
        for member in (node, *inner):
            for index in range(len(member.inputs)):
                self.set_input(member, index, None)
        assert node.graph is not None
        node.graph.remove(node)

    def sweep(self) -> None:
        """Delete what the edits left unused. Nodes that were unused before stay."""
        while self._released:
            # In rounds, because `uses()` copies: a shared constant is asked once a round.
            batch, self._released = self._released, {}
            for value in batch:
                self._delete_if_unused(value)
        self._constants.clear()

    def _delete_if_unused(self, value: ir.Value) -> None:
        producer, graph = value.producer(), value.graph
        outputs = (value,) if producer is None else producer.outputs
        if graph is None or any(out.is_graph_output() or out.uses() for out in outputs):
            return
        if producer is not None:
            if producer.graph is not None:
                self.remove(producer)
        elif is_fixed_initializer(value, self.model):
            del graph.initializers[str(value.name)]
            if value.is_graph_input():
                graph.inputs.remove(value)
