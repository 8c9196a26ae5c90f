"""One model, prepared once and then asked about many sizes."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

import onnx_ir as ir

from onnx_preflight.analysis import MAX_DIM, Analysis, evaluate, symbols_of
from onnx_preflight.dims import DimRange
from onnx_preflight.graph import label
from onnx_preflight.memory.branch_limits import BranchLimits, failing_branches
from onnx_preflight.memory.dim_bounds import equal_dim, follows_other_dims, simplified
from onnx_preflight.memory.lifetimes import Timeline
from onnx_preflight.memory.offsets import Request, assign_offsets
from onnx_preflight.memory.ort import OrtMemory, Session, note_known_shapes
from onnx_preflight.memory.program import Tensor, build_program
from onnx_preflight.memory.report import Growth, LiveTensor, Peaks, Plan
from onnx_preflight.memory.tensor_sizes import TensorSizes, Unbounded
from onnx_preflight.sizes import Direction, find_sizes, largest_within

_LARGEST_TENSORS = 5
_SOURCES = 16  # unbounded names whose node is looked up
_LEADING_DIMS = 8  # each costs a few more passes over the model


class Estimator:
    def __init__(self, model: ir.Model, facts: Analysis, bounds: Mapping[str, DimRange]) -> None:
        self.facts, self._bounds = facts, dict(bounds)
        program = build_program(model, facts)
        self._tensors = list(program.tensors())
        self._timeline = Timeline(program)  # before the session rewrites the program
        note_known_shapes(program, facts, folds=True)
        self._session = Session(program)
        self._branches = BranchLimits(facts)

    def at(
        self, dims: Mapping[str, int], floors: Mapping[str, int], varied: Collection[str] = ()
    ) -> TensorSizes:
        """These sizes, or the nearest below that run, lowering only the dims in `floors`.

        Every branch must accept the size of a `varied` dim, if it can.
        """
        wanted = dict(dims)
        for name, dim in self.facts.input_dims.items():
            _, most = self.facts.range(dim)
            if name in floors and most is not None and floors[name] <= most < wanted[name]:
                wanted[name] = most
        free = {n: self._sizes_up_to(n, floor, wanted[n]) for n, floor in floors.items()}
        wanted |= {name: sizes[-1] for name, sizes in free.items()}
        derived = {
            name: dim
            for name, dim in self.facts.input_dims.items()
            if name not in wanted and all(symbol.name in wanted for symbol in symbols_of([dim]))
        }
        for name, dim in derived.items():  # they go down with the dims that they follow from
            wanted[name] = evaluate(dim, wanted)
            high = self._bounds.get(name, DimRange()).high
            free[name] = range(MAX_DIM + 1 if high is None else high + 1)
        always = self.facts.requirements
        in_branches = self._branches.on({*varied, *self._branches.private_dims})
        lowered = find_sizes([*always, *in_branches], wanted, free, Direction.DOWN)
        if lowered is None and in_branches:
            lowered = find_sizes(always, wanted, free, Direction.DOWN)
        sizes = lowered or wanted
        return TensorSizes(self.facts, sizes | {n: evaluate(x, sizes) for n, x in derived.items()})

    def ort_memory(self, sizes: TensorSizes) -> OrtMemory:
        return self._session.memory(sizes)

    def shapes(self, sizes: TensorSizes) -> dict[ir.Value, tuple[int, ...]]:
        """Of the values whose rank is known."""
        found = {tensor.value: sizes.shape(tensor) for tensor in self._tensors}
        return {value: shape for value, shape in found.items() if shape is not None}

    def _sizes_up_to(self, name: str, floor: int, size: int) -> range:
        sizes = range(min(floor, size), size + 1)
        return self._bounds.get(name, DimRange()).on_steps(sizes) or sizes

    def peaks(self, sizes: TensorSizes) -> Peaks:
        live_peak = max(self._timeline.curve(self._timeline.buffer_bytes(sizes)))
        ort_peak = self._session.memory(sizes).peak_bytes
        is_complete = not sizes.unbounded and not self._session.unmodelled_ops(sizes)
        return Peaks(live_peak, ort_peak, sizes.dims, is_complete)

    def report(self, sizes: TensorSizes) -> Plan:
        buffers = self._timeline.buffer_bytes(sizes)
        curve = self._timeline.curve(buffers)
        live_peak = max(curve)
        position = curve.index(live_peak)
        alive = [buffer for buffer in buffers if buffer.first <= position <= buffer.last]
        largest = sorted(alive, key=lambda buffer: -buffers[buffer])[:_LARGEST_TENSORS]
        layout = assign_offsets([Request(b.first, b.last, size) for b, size in buffers.items()])
        ort = self._session.memory(sizes)
        growth = (self._growth(name, sizes, live_peak) for name in self.leading_dims(sizes))
        nodes = self._timeline.nodes
        return Plan(
            live_peak_bytes=live_peak,
            arena_bytes=layout.arena_bytes,
            ort_peak_bytes=ort.peak_bytes,
            unbounded=list(sizes.unbounded),
            opaque=[name for name, kind in sizes.unbounded.items() if kind is Unbounded.BYTES],
            sizes=sizes.dims,
            bounds=self._bounds,
            ort=ort,
            peak_node=label(nodes[position]) if nodes else None,
            peak_tensors=[_live_tensor(b.tensor, buffers[b], sizes, self._bounds) for b in largest],
            growth=[found for found in growth if found],
            curve=curve,
            unmodelled_ops=self._session.unmodelled_ops(sizes),
            failing_branches=failing_branches(sizes.concrete) if self._branches.exist else [],
            sources={name: _source_of(name, sizes) for name in list(sizes.unbounded)[:_SOURCES]},
        )

    def leading_dims(self, sizes: TensorSizes) -> list[str]:
        """The largest of the dims that have a bound."""
        names = [name for name in sizes.dims if name in self._bounds]
        return sorted(names, key=lambda name: -sizes.dims[name])[:_LEADING_DIMS]

    def smallest(self, name: str, dims: Mapping[str, int], low: int, high: int) -> TensorSizes:
        """The sizes with one dim about as small as the model accepts."""
        least, _ = self.facts.range(self.facts.input_dims.get(name, 0))
        allowed = self._bounds.get(name, DimRange()).on_steps(range(max(low, least), high + 1))
        low = allowed[0] if allowed else high
        doubling = {min(low * 2**power, high) for power in range(MAX_DIM.bit_length())}
        for size in sorted(doubling):
            sizes = self._resized(dims, name, size, floor=low)
            if not sizes.failure():
                return sizes
        return self._resized(dims, name, low, floor=low)

    def largest(
        self,
        name: str,
        dims: Mapping[str, int],
        budget: int,
        low: int,
        high: int,
        followers: Mapping[str, int] | None = None,
    ) -> TensorSizes | None:
        """The sizes with one dim as large as the budget and the model allow.

        Args:
            followers: Dims that the model holds down to this one, each with its floor.
        """
        lowest = self.at({**dims, name: low}, followers).dims if followers else dims
        low = self.smallest(name, lowest, low, high).dims[name]
        verdicts: dict[int, bool] = {}  # many sizes are lowered to the same one that runs

        def fits(size: int) -> bool:
            trial = self._resized(dims, name, size, low, followers)
            lowered = trial.dims[name]
            if lowered not in verdicts:
                is_within = self._session.memory(trial).peak_bytes <= budget
                verdicts[lowered] = is_within and not trial.unbounded and not trial.failure()
            return verdicts[lowered]

        found = largest_within(fits, low, high)
        return None if found is None else self._resized(dims, name, found, low, followers)

    def _resized(
        self,
        dims: Mapping[str, int],
        name: str,
        size: int,
        floor: int,
        followers: Mapping[str, int] | None = None,
    ) -> TensorSizes:
        """With one dim changed, and with it the dims that the model ties to it."""
        independent = {n: s for n, s in dims.items() if not follows_other_dims(self.facts, n)}
        changed = (equal_dim(self.facts, name) or name, name)
        wanted = independent | dict.fromkeys(changed, size)
        return self.at(wanted, {**(followers or {}), **dict.fromkeys(changed, floor)}, changed)

    def _growth(self, name: str, sizes: TensorSizes, live_peak: int) -> Growth | None:
        """The trend towards half the size, or else towards double, if the model runs there."""
        size = sizes.dims[name]
        for wanted in (size // 2, size * 2):
            if not wanted:
                continue
            other = self._resized(sizes.dims, name, wanted, floor=1)
            other_size = other.dims[name]
            if other_size == size or other.failure():
                continue
            other_peak = max(self._timeline.curve(self._timeline.buffer_bytes(other)))
            if (other_peak - live_peak) * (other_size - size) < 0:
                continue  # other nodes run there, so it shows no trend
            exponent = 0.0
            if other_peak and live_peak:
                exponent = math.log(other_peak / live_peak, other_size / size)
            return Growth(
                dim=name,
                other_size=other_size,
                exponent=round(exponent, 2) + 0.0,  # adding 0.0 turns -0.0 into 0.0
                bytes_per_unit=(other_peak - live_peak) / (other_size - size) + 0.0,
                ort_peak_bytes=self._session.memory(other).peak_bytes,
            )
        return None


def _source_of(name: str, sizes: TensorSizes) -> str:
    """Where a size that needs a bound first shows."""
    for visit in sizes.concrete.visits:
        node = visit.node
        for value in node.outputs:
            for axis, dim in enumerate(sizes.concrete[value].dims or ()):
                if any(symbol.name == name for symbol in symbols_of([dim])):
                    return f"axis {axis} of the result of {node.op_type} {label(node)}"
            if value.name == name:
                return f"the result of {node.op_type} {label(node)}"
    return name


def _live_tensor(
    tensor: Tensor, size: int, sizes: TensorSizes, bounds: Mapping[str, DimRange]
) -> LiveTensor:
    dims = (str(simplified(dim, bounds, sizes.dims)) for dim in tensor.dims)
    expression = "?" if tensor.fact.dims is None else f"[{', '.join(dims)}]"
    dtype = tensor.fact.container or (tensor.dtype.name.lower() if tensor.dtype else "?")
    return LiveTensor(tensor.name, size, dtype, sizes.shape(tensor), expression)
