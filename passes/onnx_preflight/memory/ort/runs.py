"""Three runs of a session, played against its arena.

The first run takes each buffer from the arena, and records when. From the second run on, the
runtime takes one block for all of them, the *memory pattern*. That block seldom fits where the
first run's buffers were, so the second run can double the peak. The third shows the steady state.
"""

from __future__ import annotations

from collections.abc import Mapping

from onnx_preflight.graph import opset_version
from onnx_preflight.memory.heap import Heap, HeapChunk, round_up
from onnx_preflight.memory.ort.allocators import Arena
from onnx_preflight.memory.ort.schedule import ScheduledStep
from onnx_preflight.memory.ort.scratch import Scratch, scratch_of
from onnx_preflight.memory.program import Block, Tensor
from onnx_preflight.memory.tensor_sizes import TensorSizes

_RUNS = 3
_ALIGNMENT = 64

Schedules = Mapping[Block, list[ScheduledStep]]


class ArenaRuns:
    """The arena through three runs of a program at one size of each dim."""

    def __init__(self, program: Block, schedules: Schedules, sizes: TensorSizes) -> None:
        self._program, self._schedules, self._sizes = program, schedules, sizes
        self._opset = opset_version(program.graph) or 0
        self._arena = Arena()
        self._most_malloc = 0  # the scratch memory outside the arena, which keeps its pages
        self._pattern_bytes: dict[Block, int] = {}

    def peak_bytes(self) -> int:
        for _ in range(_RUNS):
            self._run(self._program, captured=[])
        return self._arena.resident + self._most_malloc

    def _run(self, block: Block, captured: list[Tensor]) -> None:
        arena, sizes = self._arena, self._sizes
        has_pattern = block in self._pattern_bytes
        pattern = arena.allocate(self._pattern_bytes.get(block, 0))
        outputs = set(block.outputs)
        chunks: dict[Tensor, HeapChunk] = {}
        for scheduled in self._schedules[block]:
            step = scheduled.step
            for body in filter(sizes.runs, step.bodies):
                state = [arena.allocate(sizes.bytes(t)) for t in step.carried_state(body)]
                self._run(body, step.captured)
                for chunk in state:
                    arena.release(chunk)
            needed = scratch_of(step, sizes, self._opset) or Scratch()
            self._most_malloc = max(self._most_malloc, needed.malloc)
            scratch = list(map(arena.allocate, needed.arena_first))
            for tensor in scheduled.allocated_before:
                if not has_pattern or tensor in outputs:
                    chunks[tensor] = arena.allocate(sizes.bytes(tensor))
            scratch += map(arena.allocate, needed.arena)
            for chunk in scratch:
                arena.release(chunk)
            for tensor in scheduled.released_after:
                if tensor in chunks:
                    arena.release(chunks.pop(tensor))
        for chunk in (*chunks.values(), pattern):
            arena.release(chunk)
        if not has_pattern and _gets_pattern([*block.inputs, *captured]):
            self._pattern_bytes[block] = pattern_bytes(block, self._schedules[block], sizes)


def _gets_pattern(inputs: list[Tensor]) -> bool:
    """The runtime looks a pattern up by the shapes of the inputs, so it must know their ranks."""
    return all(tensor.known is not None for tensor in inputs)


def pattern_bytes(block: Block, steps: list[ScheduledStep], sizes: TensorSizes) -> int:
    """The size of a block's pattern: each buffer but the outputs', in the smallest gap."""
    heap, outputs = Heap(), set(block.outputs)
    chunks: dict[Tensor, HeapChunk] = {}
    for scheduled in steps:
        for tensor in scheduled.allocated_before:
            size = round_up(sizes.bytes(tensor), _ALIGNMENT)
            if size and tensor not in outputs:
                chunks[tensor] = heap.reuse(size) or heap.grow(size)
        for tensor in scheduled.released_after:
            if tensor in chunks:
                heap.give(chunks.pop(tensor))
    return heap.top
