"""A session as far as memory goes: loaded once, then run at any sizes."""

from __future__ import annotations

import enum
import math
from collections import Counter
from dataclasses import asdict, dataclass
from functools import cache, partial

from onnx_preflight.graph import opset_version
from onnx_preflight.memory.ort.blocked_channels import block_channels
from onnx_preflight.memory.ort.constants import fold_constants
from onnx_preflight.memory.ort.float16 import widen_float16
from onnx_preflight.memory.ort.fusions import fuse
from onnx_preflight.memory.ort.load import Derivation, Load, weight_bytes
from onnx_preflight.memory.ort.quantized_ops import fuse_dequantized_weights, fuse_quantized_ops
from onnx_preflight.memory.ort.runs import ArenaRuns, pattern_bytes
from onnx_preflight.memory.ort.schedule import schedule
from onnx_preflight.memory.ort.scratch import scratch_of
from onnx_preflight.memory.program import Block, ProgramStep, Tensor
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
        run_bytes: The inputs, and the pages of the arena that three runs write.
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


class Options(enum.Enum):
    """The session options. Apps that are short of memory turn optimization and prepacking off."""

    DEFAULT = "default options"
    PLAIN = "optimization and prepacking off"


class Session:
    """Changes `program` as the optimizer would. Its tensors must have their `known` shapes."""

    def __init__(self, program: Block, options: Options = Options.DEFAULT) -> None:
        self._program = program
        node_count = sum(len(block.graph) for block in program.walk())
        self._runtime_bytes = SESSION_BYTES + NODE_BYTES * node_count
        weights = [weight for block in program.walk() for weight in block.weights]
        is_default = options is Options.DEFAULT
        rounds = _optimize(program) if is_default else []
        rounds.append([made for block in program.walk() for made in widen_float16(block)])
        # Played on first use, since `pattern_bytes` needs only the schedules.
        self._load = cache(partial(Load, program, weights, rounds, prepack=is_default))
        self._schedules = {block: schedule(block) for block in program.walk()}

    def memory(self, sizes: TensorSizes) -> OrtMemory:
        load, program = self._load(), self._program
        mapped = self._mapped_bytes(sizes)
        inputs = sum(map(sizes.bytes, program.inputs))
        run = inputs + ArenaRuns(program, self._schedules, sizes).peak_bytes()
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

    def pattern_bytes(self, sizes: TensorSizes) -> int:
        """The peak of all graphs' buffers, with the dead ones that are kept for reuse."""
        blocks = sizes.running_blocks(self._program)
        return sum(pattern_bytes(block, self._schedules[block], sizes) for block in blocks)

    def unmodelled_ops(self, sizes: TensorSizes) -> list[str]:
        """The ops whose scratch memory is unknown, and so is not in `memory`."""
        opset = opset_version(self._program.graph) or 0
        steps = (step for block in sizes.running_blocks(self._program) for step in block.steps)
        nodes = (step.node for step in steps if scratch_of(step, sizes, opset) is None)
        return sorted({f"{node.domain}.{node.op_type}".lstrip(".") for node in nodes})

    def _mapped_bytes(self, sizes: TensorSizes) -> int:
        """How much a run reads of the weights that stay in their file."""
        bytes_read: Counter[Tensor] = Counter()
        for block in sizes.running_blocks(self._program):
            for step in block.steps:
                for weight in self._load().mapped.intersection(step.inputs):
                    bytes_read[weight] += _bytes_read(step, weight, sizes)
        return sum(min(size, weight_bytes(weight)) for weight, size in bytes_read.items())


def _optimize(program: Block) -> list[list[Derivation]]:
    """Rewrite the program in the optimizer's order, and return the weights made in each round."""
    folded = [made for block in program.walk() for made in fold_constants(block)]
    for block in program.walk():
        fuse_quantized_ops(block)
    repacked = [made for block in program.walk() for made in fuse_dequantized_weights(block)]
    for block in program.walk():
        fuse(block)
    reordered = [made for block in program.walk() for made in block_channels(block)]
    return [folded, repacked, reordered]


def _bytes_read(step: ProgramStep, weight: Tensor, sizes: TensorSizes) -> int:
    """A lookup in an embedding table touches only the pages around its rows."""
    indices = step.input(1)
    is_lookup = step.op == "Gather" and weight is step.input(0) and step.int_attr("axis") == 0
    if not is_lookup or indices is None:
        return weight_bytes(weight)
    rows = math.prod(sizes.shape(indices) or ())
    return sizes.bytes(step.outputs[0]) + rows * _FAULT_AROUND
