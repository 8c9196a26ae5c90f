"""A session as far as memory goes: loaded once, then run at any sizes."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import asdict, dataclass

from onnx_preflight.graph import opset_version
from onnx_preflight.memory.heap import Chunk
from onnx_preflight.memory.ort.allocators import Arena
from onnx_preflight.memory.ort.blocked_channels import block_channels
from onnx_preflight.memory.ort.constants import fold_constants
from onnx_preflight.memory.ort.float16 import widen_float16
from onnx_preflight.memory.ort.kernels import scratch_after_result, scratch_before_result
from onnx_preflight.memory.ort.known_shapes import KnownShapes
from onnx_preflight.memory.ort.load import Derivation, Load, weight_bytes
from onnx_preflight.memory.ort.quantized_ops import fuse_quantized_ops
from onnx_preflight.memory.ort.schedule import schedule
from onnx_preflight.memory.program import Block, Step, Tensor
from onnx_preflight.memory.tensor_sizes import TensorSizes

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
        self._program = program
        self._opset = opset_version(program.graph) or 0
        node_count = sum(len(block.graph) for block in program.walk())
        self._runtime_bytes = SESSION_BYTES + NODE_BYTES * node_count
        weights = [weight for block in program.walk() for weight in block.weights]
        rounds = _optimize(program)
        self._load = Load(program, weights, rounds)
        shapes = KnownShapes()
        self._schedules = {block: schedule(block, shapes) for block in program.walk()}

    def memory(self, sizes: TensorSizes) -> OrtMemory:
        load, arena = self._load, Arena()
        bytes_read: Counter[Tensor] = Counter()
        self._run(self._program, sizes, arena, bytes_read)
        mapped = sum(min(size, weight_bytes(weight)) for weight, size in bytes_read.items())
        run = arena.resident + sum(map(sizes.bytes, self._program.inputs))
        return OrtMemory(
            runtime_bytes=self._runtime_bytes,
            weights_bytes=load.held + mapped,
            load_copies_bytes=load.peak - load.held,
            retained_bytes=load.resident - load.held,
            run_bytes=run,
            load_peak_bytes=self._runtime_bytes + load.peak,
            run_peak_bytes=self._runtime_bytes + load.resident + mapped + run,
            copied_bytes=asdict(load.copied),
        )

    def _run(
        self, block: Block, sizes: TensorSizes, arena: Arena, bytes_read: Counter[Tensor]
    ) -> None:
        """Play a block against the arena, and add what it reads of each mapped weight."""
        chunks: dict[Tensor, Chunk] = {}
        for scheduled in self._schedules[block]:
            step = scheduled.step
            for body in filter(sizes.runs, step.bodies):
                state = [arena.allocate(sizes.bytes(t)) for t in step.carried_state(body)]
                self._run(body, sizes, arena, bytes_read)
                for chunk in state:
                    arena.release(chunk)
            scratch = list(map(arena.allocate, scratch_before_result(step, sizes)))
            for tensor in scheduled.allocated_before:
                chunks[tensor] = arena.allocate(sizes.bytes(tensor))
            scratch += map(arena.allocate, scratch_after_result(step, sizes, self._opset))
            for chunk in scratch:
                arena.release(chunk)
            for tensor in scheduled.released_after:
                arena.release(chunks.pop(tensor))
            for weight in self._load.mapped.intersection(step.inputs):
                bytes_read[weight] += _bytes_read(step, weight, sizes)
        for chunk in chunks.values():
            arena.release(chunk)


def _optimize(program: Block) -> list[list[Derivation]]:
    """Rewrite the program in the optimizer's order, and return the weights made in each round."""
    folded = [made for block in program.walk() for made in fold_constants(block)]
    for block in program.walk():
        fuse_quantized_ops(block)
    reordered = [made for block in program.walk() for made in block_channels(block)]
    widened = [made for block in program.walk() for made in widen_float16(block)]
    return [folded, reordered, widened]


def _bytes_read(step: Step, weight: Tensor, sizes: TensorSizes) -> int:
    """A lookup in an embedding table touches only the pages around its rows."""
    indices = step.input(1)
    is_lookup = step.op == "Gather" and weight is step.input(0) and step.int_attr("axis") == 0
    if not is_lookup or indices is None:
        return weight_bytes(weight)
    rows = math.prod(sizes.shape(indices) or ())
    return sizes.bytes(step.outputs[0]) + rows * _FAULT_AROUND
