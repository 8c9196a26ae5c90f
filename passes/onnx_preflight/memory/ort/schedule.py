"""The order of the steps, and which buffer each result goes to."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from onnx_preflight.memory.ort.kernels import IN_PLACE
from onnx_preflight.memory.ort.known_shapes import SizeKey, size_key
from onnx_preflight.memory.program import VIEWS, Block, ProgramStep, Tensor


@dataclass
class ScheduledStep:
    """A step, with the buffers around it. A buffer is named by its first tensor."""

    step: ProgramStep
    allocated_before: list[Tensor] = field(default_factory=list)
    released_after: list[Tensor] = field(default_factory=list)


def schedule(block: Block) -> list[ScheduledStep]:
    buffers = _Buffers(block)
    scheduled = [ScheduledStep(step) for step in _execution_order(block)]
    last_readers: dict[Tensor, ScheduledStep] = {}
    for current in scheduled:
        for tensor in current.step.outputs:
            if buffers.assign(tensor, current.step) is tensor:
                current.allocated_before.append(tensor)
        for tensor in current.step.reads:
            if buffer := buffers.read(tensor):
                last_readers[buffer] = current
    # A buffer that a later result reuses is freed only after that result's last reader.
    for buffer, reader in last_readers.items():
        if buffers.is_dead(buffer):
            reader.released_after.append(buffer)
    return scheduled


def _execution_order(block: Block) -> list[ProgramStep]:
    """Depth first from the last leaf, through the newest producer first."""
    producers = {tensor: step for step in block.steps for tensor in step.outputs}
    parents = {step: {producers[t] for t in step.reads if t in producers} for step in block.steps}
    leaves = set(block.steps).difference(*parents.values())
    stack = sorted(leaves, key=lambda step: step.index)
    entered: set[ProgramStep] = set()
    order: dict[ProgramStep, None] = {}
    while stack:
        step = stack[-1]
        if step in entered:  # its parents are done
            order.setdefault(stack.pop())
        else:
            entered.add(step)
            stack += sorted(parents[step] - entered, key=lambda parent: parent.index)
    return list(order)


class _Buffers:
    """Which buffer holds each tensor that a block computes, as its steps go by."""

    def __init__(self, block: Block) -> None:
        self._uses = block.count_uses()
        self._block_outputs = set(block.outputs)
        self._buffer_of: dict[Tensor | None, Tensor] = {}
        self._reads_left: Counter[Tensor] = Counter()
        self._dead: defaultdict[SizeKey | None, list[Tensor]] = defaultdict(list)

    def assign(self, result: Tensor, step: ProgramStep) -> Tensor | None:
        """The buffer of a result: itself if new, and None for a view of another block's memory."""
        buffer = self._choose(result, step)
        if buffer is not None:
            self._buffer_of[result] = buffer
            self._reads_left[buffer] += self._uses[result]
        return buffer

    def read(self, tensor: Tensor) -> Tensor | None:
        """Count one read, and return the buffer if it is this block's."""
        buffer = self._buffer_of.get(tensor)
        if buffer is not None:
            self._reads_left[buffer] -= 1
            if self.is_dead(buffer):
                self._dead[size_key(buffer)].append(buffer)
        return buffer

    def is_dead(self, buffer: Tensor) -> bool:
        return not self._reads_left[buffer]

    def _choose(self, result: Tensor, step: ProgramStep) -> Tensor | None:
        """A result is a view, overwrites an input, or takes over a dead buffer of its shape."""
        if result in self._block_outputs:
            return result
        if step.op in VIEWS:
            return self._buffer_of.get(step.input(0))
        key = size_key(result)
        if key is None:
            return result
        source = step.input(IN_PLACE[step.op]) if step.op in IN_PLACE else None
        if source is not None and (buffer := self._buffer_of.get(source)):
            is_last_read = self._reads_left[buffer] == 1
            if is_last_read and size_key(source) == key:
                return buffer
        return self._dead[key].pop() if self._dead[key] else result
