"""When each activation is alive, with the nodes in the model's own order."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_preflight.memory.program import VIEWS, Block, ProgramStep, Tensor
from onnx_preflight.memory.tensor_sizes import TensorSizes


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
        self._buffer_of: dict[Tensor, Buffer] = {}
        self._program = program
        self._lay_out(program, program.inputs)

    def buffer_bytes(self, sizes: TensorSizes) -> dict[Buffer, int]:
        """The buffers of the blocks that run, with their bytes."""
        running = set(sizes.running_blocks(self._program))
        return {b: sizes.bytes(b.tensor) for b in self._buffers if b.block in running}

    def curve(self, buffers: Mapping[Buffer, int]) -> list[int]:
        """The bytes alive at each position."""
        positions = max(len(self.nodes), 1)  # a model without nodes still holds its inputs
        changes = [0] * (positions + 2)
        for buffer, size in buffers.items():
            changes[buffer.first] += size
            changes[buffer.last + 1] -= size
        return list(itertools.accumulate(changes))[:positions]

    def _lay_out(self, block: Block, inputs: Sequence[Tensor]) -> None:
        start = len(self.nodes)
        for tensor in inputs:
            self._open(tensor, block, start)
        for step in block.steps:
            self._place(step, block)
        self._keep_until(block.outputs, max(len(self.nodes) - 1, start))

    def _place(self, step: ProgramStep, block: Block) -> None:
        start = len(self.nodes)
        for body in step.bodies:
            self._lay_out(body, step.carried_state(body))
        now = len(self.nodes)
        self.nodes.append(step.node)
        self._keep_until(step.reads, now)
        source = step.input(0)
        if step.op in VIEWS and source is not None:
            if source in self._buffer_of:  # a view of a weight costs nothing
                self._buffer_of.update(dict.fromkeys(step.outputs, self._buffer_of[source]))
            return
        state_count = len(step.carried_state(step.bodies[0])) if step.bodies else 0
        for index, tensor in enumerate(step.outputs):
            # A loop's scan outputs fill up while its body runs.
            is_scan_output = bool(step.bodies) and step.op != "If" and index >= state_count
            self._open(tensor, block, start if is_scan_output else now)
        self._keep_until(step.outputs, now)

    def _open(self, tensor: Tensor, block: Block, position: int) -> None:
        self._buffer_of[tensor] = Buffer(tensor, block, position, position)
        self._buffers.append(self._buffer_of[tensor])

    def _keep_until(self, tensors: Sequence[Tensor], position: int) -> None:
        for tensor in tensors:
            if buffer := self._buffer_of.get(tensor):
                buffer.last = max(buffer.last, position)
