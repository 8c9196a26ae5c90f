"""The order of the steps, and which buffer each result goes to."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from onnx_preflight.analysis import Origin, Symbol
from onnx_preflight.dims import real_name
from onnx_preflight.memory.ort.kernels import IN_PLACE
from onnx_preflight.memory.program import VIEWS, Block, Step, Tensor

# Shape inference gives up on these unless the operands from this index on are constant.
_SIZED_BY = {"ConstantOfShape": 0, "Range": 0} | dict.fromkeys(
    ("Expand", "Pad", "Reshape", "Resize", "Slice", "Split", "Tile", "TopK"), 1
)


class Slot(NamedTuple):
    """A step with the buffers taken before it runs and returned after, by their first tensors."""

    step: Step
    taken: list[Tensor]
    returned: list[Tensor]


class Shapes:
    """The shapes that the runtime knows at load. It has numbers and names, but no arithmetic."""

    def __init__(self) -> None:
        self._known: dict[Tensor, Hashable] = {}

    def note(self, tensor: Tensor, step: Step | None) -> None:
        stored, dims = tensor.value.shape, tensor.fact.dims
        if stored is not None and tensor.block == 1:
            named = tuple(d if isinstance(d, int) and d >= 0 else real_name(d) for d in stored)
            if None not in named:
                self._known[tensor] = named
                return
        if step is None or dims is None or not all(map(self._knows, step.reads)):
            return
        operands = step.inputs[_SIZED_BY.get(step.op, len(step.inputs)) :]
        if not all(t is None or t.constant for t in operands):
            return
        windowed = "Conv" in step.op or step.op in ("MaxPool", "AveragePool", "Pad", "Resize")
        named = tuple(
            dim if isinstance(dim, int) else _name(dim) if axis < 2 or not windowed else None
            for axis, dim in enumerate(dims)
        )
        if None not in named:
            self._known[tensor] = named

    def key(self, tensor: Tensor) -> Hashable:
        """Equal for tensors that are known to be the same size, and None if there is no telling."""
        if tensor not in self._known or tensor.dtype is None or tensor.dtype.is_string():
            return None
        return tensor.dtype.bitwidth, self._known[tensor]

    def _knows(self, tensor: Tensor) -> bool:
        return tensor.constant or tensor in self._known


def _name(dim: object) -> str | None:
    named = isinstance(dim, Symbol) and dim.origin is Origin.INPUT and ":" not in dim.name
    return str(dim) if named else None


def execution_order(block: Block) -> list[Step]:
    """Depth first from the last leaf, through the newest producer first."""
    producer = {tensor: step for step in block.steps for tensor in step.outputs}
    before = {s: {producer[t] for t in s.reads if t in producer} for s in block.steps}
    leaves = set(block.steps).difference(*before.values())
    pending = [(step, False) for step in sorted(leaves, key=lambda step: step.index)]
    order, seen = [], set()
    while pending:
        step, ready = pending.pop()
        if ready:
            order.append(step)
        elif step not in seen:
            seen.add(step)
            pending.append((step, True))
            pending += [(s, False) for s in sorted(before[step] - seen, key=lambda s: s.index)]
    return order


def assign_buffers(block: Block, order: Sequence[Step], shapes: Shapes) -> list[Slot]:
    """A result is a view, overwrites an input, or takes over a dead buffer of the same shape.

    A buffer that is to be taken over stays allocated in between.
    """
    uses = Counter([*block.outputs, *(t for step in order for t in step.reads)])
    results = set(block.outputs)
    home: dict[Tensor | None, Tensor] = {}  # only for memory that this block allocates
    left: Counter[Tensor] = Counter()
    dead: defaultdict[Hashable, list[Tensor]] = defaultdict(list)
    last: dict[Tensor, Slot] = {}
    slots = []
    for tensor in block.inputs:
        shapes.note(tensor, None)
    for step in order:
        slots.append(slot := Slot(step, [], []))
        for tensor in step.outputs:
            shapes.note(tensor, step)
            key, buffer = shapes.key(tensor), tensor
            source = step.input(IN_PLACE.get(step.op, 0))
            if tensor in results:
                pass
            elif step.op in VIEWS:
                if source not in home:
                    continue
                buffer = home[source]
            elif key is not None:
                spent = step.op in IN_PLACE and source in home and left[home[source]] == 1
                if spent and source is not None and shapes.key(source) == key:
                    buffer = home[source]
                elif dead[key]:
                    buffer = dead[key].pop()
            home[tensor] = buffer
            left[buffer] += uses[tensor]
            if buffer is tensor:
                slot.taken.append(tensor)
        for tensor in step.reads:
            if tensor in home:
                left[home[tensor]] -= 1
                last[home[tensor]] = slot
                if not left[home[tensor]]:
                    dead[shapes.key(home[tensor])].append(home[tensor])
    for buffer, slot in last.items():
        if not left[buffer]:
            slot.returned.append(buffer)
    return slots
