"""If branches: which hold a value, which ran, and how to make one run."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_preflight.analysis import analyze
from onnx_preflight.graph import all_nodes, is_op, label, nested_graphs, opset_version, subgraphs
from onnx_preflight.ops import for_opset
from onnx_preflight.runtime import RunError
from onnx_preflight.verification.inputs import Sample
from onnx_preflight.verification.runs import ModelUnderTest
from onnx_preflight.verification.tracing.tracer import Tracer


class Branch(NamedTuple):
    node: ir.Node
    is_then: bool

    @property
    def graph(self) -> ir.Graph:
        return self.node.attributes["then_branch" if self.is_then else "else_branch"].as_graph()

    @property
    def key(self) -> str | None:
        """The name of the If's first output, which copies and most rewrites keep."""
        return self.node.outputs[0].name

    def __str__(self) -> str:
        return f"{label(self.node)}: {'then' if self.is_then else 'else'}"


class Branches:
    """Finds a model's branches."""

    def __init__(self, model: ir.Model) -> None:
        self._holders: dict[object, ir.Node] = {
            graph: node for node in all_nodes(model) for graph in subgraphs(node)
        }
        self._ifs = {n.outputs[0].name: n for n in self._holders.values() if is_op(n, "If")}

    def around(self, value: ir.Value) -> tuple[Branch, ...]:
        """The branches that hold a value, the innermost first."""
        branches = []
        graph: object = value.graph
        while (node := self._holders.get(graph)) is not None:
            if is_op(node, "If"):
                branches.append(Branch(node, graph is Branch(node, True).graph))
            graph = node.graph
        return tuple(branches)

    def named_like(self, others: Sequence[Branch]) -> tuple[Branch, ...]:
        """This model's counterparts of another model's branches."""
        return tuple(Branch(self._ifs[b.key], b.is_then) for b in others if b.key in self._ifs)


def force_branches(model: ir.Model, branches: Sequence[Branch]) -> None:
    """Make a copy of the model take these branches whatever their conditions."""
    sides = {branch.key: branch.is_then for branch in branches}
    for number, node in enumerate(list(all_nodes(model))):
        if is_op(node, "If") and node.outputs[0].name in sides and node.graph is not None:
            side = ir.tensor(np.array(sides[node.outputs[0].name]))
            condition = ir.Value(name=f"forced {number}")
            constant = ir.node("Constant", [], {"value": side}, outputs=[condition])
            node.graph.insert_before(node, constant)
            node.replace_input_with(0, condition)


class _Counts(NamedTuple):
    vector: ir.Value  # of floats
    names: list[str]  # the branch that each element counts


def branches_not_run(tested: ModelUnderTest, samples: Iterable[Sample]) -> list[str]:
    """The branches that none of the samples takes, as `NODE: then` or `NODE: else`.

    It runs a copy of the model that outputs one count for each branch.
    """
    if not any(is_op(node, "If") for node in all_nodes(tested.model)):
        return []
    counter = _Counter()
    model = tested.inlined_copy(counter.instrument)
    if not counter.names:
        return []
    part, taken = Tracer(tested, model).cut(), np.zeros(len(counter.names), bool)
    tested.runtime.load(part.file)  # this error is the caller's to report
    for sample in samples:
        if taken.all():
            break
        with contextlib.suppress(RunError):
            (counts,) = part.run(sample.feed()).values()
            taken |= counts > 0
    ruled_out = _ruled_out(tested)
    return [name for name, ran in zip(counter.names, taken) if not ran and name not in ruled_out]


def _ruled_out(tested: ModelUnderTest) -> set[str]:
    """The branches that no input can take once the user's condition holds."""
    if tested.model is tested.restriction.whole:
        return set()
    facts = analyze(tested.inlined)
    ifs = [node for node in all_nodes(tested.inlined) if is_op(node, "If")]
    branches = [Branch(node, is_then) for node in ifs for is_then in (True, False)]
    live = {str(b) for b in branches if not facts.covers(b.graph) or facts.may_run(b.graph)}
    return set(map(str, branches)) - live


class _Counter:
    """Adds the counting nodes, from the innermost graph outwards."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self._numbers = itertools.count()

    def instrument(self, model: ir.Model) -> None:
        self._opset = opset_version(model.graph) or 1
        self._inside: dict[ir.Graph, _Counts] = {}
        for graph in reversed(list(nested_graphs(model.graph))):
            parts = [part for node in list(graph) for part in self._count(graph, node)]
            if parts:
                self._inside[graph] = self._join(graph, parts)
        if model.graph in self._inside:
            counts, self.names = self._inside[model.graph]
            model.graph.outputs[:] = [counts]

    def _count(self, graph: ir.Graph, node: ir.Node) -> list[_Counts]:
        inner = [body for body in subgraphs(node) if body in self._inside]
        if is_op(node, "If"):
            taken = self._add(graph, "Cast", [node.inputs[0]], to=ir.DataType.FLOAT)
            taken = self._add(graph, "Reshape", [taken], shape=[1])
            other = self._add(graph, "Sub", [self._constant(graph, np.ones(1, "f")), taken])
            own = [
                _Counts(taken, [str(Branch(node, is_then=True))]),
                _Counts(other, [str(Branch(node, is_then=False))]),
            ]
            return own + [self._export(node, body) for body in inner]
        if not inner or not is_op(node, "Loop", "Scan") or self._opset < 9:
            return []
        for name in ("scan_output_axes", "scan_output_directions"):
            if name in node.attributes:
                node.attributes[name] = ir.AttrInt64s(name, [*node.attributes[name].as_ints(), 0])
        iterations, names = self._export(node, inner[0])
        return [_Counts(self._add(graph, "ReduceSum", [iterations], axes=[0], keepdims=0), names)]

    def _export(self, node: ir.Node, body: ir.Graph) -> _Counts:
        """Make a body's counts one more output of its node. The other branch gives zeros."""
        counts, names = self._inside[body]
        for graph in subgraphs(node):
            zeros = np.zeros(len(names), "f")
            value = counts if graph is body else self._constant(graph, zeros)
            value.type, value.shape = ir.TensorType(ir.DataType.FLOAT), ir.Shape(zeros.shape)
            graph.outputs.append(value)
        node.resize_outputs(len(node.outputs) + 1)
        node.outputs[-1].name = self._name()
        return _Counts(node.outputs[-1], names)

    def _join(self, graph: ir.Graph, parts: list[_Counts]) -> _Counts:
        joined = self._add(graph, "Concat", [part.vector for part in parts], axis=0)
        return _Counts(joined, [name for part in parts for name in part.names])

    def _constant(self, graph: ir.Graph, array: NDArray[Any]) -> ir.Value:
        array = array.astype(np.int64) if array.dtype.kind == "i" else array
        return self._add(graph, "Constant", [], value=ir.tensor(array))

    def _add(
        self, graph: ir.Graph, op: str, inputs: Sequence[ir.Value | None], **attributes: Any
    ) -> ir.Value:
        inputs, attributes = for_opset(
            op, self._opset, inputs, attributes, lambda x: self._constant(graph, np.array(x))
        )
        output = ir.Value(name=self._name())
        graph.append(ir.node(op, inputs, attributes, outputs=[output], name=output.name))
        return output

    def _name(self) -> str:
        return f"branch count {next(self._numbers)}"
