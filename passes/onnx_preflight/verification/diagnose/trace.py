"""Run a model a few nodes at a time, and keep a small fingerprint of every value.

Only the values that later nodes still need are held. The taken branch of an If is entered; Loops,
Scans and function calls run whole.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_preflight.graph import is_op, subgraphs
from onnx_preflight.runtime import Feed, RunError
from onnx_preflight.verification.diagnose.fingerprint import Fingerprint, fingerprint
from onnx_preflight.verification.runs import ModelUnderTest

# Sees each computed value, and may return an array to go on with in its place.
ValueHook = Callable[[ir.Value, Any, Fingerprint], NDArray[Any] | None]

_SEGMENT_NODES = 64
_SEGMENT_BYTES = 2**27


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


class Trace:
    """One run of one model.

    Attributes:
        prints: The fingerprint of each value that was fed or computed, in that order.
        taken: The branch that each If took.
        failures: The runtime's reason for each node that failed.
    """

    def __init__(
        self,
        tested: ModelUnderTest,
        model: ir.Model,
        feed: Feed,
        time_limit: float | None = None,
        hook: ValueHook | None = None,
    ) -> None:
        """Run `model`, which is a `tested.copy()`."""
        self.model = model
        self.prints: dict[ir.Value, Fingerprint] = {}
        self.taken: dict[ir.Node, ir.Graph] = {}
        self.failures: dict[ir.Node, str] = {}
        self._tested, self._time_limit, self._hook = tested, time_limit, hook
        self._constants: dict[ir.Value, Fingerprint] = {}
        self._live = {v: feed[v.name] for v in model.graph.inputs if v.name in feed}
        self.prints.update({value: fingerprint(data) for value, data in self._live.items()})
        self._template = onnx.ModelProto(
            ir_version=max(model.ir_version, 4),
            opset_import=[onnx.helper.make_opsetid(*pair) for pair in model.opset_imports.items()],
            functions=[ir.serde.serialize_function(f) for f in model.functions.values()],
        )
        self._readers: dict[ir.Value, int] = {}
        self._length = 8
        self._run_graph(model.graph)
        self._live.clear()

    def digests(self) -> set[bytes]:
        return {found.digest for found in self.prints.values()}

    def print_of(self, value: ir.Value) -> Fingerprint | None:
        """Also for constants, which are read on demand. None if the value was never computed."""
        if value not in self.prints and value not in self._constants:
            if (tensor := self._constant(value)) is None:
                return None
            self._constants[value] = fingerprint(_array(tensor))
        return self.prints.get(value) or self._constants[value]

    def _constant(self, value: ir.Value) -> ir.TensorProtocol | None:
        if value in self.prints:  # an initializer may be overridden
            return None
        producer = value.producer()
        if producer is None:
            return value.const_value if value.is_initializer() else None
        return producer.attributes.get_tensor("value") if is_op(producer, "Constant") else None

    def _data(self, value: ir.Value) -> Any:
        tensor = self._constant(value)
        return self._live[value] if tensor is None else _array(tensor)

    def _known(self, value: ir.Value) -> bool:
        return value in self._live or self._constant(value) is not None

    def _run_graph(self, graph: ir.Graph) -> None:
        nodes = [n for n in graph if not (is_op(n, "Constant") and "value" in n.attributes)]
        needs = {node: operands(node) for node in nodes}
        self._hold([*graph.outputs, *(value for node in nodes for value in needs[node])], 1)
        position = 0
        while position < len(nodes):
            segment = self._segment(nodes, position, needs)
            if not segment:
                done = 1  # it needs a value that failed
            elif is_op(segment[0], "If"):
                done = self._enter(segment[0])
            else:
                done = self._run_segment(segment, needs)
            for node in nodes[position : position + done]:
                self._hold(needs[node], -1)
            position += done

    def _hold(self, values: Iterable[ir.Value], change: int) -> None:
        """Count readers in or out, and let go of a value that has none left."""
        for value in values:
            self._readers[value] = self._readers.get(value, 0) + change
            if not self._readers[value]:
                self._live.pop(value, None)

    def _segment(
        self, nodes: list[ir.Node], start: int, needs: dict[ir.Node, list[ir.Value]]
    ) -> list[ir.Node]:
        """The next nodes that can run together. A node with a subgraph runs alone."""
        segment: list[ir.Node] = []
        made: set[ir.Value] = set()
        largest = 0
        for node in nodes[start : start + self._length]:
            if not all(value in made or self._known(value) for value in needs[node]):
                break
            if subgraphs(node):
                return segment or [node]
            for value in needs[node]:
                largest = max(largest, _nbytes(self._live.get(value)))
            if largest * len(segment) > _SEGMENT_BYTES:
                break
            segment.append(node)
            made.update(node.outputs)
        return segment

    def _enter(self, node: ir.Node) -> int:
        assert node.inputs[0] is not None
        side = "then_branch" if np.all(self._data(node.inputs[0])) else "else_branch"
        branch = self.taken[node] = node.attributes[side].as_graph()
        self._run_graph(branch)
        for inner, outer in zip(branch.outputs, node.outputs):
            if self._known(inner):
                self._keep(outer, self._data(inner))
        self._hold(branch.outputs, -1)
        return 1

    def _run_segment(self, segment: list[ir.Node], needs: dict[ir.Node, list[ir.Value]]) -> int:
        """Run the nodes, and return how many of them are done."""
        proto, feed = self._build(segment, needs)
        runtime, file = self._tested.runtime, self._tested.write(proto)
        try:
            runtime.load(file)
            results = runtime.run(feed, self._time_limit)
        except RunError as error:
            if len(segment) == 1:
                self.failures[segment[0]] = str(error)
                return 1
            self._length = len(segment) // 2
            return 0
        finally:
            file.unlink()
        # The next segment is about twice as long, if results like these would fit.
        size = sum(map(_nbytes, results.values()))
        fitting = len(segment) * _SEGMENT_BYTES // (size + 1)
        self._length = max(1, min(2 * len(segment) + 2, _SEGMENT_NODES, fitting))
        for done, node in enumerate(segment, 1):
            replaced = [self._keep(v, results.pop(v.name)) for v in node.outputs if v.name]
            if any(replaced):  # the rest has read the value that was replaced
                self._length = 2 * done
                return done
        return len(segment)

    def _keep(self, value: ir.Value, data: Any) -> bool:
        """Record a value. Returns whether the hook replaced it."""
        found = fingerprint(data)
        other = self._hook(value, data, found) if self._hook else None
        self.prints[value] = found if other is None else fingerprint(other)
        if self._readers.get(value):
            self._live[value] = data if other is None else other
        return other is not None

    def _build(
        self, segment: list[ir.Node], needs: dict[ir.Node, list[ir.Value]]
    ) -> tuple[onnx.ModelProto, Feed]:
        proto, feed = onnx.ModelProto(), {}
        proto.CopyFrom(self._template)
        graph = proto.graph
        graph.name = "segment"
        graph.node.extend(map(ir.serde.serialize_node, segment))
        graph.output.extend(
            onnx.ValueInfoProto(name=v.name) for node in segment for v in node.outputs if v.name
        )
        for value in dict.fromkeys(value for node in segment for value in needs[node]):
            name = str(value.name)
            if value in self._live:
                feed[name] = self._live[value]
                port = ir.Value(name=name, type=_type_of(value, feed[name]))
                graph.input.append(ir.serde.serialize_value(port))
            elif (tensor := self._constant(value)) is not None:
                graph.initializer.append(ir.serde.serialize_tensor(tensor))
                graph.initializer[-1].name = name
        return proto, feed


def _nbytes(data: object) -> int:
    return data.nbytes if isinstance(data, np.ndarray) else 0


def _array(tensor: ir.TensorProtocol) -> NDArray[Any]:
    array = np.array(tensor.numpy())
    if isinstance(tensor, ir.ExternalTensor):
        tensor.release()
    if array.dtype.kind in "SO":  # text, which the runtime takes and gives as str
        return np.char.decode(array.astype(bytes)).astype(object)
    return array


def _type_of(value: ir.Value, data: object) -> ir.TypeProtocol:
    if isinstance(value.type, ir.OptionalType):
        return value.type
    example = data[0] if isinstance(data, list) and data else data
    dtype = value.dtype or ir.DataType.FLOAT
    if isinstance(example, np.ndarray):
        dtype = ir.DataType.from_numpy(example.dtype)
    kind = ir.SequenceType(ir.TensorType(dtype)) if isinstance(data, list) else ir.TensorType(dtype)
    return ir.OptionalType(kind) if data is None or is_op(value.producer(), "Optional") else kind
