"""A session as far as memory goes: loaded once, then run at any sizes."""

from __future__ import annotations

import math
from dataclasses import dataclass

from onnx_preflight.graph import opset_version
from onnx_preflight.memory.lifetimes import carried
from onnx_preflight.memory.ort.allocators import Arena, Chunk
from onnx_preflight.memory.ort.folding import Derived, fold
from onnx_preflight.memory.ort.fusing import fuse
from onnx_preflight.memory.ort.kernels import scratch, scratch_first
from onnx_preflight.memory.ort.layouts import block_channels, widen_halves
from onnx_preflight.memory.ort.loading import Load, weight_bytes
from onnx_preflight.memory.ort.scheduling import Shapes, assign_buffers, execution_order
from onnx_preflight.memory.program import Block, Tensor
from onnx_preflight.memory.sizing import Sizes

# What a session of one node costs, mostly code that is paged in, and what each further node adds.
# Both are measured on chains of Neg, in tests/contracts/test_memory_runtime.py.
SESSION_BYTES = 10 << 20
NODE_BYTES = 3 << 10
_FAULT_AROUND = 64 << 10  # reading one byte of a mapped file maps this much


@dataclass(frozen=True)
class OrtMemory:
    """The parts of the estimate, in bytes.

    Attributes:
        runtime_bytes: Code, the graph and its kernels.
        weights_bytes: The weights in the form that the kernels use.
        load_copies_bytes: What else is resident at the worst moment of the load.
        retained_bytes: The part of those copies that the C allocator keeps after they are freed.
        run_bytes: The inputs, and the pages of the arena that one run writes.
        copied_bytes: All that the load writes, as `inline`, `folded` and `prepacked`.
    """

    runtime_bytes: int
    weights_bytes: int
    load_copies_bytes: int
    retained_bytes: int
    run_bytes: int
    load_peak_bytes: int
    run_peak_bytes: int
    copied_bytes: dict[str, int]

    @property
    def peak_bytes(self) -> int:
        return max(self.load_peak_bytes, self.run_peak_bytes)


class Session:
    """Takes over `program`, and rewrites it."""

    def __init__(self, program: Block) -> None:
        self._program, self._opset = program, opset_version(program.graph) or 0
        weights = [weight for block in program.walk() for weight in block.weights]
        nodes = sum(len(block.graph) for block in program.walk())
        self._runtime = SESSION_BYTES + NODE_BYTES * nodes
        rounds: list[list[Derived]] = []
        for rewrite in (fold, fuse, block_channels, widen_halves):
            rounds.append([])
            for block in program.walk():
                rewrite(block, rounds[-1])
        self._load = Load(program, weights, rounds)
        shapes = Shapes()
        self._slots = {b: assign_buffers(b, execution_order(b), shapes) for b in program.walk()}

    def memory(self, sizes: Sizes) -> OrtMemory:
        arena, read, load = Arena(), dict[Tensor, int](), self._load
        self._run(self._program, sizes, arena, read)
        mapped = sum(min(size, weight_bytes(weight)) for weight, size in read.items())
        run = arena.resident + sum(map(sizes.bytes, self._program.inputs))
        return OrtMemory(
            runtime_bytes=self._runtime,
            weights_bytes=load.held + mapped,
            load_copies_bytes=load.peak - load.held,
            retained_bytes=load.resident - load.held,
            run_bytes=run,
            load_peak_bytes=self._runtime + load.peak,
            run_peak_bytes=self._runtime + load.resident + mapped + run,
            copied_bytes=dict(load.copied),
        )

    def _run(self, block: Block, sizes: Sizes, arena: Arena, read: dict[Tensor, int]) -> None:
        chunks: dict[Tensor, Chunk] = {}
        for step, taken, returned in self._slots[block]:
            for body in filter(sizes.runs, step.bodies):
                state = [arena.allocate(sizes.bytes(t)) for t in carried(step, body)]
                self._run(body, sizes, arena, read)
                for chunk in state:
                    arena.release(chunk)
            temporary = list(map(arena.allocate, scratch_first(step, sizes)))
            for tensor in taken:
                chunks[tensor] = arena.allocate(sizes.bytes(tensor))
            temporary += map(arena.allocate, scratch(step, sizes, self._opset))
            for chunk in temporary:
                arena.release(chunk)
            for tensor in returned:
                arena.release(chunks.pop(tensor))
            for weight in self._load.mapped.intersection(step.inputs):
                size = weight_bytes(weight)
                if step.op == "Gather" and weight is step.input(0) and (indices := step.input(1)):
                    rows = math.prod(sizes.shape(indices) or ())
                    size = (
                        size
                        if step.attr("axis")
                        else sizes.bytes(step.outputs[0]) + rows * _FAULT_AROUND
                    )
                read[weight] = read.get(weight, 0) + size
        for chunk in chunks.values():
            arena.release(chunk)
