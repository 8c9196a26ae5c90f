"""Cut a part out of a model, as a file that the worker can run."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import onnx
import onnx_ir as ir

from onnx_preflight.graph import callable_inputs, subgraphs
from onnx_preflight.runtime import Feed, Results
from onnx_preflight.verification.runs import ModelUnderTest


@dataclass(frozen=True)
class ModelPart:
    """Some nodes of a model. Its file shares the weights of the model's other copies."""

    tested: ModelUnderTest
    file: Path
    inputs: frozenset[str]

    def results(self, feed: Feed, time_limit: float | None = None) -> Results:
        """Run on those entries of the feed that the part takes."""
        runtime = self.tested.runtime
        runtime.open(self.file, unused=self.tested.stateful)
        return runtime.results({k: v for k, v in feed.items() if k in self.inputs}, time_limit)

    def run(self, feed: Feed, time_limit: float | None = None) -> Feed:
        return dict(self.results(feed, time_limit))


class Tracer:
    """Cuts parts out of `model`, which is `tested.copy()` or `tested.inlined_copy()`."""

    def __init__(self, tested: ModelUnderTest, model: ir.Model) -> None:
        self.model = model
        self._tested = tested
        self._template = onnx.ModelProto(
            ir_version=max(model.ir_version, 4),  # before 4, every initializer must be an input
            opset_import=[onnx.helper.make_opsetid(*pair) for pair in model.opset_imports.items()],
            functions=[ir.serde.serialize_function(f) for f in model.functions.values()],
        )

    def cut(
        self, outputs: Iterable[str | None] | None = None, inputs: Iterable[ir.Value] | None = None
    ) -> ModelPart:
        """The nodes of the main graph that compute the outputs from the inputs, as annotated.

        Args:
            outputs: Names of values. The default is the model's outputs.
            inputs: Each is fed in the place of the model's value of that name, and gives the type
                and shape to declare. The default is the model's inputs.
        """
        graph = self.model.graph
        ports = {v.name: v for v in (callable_inputs(self.model) if inputs is None else inputs)}
        wanted = graph.outputs if outputs is None else [self._values[name] for name in outputs]
        needed = _needed_for(wanted, fed=ports)
        producers = {value.producer() for value in needed}
        nodes = [node for node in graph if node in producers]
        defaults = [port for port in ports.values() if port.is_initializer()]
        constants = {v: v.const_value for v in (*needed, *defaults) if v.is_initializer()}
        return self.part(nodes, ports.values(), constants, wanted, annotated=True)

    def part(
        self,
        nodes: Sequence[ir.Node],
        inputs: Iterable[ir.Value],
        constants: Mapping[ir.Value, ir.TensorProtocol | None],
        outputs: Iterable[ir.Value],
        *,
        annotated: bool,
    ) -> ModelPart:
        """Exactly these nodes. With `annotated`, their stored types and shapes are kept."""
        proto = onnx.ModelProto()
        proto.CopyFrom(self._template)
        graph = proto.graph
        graph.name = "part"
        graph.input.extend(map(ir.serde.serialize_value, inputs))
        fed = frozenset(port.name for port in graph.input)
        for value, tensor in constants.items():
            assert tensor is not None  # `ModelUnderTest.copy` has checked
            graph.initializer.append(ir.serde.serialize_tensor(tensor))
            graph.initializer[-1].name = str(value.name)
        for node in nodes:
            graph.node.append(ir.serde.serialize_node(node))
            for index, name in enumerate(graph.node[-1].output):
                if name in fed:  # the node runs for the sake of its other outputs
                    graph.node[-1].output[index] = f"{name} (replaced)"

        def has_annotation(value: ir.Value) -> bool:
            return annotated and isinstance(value.type, ir.TensorType) and value.name not in fed

        given = dict.fromkeys(outputs)
        for value in given:
            bare = onnx.ValueInfoProto(name=value.name)
            graph.output.append(ir.serde.serialize_value(value) if has_annotation(value) else bare)
        inner = (v for node in nodes for v in node.outputs if v.name and v not in given)
        graph.value_info.extend(map(ir.serde.serialize_value, filter(has_annotation, inner)))
        return ModelPart(self._tested, self._tested.write(proto), fed)

    @cached_property
    def _values(self) -> dict[str | None, ir.Value]:
        graph = self.model.graph
        computed = (value for node in graph for value in node.outputs)
        return {v.name: v for v in (*graph.inputs, *graph.initializers.values(), *computed)}


def operands(node: ir.Node) -> list[ir.Value]:
    """A node's inputs, then the outer values that its subgraphs read."""
    # Not `analyze_implicit_usage`: its sets have no order, and the operands of A's and B's nodes
    # are paired by position. It also leaves out an outer value that a branch returns as it is.
    inner = [graph for body in subgraphs(node) for graph in (body, *body.subgraphs())]
    read: list[ir.Value | None] = []
    for graph in inner:
        for inner_node in graph:
            read.extend(inner_node.inputs)
        read.extend(graph.outputs)
    own = set(inner)
    captured = [value for value in read if value is not None and value.graph not in own]
    return [value for value in node.inputs if value is not None] + captured


def _needed_for(outputs: Iterable[ir.Value], fed: Container[str | None]) -> list[ir.Value]:
    """The outputs and the values that they depend on, back to those that are fed."""
    needed: dict[ir.Value, None] = {}
    pending = list(outputs)
    while pending:
        value = pending.pop()
        if value not in needed and value.name not in fed:
            needed[value] = None
            if node := value.producer():
                pending += operands(node)
    return list(needed)
