"""A model as steps and tensors that are cheap to rewrite, with dims from the analysis."""

from __future__ import annotations

import graphlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from onnx_preflight.analysis import Analysis, Fact
from onnx_preflight.errors import InputError
from onnx_preflight.graph import is_op, nested_graphs, stored_tensor, subgraphs

MAX_INLINED_NODES = 100_000
# Their result is their first input's buffer under another shape.
VIEWS = frozenset({"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})


@dataclass(eq=False)
class Tensor:
    """A value. `block` is the multiple that its channels are padded to."""

    value: ir.Value
    fact: Fact
    dtype: ir.DataType | None
    constant: bool = False
    stored: ir.TensorProtocol | None = None
    block: int = 1

    @property
    def name(self) -> str:
        return self.value.name or "unnamed"

    @property
    def fixed_bytes(self) -> int | None:
        """The size, if it is the same in every run."""
        if self.stored is not None and self.stored.dtype is not ir.DataType.STRING:
            return self.stored.nbytes
        count = self.fact.count
        return None if count is None else byte_count(count, self.dtype)


@dataclass(eq=False)
class Step:
    """A kernel call. `captured` holds the outer tensors that its bodies read."""

    op: str
    node: ir.Node
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    bodies: list[Block] = field(default_factory=list)
    captured: list[Tensor] = field(default_factory=list)
    index: int = field(default_factory=itertools.count().__next__)  # steps made later sort later

    @property
    def reads(self) -> list[Tensor]:
        return [tensor for tensor in self.inputs if tensor is not None] + self.captured

    def input(self, index: int) -> Tensor | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def attr(self, name: str, default: Any = None) -> Any:
        attr = self.node.attributes.get(name)
        return default if attr is None else attr.value


@dataclass(eq=False)
class Block:
    """A graph. Constant nodes are among its `weights`, not its `steps`."""

    graph: ir.Graph
    inputs: list[Tensor]
    weights: list[Tensor]
    steps: list[Step]
    outputs: list[Tensor]

    def walk(self) -> Iterator[Block]:
        """This block and all inside it, each before those that it holds."""
        yield self
        for step in self.steps:
            for body in step.bodies:
                yield from body.walk()


def byte_count(elements: int, dtype: ir.DataType | None) -> int | None:
    if dtype in (None, ir.DataType.STRING, ir.DataType.UNDEFINED):
        return None
    assert dtype is not None
    return -(-elements * dtype.bitwidth // 8)


def build_program(model: ir.Model, facts: Analysis) -> Block:
    tensors: dict[ir.Value, Tensor] = {}

    def tensor(value: ir.Value) -> Tensor:
        if value not in tensors:
            fact, stored = facts[value], stored_tensor(value, model)
            stored = value.const_value if value.is_initializer() else stored
            # An initializer that callers may override is a weight, yet nothing folds it.
            constant = is_op(value.producer(), "Constant") or (
                value.is_initializer() and (model.ir_version < 4 or not value.is_graph_input())
            )
            tensors[value] = Tensor(value, fact, fact.dtype, constant, stored)
        return tensors[value]

    def block(graph: ir.Graph) -> Block:
        weights, steps = [tensor(value) for value in graph.initializers.values()], []
        for node in graph:
            outputs = [tensor(value) for value in node.outputs if value.name != ""]
            if is_op(node, "Constant"):
                weights += outputs
                continue
            op = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
            step = Step(op, node, [None if v is None else tensor(v) for v in node.inputs], outputs)
            step.bodies = [block(body) for body in subgraphs(node)]
            step.captured = list(dict.fromkeys(t for body in step.bodies for t in _outer(body)))
            steps.append(step)
        inputs = [tensor(value) for value in graph.inputs if not value.is_initializer()]
        return Block(graph, inputs, weights, steps, [tensor(value) for value in graph.outputs])

    return block(model.graph)


def _outer(body: Block) -> list[Tensor]:
    own = {*body.inputs, *body.weights, *(t for step in body.steps for t in step.outputs)}
    read = (*(t for step in body.steps for t in step.reads), *body.outputs)
    return [tensor for tensor in read if tensor not in own]


def without_functions(model: ir.Model) -> ir.Model:
    """The model, or a copy with its functions inlined, as a runtime does before it plans."""
    if not model.functions:
        return model
    roots = {None: model.graph} | {key: f.graph for key, f in model.functions.items()}
    ops = {
        key: [node.op_identifier() for graph in nested_graphs(root) for node in graph]
        for key, root in roots.items()
    }
    calls = {key: [op for op in found if op in roots] for key, found in ops.items()}
    counts: dict[Any, int] = {}
    try:
        for key in graphlib.TopologicalSorter(calls).static_order():
            counts[key] = len(ops[key]) + sum(counts[op] for op in calls[key])
    except graphlib.CycleError:
        raise InputError("a function of the model calls itself; export the model again") from None
    if counts[None] > MAX_INLINED_NODES + sum(map(len, ops.values())):
        raise InputError(
            f"the model's functions expand to over {MAX_INLINED_NODES:,} more nodes, which is "
            "too many to plan; plan a part of the model"
        )
    try:
        return InlinePass()(model.clone()).model
    except (ir.passes.PassError, ValueError, RuntimeError) as error:
        raise InputError(
            f"cannot inline the model's functions ({error}); export it without functions"
        ) from None
