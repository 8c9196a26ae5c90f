"""Graph edits that are right in subgraphs, functions and old IR versions."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property, partial

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_preflight.analysis import INTEGER_RANGES, MAX_ELEMENTS, Analysis, Fact, Overlay
from onnx_preflight.graph import (
    GraphList,
    is_fixed_initializer,
    is_op,
    nested_graphs,
    opset_version,
    producer_of,
    subgraphs,
)
from onnx_preflight.ops import AttributeValue, for_opset, identity_takes_containers, takes_type
from onnx_preflight.rewrites.support.names import NamePool
from onnx_preflight.rewrites.support.notes import (
    configure_devices,
    copy_notes,
    copy_quantization,
    device_configurations,
    is_quantized,
    quantization_parameters,
    replace_input,
)
from onnx_preflight.targets import is_transposed_in_place, may_round


class Editor:
    """Changes a model, and keeps the facts about it true.

    An edit must be exact: each value that stays holds what it held before. The facts about those
    values then need no work, and the editor adds facts about each value that it makes. After any
    other edit, such as pinning a dim, call `PassContext.reanalyze`.

    A pass need not clean up: `sweep` deletes what the edits left unused.
    """

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.graphs = GraphList(model)
        self.names = NamePool(self.graphs)
        self._facts: Overlay | None = None
        self._constants: dict[Hashable, ir.Value] = {}
        self._reusable: dict[Hashable, ir.Value] = {}
        self._measured: dict[Hashable, tuple[ir.Value, int]] = {}
        self._released: dict[ir.Value, None] = {}
        self._exposed: dict[tuple[ir.Node, int], None] = {}  # weights that may now be shared

    @property
    def facts(self) -> Overlay:
        """The model's analysis, with the edits since."""
        if self._facts is None:
            self._facts = self.analysis.overlay()
        return self._facts

    @cached_property
    def analysis(self) -> Analysis:
        """The facts as they were when first asked for, without the edits since."""
        return Analysis(self.model)

    # What a graph allows

    def opset(self, graph: ir.Graph | None) -> int:
        """The standard opset in force in a graph."""
        assert graph is not None
        return opset_version(self._owning_function.get(graph, self.model.graph)) or 1

    def takes(self, graph: ir.Graph | None, op_type: str, dtype: ir.DataType) -> bool:
        """Whether a graph's opset has an op for tensors of a type."""
        return takes_type(op_type, self.opset(graph), dtype)

    def holds_initializers(self, graph: ir.Graph) -> bool:
        """Functions have no initializers, and before IR 4 each one would be a new input."""
        return self.model.ir_version >= 4 and graph not in self._owning_function

    def can_store(
        self, graph: ir.Graph | None, dtype: ir.DataType, *, as_node: bool = False
    ) -> bool:
        """Whether `constant` is valid here: before opset 9, Constant nodes are floats."""
        assert graph is not None
        if self.holds_initializers(graph) and not as_node:
            return True
        return self.takes(graph, "Constant", dtype)

    @cached_property
    def _owning_function(self) -> dict[ir.Graph, ir.Function]:
        functions = self.model.functions.values()
        return {graph: owner for owner in functions for graph in nested_graphs(owner.graph)}

    def is_used_by_name(self, value: ir.Value) -> bool:
        """Whether more than nodes refer to a value: its graph, or a quantization annotation."""
        return value.is_graph_output() or self.is_parameter(value) or is_quantized(value)

    def is_parameter(self, value: ir.Value) -> bool:
        """Whether a quantization annotation names the value as a scale or a zero point."""
        return value.name in self._quantization_parameters

    @cached_property
    def _quantization_parameters(self) -> set[str]:
        return quantization_parameters(self.graphs)

    # Making values

    def insert(
        self,
        before: ir.Node,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        **attributes: AttributeValue,
    ) -> ir.Value:
        """Put a new standard node ahead of `before`, and return its output.

        Give lists such as `axes` as attributes. They become inputs where the opset wants that.
        """
        return self.insert_many(before, op_type, inputs, 1, **attributes)[0]

    def insert_many(
        self,
        before: ir.Node,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        count: int,
        /,
        **attributes: AttributeValue,
    ) -> list[ir.Value]:
        """Like `insert`, for a node with `count` outputs."""
        inputs, attributes = self._for_opset(before.graph, op_type, inputs, attributes)
        outputs = [ir.Value(name=self.names.fresh(f"pf_{op_type.lower()}")) for _ in range(count)]
        node = ir.node(op_type, inputs, attributes, outputs=outputs, name=outputs[0].name)
        self._add(before, node)
        self.release(outputs[0])
        return outputs

    def insert_once(
        self, before: ir.Node, op_type: str, inputs: Sequence[ir.Value], **attributes: int
    ) -> ir.Value:
        """Like `insert`, but an equal node from an earlier call or `offer` is used again.

        Only for a pass that goes through each graph in order, so that the earlier node is ahead.
        """
        key = (before.graph, op_type, *inputs, *attributes.items())
        if key not in self._reusable:
            self._reusable[key] = self.insert(before, op_type, inputs, **attributes)
        return self._reusable[key]

    def offer(self, node: ir.Node) -> None:
        """Let `insert_once` use a standard node of the model, if it has no attributes."""
        if not node.attributes:
            self._reusable.setdefault((node.graph, node.op_type, *node.inputs), node.outputs[0])

    def first_measured(
        self, graph: ir.Graph | None, tensor: ir.Value, axis: int
    ) -> tuple[ir.Value, int]:
        """The first tensor and axis of this length that were asked about, for `insert_once`."""
        dims = self.facts[tensor].dims
        if dims is None:
            return tensor, axis
        return self._measured.setdefault((graph, dims[axis]), (tensor, axis))

    def insert_copy(
        self, before: ir.Node, node: ir.Node, inputs: Sequence[ir.Value | None]
    ) -> list[ir.Value]:
        """Put a copy of a node, with other inputs, ahead of `before`, and return its outputs."""
        stem = f"pf_{node.op_type.lower()}"
        outputs = []
        for old in node.outputs:
            name = self.names.fresh(stem) if old.name else old.name  # an omitted output stays so
            outputs.append(ir.Value(name=name, type=old.type, shape=old.shape))
        attributes = list(node.attributes.values())
        copy = ir.Node(node.domain, node.op_type, inputs, attributes, outputs=outputs)
        copy.name = self.names.fresh(f"{stem}_node")
        copy_notes(copy, node)
        self._add(before, copy)
        return outputs

    def constant(
        self,
        graph: ir.Graph | None,
        array: NDArray[np.generic],
        metadata: Mapping[str, str] | None = None,
    ) -> ir.Value:
        """A constant that all of the graph can read. Equal ones are shared."""
        assert graph is not None
        key = (graph, array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            tensor = ir.Tensor(np.array(array, order="C"), name=self.names.fresh("pf_const"))
            tensor.metadata_props.update(metadata or {})
            self._constants[key] = self.store(graph, tensor)
            self.release(self._constants[key])
        return self._constants[key]

    def integers(self, graph: ir.Graph | None, numbers: int | Sequence[int]) -> ir.Value:
        """An int64 constant: a scalar or a vector."""
        return self.constant(graph, np.array(numbers, np.int64))

    def store(
        self, graph: ir.Graph, tensor: ir.TensorProtocol, beside: ir.Value | None = None
    ) -> ir.Value:
        """Add a named tensor, as an initializer or else a Constant node. Reads no large tensor.

        Args:
            beside: A stored value of the same graph. Where the graph holds no initializers of
                ours, the new tensor is stored in the way that this one is.
        """
        value = ir.val(tensor.name, tensor.dtype, tensor.shape.numpy())
        if self.holds_initializers(graph) or (beside is not None and beside.is_initializer()):
            value.const_value = tensor
            graph.register_initializer(value)
            if beside is not None and beside.is_graph_input():  # before IR 4, as they all are
                graph.inputs.append(value)
            if self._facts is not None:
                self._facts.record(value, _fact_about(tensor))
        else:
            node = ir.node("Constant", [], {"value": tensor}, outputs=[value], name=value.name)
            self._add(producer_of(beside) or graph[0], node)
        return value

    def lift(self, constant: ir.Node, tensor: ir.TensorProtocol) -> None:
        """Put an initializer with a Constant node's name and tensor in its place."""
        graph, (old,) = constant.graph, constant.outputs
        assert graph is not None
        new = ir.val(old.name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        copy_notes(new, old)
        graph.register_initializer(new)
        self.redirect(old, new)
        self.remove(constant)
        if self._facts is not None:
            self._facts.record(new, self._facts[old])

    def hoist(self, initializer: ir.Value) -> None:
        """Move an initializer to the main graph, where every subgraph can read it."""
        graph, name = initializer.graph, str(initializer.name)
        if graph is not None and graph is not self.model.graph:
            del graph.initializers[name]
            initializer.name = self.names.unshared(name)
            self.model.graph.register_initializer(initializer)

    def _for_opset(
        self,
        graph: ir.Graph | None,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        attributes: Mapping[str, AttributeValue],
    ) -> tuple[list[ir.Value | None], dict[str, AttributeValue]]:
        constant = partial(self.integers, graph)
        return for_opset(op_type, self.opset(graph), inputs, attributes, constant)

    def _add(self, before: ir.Node, node: ir.Node) -> None:
        before.prepend(node)
        if subgraphs(node):
            self.graphs.refresh()
        assert node.graph is not None
        for value in node.inputs:
            if value is not None and value.graph is not node.graph:
                self.names.unshadow(value)
        if self._facts is not None and self._facts.covers(node.graph):
            self._facts.update(node)

    # Changing nodes and values

    def set_input(self, node: ir.Node, index: int, value: ir.Value | None) -> None:
        """Set an input, which may lie beyond the last one that the node has."""
        if index >= len(node.inputs):
            node.resize_inputs(index + 1)
        self.release(node.inputs[index])
        if value is not None and value.graph is not node.graph:
            self.names.unshadow(value)
        replace_input(node, index, value)

    def set_attribute(self, node: ir.Node, name: str, value: AttributeValue | None) -> None:
        """Set an attribute, or with None remove it."""
        if value is None:
            node.attributes.pop(name, None)
        else:
            node.attributes.add(ir.convenience.convert_attribute(name, value))

    def become(
        self,
        node: ir.Node,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        **attributes: AttributeValue,
    ) -> None:
        """Turn a node into a standard op as `insert` makes it. Name, metadata and outputs stay."""
        inputs, attributes = self._for_opset(node.graph, op_type, inputs, attributes)
        for value in node.inputs:
            self.release(value)
        configurations = device_configurations(node)
        node.resize_inputs(0)
        for index, value in enumerate(inputs):
            self.set_input(node, index, value)
        configure_devices(node, configurations, {})
        node.domain, node.op_type, node.overload = "", op_type, ""
        node.attributes.clear()
        for name, attribute in attributes.items():
            self.set_attribute(node, name, attribute)

    def move_after(self, node: ir.Node, anchor: ir.Node) -> None:
        """Move a node within its graph."""
        assert node.graph is not None
        node.graph.remove(node)
        anchor.append(node)

    def annotate(self, value: ir.Value, dtype: ir.DataType | None, shape: ir.Shape | None) -> None:
        """State a tensor's shape in the model, and its type unless `dtype` is None."""
        if dtype is not None and dtype != value.dtype:
            value.type = ir.TensorType(dtype)  # not `value.dtype =`: values can share a type object
        value.shape = shape

    def inherit(self, new: ir.Value, old: ir.Value) -> None:
        """Give `new` the notes of a value that it equals, and its name once that is free."""
        copy_notes(new, old)
        self.names.rename_later(new, old)

    # Replacing and deleting

    def bypass(self, node: ir.Node, source: ir.Value) -> bool:
        """Let `source` stand for a node's only output. False if that changes nothing.

        An Identity remains where the output must stay, or where float16 may be rounded.
        """
        (output,) = node.outputs
        rounds = source in node.inputs[:1] and may_round(node, self.facts)
        if rounds and is_op(node, "Cast"):  # which the runtime treats unlike an Identity
            return False
        if not rounds and not self.is_used_by_name(output):
            self.replace(output, source)
            self.remove(node)
        elif is_op(node, "Identity", "Constant") or not self._identity_takes(output):
            return False
        else:
            self.become(node, "Identity", [source])
        return True

    def _identity_takes(self, value: ir.Value) -> bool:
        is_tensor = self.facts[value].container is None
        return is_tensor or identity_takes_containers(self.opset(value.graph))

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Make `new` stand for a node's output. A graph output keeps its name, on an Identity."""
        self.release(old)
        self.redirect(old, new)
        if old.is_graph_output():
            producer = old.producer()
            assert producer is not None
            self.replace_output(old, self.insert(producer, "Identity", [new]))
        else:
            copy_quantization(new, old)

    def redirect(self, old: ir.Value, new: ir.Value) -> None:
        """Have the nodes that read `old` read `new`."""
        self.names.unshadow(new)
        for user, index in old.uses():
            replace_input(user, index, new)
            if is_transposed_in_place(user, index):
                self._exposed[user, index] = None

    def replace_output(self, old: ir.Value, new: ir.Value) -> None:
        """Make `new` the graph output that `old` is, with its name, annotation and notes."""
        name = old.name
        old.name = self.names.fresh("pf_unused")
        new.name, new.type, new.shape, new.doc_string = name, old.type, old.shape, old.doc_string
        new.metadata_props.update(old.metadata_props)
        copy_quantization(new, old)
        self.redirect(old, new)
        old.replace_all_uses_with(new, replace_graph_outputs=True)

    def remove(self, node: ir.Node) -> None:
        """Delete a node whose outputs nobody reads, with its subgraphs' hold on outer values."""
        members = [node]
        for body in subgraphs(node):
            members += [inner for graph in nested_graphs(body) for inner in graph]
            self.graphs.refresh()
        for member in members:
            for index in range(len(member.inputs)):
                self.set_input(member, index, None)
        assert node.graph is not None
        node.graph.remove(node)

    def release(self, value: ir.Value | None) -> None:
        """Have `sweep` look at a value that may have lost its last user."""
        if value is not None:
            self._released[value] = None

    def sweep(self) -> None:
        """Delete what the edits left unused. Nodes that were unused before stay."""
        while self._released:
            # In batches, because `uses()` copies: a shared constant is asked once a batch.
            batch, self._released = self._released, {}
            for value in batch:
                self._delete_if_unused(value)
        self._shield_shared_weights()
        self._constants.clear()
        self._reusable.clear()
        self._measured.clear()
        self.names.apply_renames()

    def _shield_shared_weights(self) -> None:
        """An Identity, which runtimes drop, keeps a quantizer from transposing it for all users."""
        for user, index in self._exposed:
            weight = user.inputs[index] if is_transposed_in_place(user, index) else None
            if weight is not None and weight.is_initializer() and len(weight.uses()) > 1:
                replace_input(user, index, self.insert(user, "Identity", [weight]))
        self._exposed.clear()

    def _delete_if_unused(self, value: ir.Value) -> None:
        producer, graph = value.producer(), value.graph
        outputs = (value,) if producer is None else producer.outputs
        if graph is None or any(out.is_graph_output() or out.uses() for out in outputs):
            return
        if self.is_parameter(value):
            return
        if producer is not None:
            if producer.graph is not None:
                self.remove(producer)
        elif is_fixed_initializer(value, self.model):
            del graph.initializers[str(value.name)]
            if value.is_graph_input():
                graph.inputs.remove(value)


def _fact_about(tensor: ir.TensorProtocol) -> Fact:
    elements = None
    if tensor.dtype in INTEGER_RANGES and tensor.size <= MAX_ELEMENTS:
        elements = tuple(map(int, tensor.numpy().flat))
    return Fact(tensor.dtype, tuple(tensor.shape.numpy()), elements)
