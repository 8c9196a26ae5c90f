"""Run a model a few nodes at a time, and yield every value.

Only the values that later nodes still need are held. The taken branch of an If is entered; Loops,
Scans and function calls run whole. Stored shapes and types are not used.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_preflight.graph import is_op, stored_tensor, subgraphs
from onnx_preflight.runtime import Feed, RunError
from onnx_preflight.verification.tracing.tracer import Tracer, operands

_Computed = tuple[ir.Value, Any]

_SEGMENT_NODES = 64
_SEGMENT_BYTES = 2**27


class StepwiseRun:
    """One run of one model. Iterate once, for each computed value and its data, in graph order.

    It needs no open session between two values, so two runs can advance side by side.

    Attributes:
        fed: The data of the model's inputs.
        taken: The branch that each If took.
        failures: The runtime's reason for each node that failed. What depends on one is skipped.
    """

    def __init__(self, tracer: Tracer, feed: Feed, time_limit: float | None = None) -> None:
        self.fed = {v: feed[v.name] for v in tracer.model.graph.inputs if v.name in feed}
        self.taken: dict[ir.Node, ir.Graph] = {}
        self.failures: dict[ir.Node, str] = {}
        self._tracer, self._time_limit = tracer, time_limit
        self._live = dict(self.fed)
        self._readers: Counter[ir.Value] = Counter()  # how many are yet to read each value
        self._length = 8  # of the next segment, in nodes
        self._replaced = False

    def __iter__(self) -> Iterator[_Computed]:
        yield from self._run_graph(self._tracer.model.graph)
        self._live.clear()

    def replace(self, value: ir.Value, data: NDArray[Any]) -> None:
        """Go on with other data for the value that was just yielded."""
        self._replaced = True
        if value in self._live:
            self._live[value] = data

    def constant(self, value: ir.Value) -> ir.TensorProtocol | None:
        """The tensor of a Constant node, or of an initializer that the feed does not override."""
        if value.producer() is None:
            return value.const_value if value.is_initializer() and value not in self.fed else None
        return stored_tensor(value, self._tracer.model)

    def _data(self, value: ir.Value) -> Any:
        tensor = self.constant(value)
        return self._live[value] if tensor is None else as_array(tensor)

    def _is_known(self, value: ir.Value) -> bool:
        return value in self._live or self.constant(value) is not None

    def _run_graph(self, graph: ir.Graph) -> Iterator[_Computed]:
        nodes = [n for n in graph if not (is_op(n, "Constant") and "value" in n.attributes)]
        self._readers.update(graph.outputs)
        self._readers.update(value for node in nodes for value in operands(node))
        position = 0
        while position < len(nodes):
            segment = self._next_segment(nodes[position : position + self._length])
            done = 1  # also if the segment is empty, since the node needs a value that failed
            if segment and is_op(segment[0], "If"):
                yield from self._run_if(segment[0])
            elif segment:
                done = yield from self._run_segment(segment)
            for node in nodes[position : position + done]:
                self._release(operands(node))
            position += done

    def _release(self, values: Iterable[ir.Value]) -> None:
        """Count one reader off each value, and drop the data that nothing will read."""
        for value in values:
            self._readers[value] -= 1
            if not self._readers[value]:
                self._live.pop(value, None)

    def _next_segment(self, nodes: list[ir.Node]) -> list[ir.Node]:
        """The first of these nodes that can run together. A node with a subgraph runs alone."""
        segment: list[ir.Node] = []
        made: set[ir.Value] = set()
        largest = 0
        for node in nodes:
            needs = operands(node)
            if not all(value in made or self._is_known(value) for value in needs):
                break
            if subgraphs(node):
                return segment or [node]
            largest = max([largest, *(_nbytes(self._live.get(value)) for value in needs)])
            if largest * len(segment) > _SEGMENT_BYTES:
                break
            segment.append(node)
            made.update(node.outputs)
        return segment

    def _run_if(self, node: ir.Node) -> Iterator[_Computed]:
        assert node.inputs[0] is not None
        side = "then_branch" if np.all(self._data(node.inputs[0])) else "else_branch"
        branch = self.taken[node] = node.attributes[side].as_graph()
        yield from self._run_graph(branch)
        for inner, outer in zip(branch.outputs, node.outputs):
            if self._is_known(inner):
                yield self._keep(outer, self._data(inner))
        self._release(branch.outputs)

    def _run_segment(self, segment: list[ir.Node]) -> Generator[_Computed, None, int]:
        """Run the nodes, and return how many of them are done."""
        try:
            results = self._results_of(segment)
        except RunError as error:
            if len(segment) == 1:
                self.failures[segment[0]] = str(error)
                return 1
            self._length = len(segment) // 2
            return 0
        # The next segment is about twice as long, if results like these would fit.
        size = sum(map(_nbytes, results.values()))
        fitting = len(segment) * _SEGMENT_BYTES // (size + 1)
        self._length = max(1, min(2 * len(segment) + 2, _SEGMENT_NODES, fitting))
        self._replaced = False
        for done, node in enumerate(segment, 1):
            yield from (self._keep(v, results.pop(v.name)) for v in node.outputs if v.name)
            if self._replaced:  # the later nodes have read the old data, and must run again
                self._length = 2 * done
                return done
        return len(segment)

    def _results_of(self, segment: list[ir.Node]) -> Feed:
        read = dict.fromkeys(value for node in segment for value in operands(node))
        live = {value: self._live[value] for value in read if value in self._live}
        part = self._tracer.part(
            segment,
            inputs=[ir.Value(name=v.name, type=_type_of(v, data)) for v, data in live.items()],
            constants={v: tensor for v in read if (tensor := self.constant(v)) is not None},
            outputs=[value for node in segment for value in node.outputs if value.name],
            annotated=False,
        )
        try:
            return part.run({str(v.name): data for v, data in live.items()}, self._time_limit)
        finally:
            part.file.unlink()

    def _keep(self, value: ir.Value, data: Any) -> _Computed:
        if self._readers[value]:
            self._live[value] = data
        return value, data


def _nbytes(data: object) -> int:
    return data.nbytes if isinstance(data, np.ndarray) else 0


def as_array(tensor: ir.TensorProtocol) -> NDArray[Any]:
    """A stored tensor as the runtime would give it. Its file does not stay mapped."""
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
