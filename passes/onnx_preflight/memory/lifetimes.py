"""When each activation is alive, with the nodes in the model's own order."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_preflight.memory.program import VIEWS, Block, Step, Tensor
from onnx_preflight.memory.sizing import Sizes


@dataclass(eq=False)
class Buffer:
    """The memory of a tensor and its views, from position `first` to `last` inclusive."""

    tensor: Tensor
    block: Block
    first: int
    last: int


class Timeline:
    """All nodes in one row. A node's bodies come just before it, one branch after the other."""

    def __init__(self, program: Block) -> None:
        self.nodes: list[ir.Node] = []
        self._buffers: list[Buffer] = []
        self._owner: dict[Tensor, Buffer] = {}
        self._parents: dict[Block, Block] = {}
        self._program = program
        self._lay_out(program, program.inputs)

    def sized(self, sizes: Sizes) -> list[tuple[Buffer, int]]:
        """The buffers of the blocks that run, with their bytes."""
        running = {self._program}
        for body, parent in self._parents.items():
            if parent in running and sizes.runs(body):
                running.add(body)
        return [(b, sizes.bytes(b.tensor)) for b in self._buffers if b.block in running]

    def curve(self, buffers: Sequence[tuple[Buffer, int]]) -> list[int]:
        """The bytes alive at each position."""
        changes = [0] * (len(self.nodes) + 2)
        for buffer, size in buffers:
            changes[buffer.first] += size
            changes[buffer.last + 1] -= size
        return list(itertools.accumulate(changes))[: max(len(self.nodes), 1)]

    def _lay_out(self, block: Block, inputs: Sequence[Tensor]) -> None:
        start = len(self.nodes)
        for tensor in inputs:
            self._open(tensor, block, start)
        for step in block.steps:
            self._place(step, block)
        self._keep(block.outputs, max(len(self.nodes) - 1, start))

    def _place(self, step: Step, block: Block) -> None:
        start = len(self.nodes)
        for body in step.bodies:
            self._parents[body] = block
            self._lay_out(body, carried(step, body))
        now = len(self.nodes)
        self.nodes.append(step.node)
        self._keep(step.reads, now)
        source = step.input(0)
        if step.op in VIEWS and source is not None:
            if source in self._owner:  # a view of a weight costs nothing
                self._owner.update(dict.fromkeys(step.outputs, self._owner[source]))
            return
        # What a loop collects fills up while its body runs.
        states = len(carried(step, step.bodies[0])) if step.bodies else 0
        for index, tensor in enumerate(step.outputs):
            self._open(tensor, block, start if step.op != "If" and index >= states else now)
        self._keep(step.outputs, now)

    def _open(self, tensor: Tensor, block: Block, position: int) -> None:
        self._owner[tensor] = Buffer(tensor, block, position, position)
        self._buffers.append(self._owner[tensor])

    def _keep(self, tensors: Sequence[Tensor], position: int) -> None:
        for tensor in tensors:
            if buffer := self._owner.get(tensor):
                buffer.last = max(buffer.last, position)


def carried(step: Step, body: Block) -> list[Tensor]:
    """The inputs of a body that hold the last iteration's results. The others are views."""
    if step.op == "Loop":
        return body.inputs[2:]
    if step.op == "Scan":
        return body.inputs[: len(body.inputs) - step.attr("num_scan_inputs", 0)]
    return []
