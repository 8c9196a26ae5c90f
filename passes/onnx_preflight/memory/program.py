"""A model as steps and tensors that are cheap to rewrite, with dims from the analysis."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from onnx_preflight.analysis import Analysis, Fact, Int
from onnx_preflight.graph import is_fixed_initializer, is_op, stored_tensor, subgraphs

# Their result is their first input's buffer under another shape.
VIEWS = frozenset({"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})

# Each dim as a number, a name, or None if the runtime has neither.
KnownShape = tuple[int | str | None, ...]


@dataclass(eq=False)
class Tensor:
    """A value, or a copy of it that the runtime makes in another type or layout.

    Attributes:
        constant: Whether it is known at load. An initializer that callers may override is not.
        stored: Its data in the model, of which only the size and the place are read.
        channel_block: The multiple that its channels are padded to.
        known: The shape that the runtime infers for it at load, which may say less than `fact`.
    """

    value: ir.Value
    fact: Fact
    dtype: ir.DataType | None
    constant: bool = False
    stored: ir.TensorProtocol | None = None
    channel_block: int = 1
    known: KnownShape | None = None

    @property
    def dims(self) -> tuple[Int, ...]:
        """Empty if the rank is unknown."""
        return self.fact.dims or ()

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
class ProgramStep:
    """A kernel call.

    Attributes:
        op: The op with its domain, or a kernel of the runtime's own, such as `ConvSum`.
        node: The node that it stems from, for its attributes.
        captured: The outer tensors that its bodies read.
        index: Higher for a step made later, like the runtime's node index, which decides the order.
    """

    op: str
    node: ir.Node
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    bodies: list[Block] = field(default_factory=list)
    captured: list[Tensor] = field(default_factory=list)
    index: int = field(default_factory=itertools.count().__next__)

    @property
    def reads(self) -> list[Tensor]:
        return [tensor for tensor in self.inputs if tensor is not None] + self.captured

    def input(self, index: int) -> Tensor | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def int_attr(self, name: str, default: int = 0) -> int:
        attr = self.node.attributes.get(name)
        return attr.value if attr is not None and isinstance(attr.value, int) else default

    def text_attr(self, name: str, default: str = "") -> str:
        attr = self.node.attributes.get(name)
        return attr.value if attr is not None and isinstance(attr.value, str) else default

    def carried_state(self, body: Block) -> list[Tensor]:
        """The inputs of a body that hold the last iteration's results. The others are views."""
        if self.op == "Loop":
            return body.inputs[2:]
        if self.op == "Scan":
            return body.inputs[: len(body.inputs) - self.int_attr("num_scan_inputs")]
        return []


@dataclass(eq=False)
class Block:
    """A graph. Constant nodes are among its `weights`, not its `steps`."""

    graph: ir.Graph
    inputs: list[Tensor]
    weights: list[Tensor]
    steps: list[ProgramStep]
    outputs: list[Tensor]

    def walk(self) -> Iterator[Block]:
        """This block and all inside it, each before those that it holds."""
        yield self
        for step in self.steps:
            for body in step.bodies:
                yield from body.walk()

    def tensors(self) -> Iterator[Tensor]:
        """All that this block and those inside it define."""
        for block in self.walk():
            yield from (*block.inputs, *block.weights)
            for step in block.steps:
                yield from step.outputs

    def count_uses(self) -> Counter[Tensor]:
        """How often each tensor is read. Being an output of the block counts as once."""
        return Counter([*self.outputs, *(tensor for step in self.steps for tensor in step.reads)])


def byte_count(elements: int, dtype: ir.DataType | None) -> int | None:
    if dtype is None or dtype in (ir.DataType.STRING, ir.DataType.UNDEFINED):
        return None
    return (elements * dtype.bitwidth + 7) // 8


def build_program(model: ir.Model, facts: Analysis) -> Block:
    return _Builder(model, facts).block(model.graph)


class _Builder:
    def __init__(self, model: ir.Model, facts: Analysis) -> None:
        self._model, self._facts = model, facts
        self._tensors: dict[ir.Value, Tensor] = {}

    def block(self, graph: ir.Graph) -> Block:
        weights = [self._tensor(value) for value in graph.initializers.values()]
        steps = []
        for node in graph:
            outputs = [self._tensor(value) for value in node.outputs if value.name != ""]
            if is_op(node, "Constant"):
                weights += outputs
            else:
                steps.append(self._step(node, outputs))
        inputs = [self._tensor(value) for value in graph.inputs if not value.is_initializer()]
        outputs = [self._tensor(value) for value in graph.outputs]
        return Block(graph, inputs, weights, steps, outputs)

    def _step(self, node: ir.Node, outputs: list[Tensor]) -> ProgramStep:
        op = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
        inputs = [None if value is None else self._tensor(value) for value in node.inputs]
        step = ProgramStep(op, node, inputs, outputs)
        step.bodies = [self.block(body) for body in subgraphs(node)]
        step.captured = list(dict.fromkeys(t for body in step.bodies for t in _captured_by(body)))
        return step

    def _tensor(self, value: ir.Value) -> Tensor:
        if value not in self._tensors:
            fact = self._facts[value]
            if value.is_initializer():
                constant, stored = is_fixed_initializer(value, self._model), value.const_value
            else:
                constant = is_op(value.producer(), "Constant")
                stored = stored_tensor(value, self._model)
            self._tensors[value] = Tensor(value, fact, fact.dtype, constant, stored)
        return self._tensors[value]


def _captured_by(body: Block) -> list[Tensor]:
    """Unlike onnx-ir's `analyze_implicit_usage`, in a fixed order, which decides buffer reuse."""
    own = {*body.inputs, *body.weights, *(t for step in body.steps for t in step.outputs)}
    read = (*(t for step in body.steps for t in step.reads), *body.outputs)
    return [tensor for tensor in read if tensor not in own]
