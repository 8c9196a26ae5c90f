"""One model, prepared once and then asked about many sizes."""

from __future__ import annotations

import math
from collections.abc import Mapping

import onnx_ir as ir

from onnx_preflight.analysis import MAX_DIM, Analysis, Direction, evaluate, find_sizes, symbols_of
from onnx_preflight.dims import DimRange
from onnx_preflight.graph import label
from onnx_preflight.memory.bisection import largest_within
from onnx_preflight.memory.lifetimes import Timeline
from onnx_preflight.memory.offsets import Request, assign_offsets
from onnx_preflight.memory.ort import Session
from onnx_preflight.memory.program import Tensor, build_program
from onnx_preflight.memory.report import Growth, LiveTensor, Plan
from onnx_preflight.memory.sizing import Sizes

_LARGEST_TENSORS = 5
_LEADING_DIMS = 8  # each costs a few more passes over the model


class Estimator:
    def __init__(self, model: ir.Model, facts: Analysis, bounds: Mapping[str, DimRange]) -> None:
        self._facts, self._bounds = facts, dict(bounds)
        program = build_program(model, facts)
        self._timeline = Timeline(program)
        self._session = Session(program)

    def at(self, sizes: Mapping[str, int], floors: Mapping[str, int]) -> Sizes:
        """These sizes, or the nearest below that run, lowering only the dims in `floors`."""
        wanted = dict(sizes)
        for name, dim in self._facts.input_dims.items():
            most = self._facts.range(dim)[1]
            if name in floors and most is not None and floors[name] <= most < wanted[name]:
                wanted[name] = most
        wanted = self._completed(wanted)
        free = {
            name: range(min(low, wanted[name]), wanted[name] + 1) for name, low in floors.items()
        }
        lowered = find_sizes(self._facts.requirements, wanted, free, Direction.DOWN)
        return Sizes(self._facts, lowered or wanted)

    def report(self, sizes: Sizes) -> Plan:
        buffers = self._timeline.sized(sizes)
        curve = self._timeline.curve(buffers)
        peak, nodes = curve.index(max(curve)), self._timeline.nodes
        alive = [(size, b.tensor) for b, size in buffers if b.first <= peak <= b.last]
        alive.sort(key=lambda pair: -pair[0])
        ort = self._session.memory(sizes)
        growth = (self._growth(name, sizes, curve[peak]) for name in self.leading_dims(sizes))
        return Plan(
            live_peak_bytes=curve[peak],
            arena_bytes=assign_offsets([Request(b.first, b.last, size) for b, size in buffers])[1],
            ort_peak_bytes=ort.peak_bytes,
            unbounded=list(sizes.unbounded),
            opaque=[name for name, kind in sizes.unbounded.items() if kind == "bytes"],
            sizes=sizes.sizes,
            bounds=self._bounds,
            ort=ort,
            peak_node=label(nodes[peak]) if nodes else None,
            peak_tensors=[_described(t, size, sizes) for size, t in alive[:_LARGEST_TENSORS]],
            growth=[found for found in growth if found],
            curve=curve,
        )

    def leading_dims(self, sizes: Sizes) -> list[str]:
        """The largest of the dims that have a bound."""
        names = [name for name in sizes.sizes if name in self._bounds]
        return sorted(names, key=lambda name: -sizes.sizes[name])[:_LEADING_DIMS]

    def smallest(self, name: str, sizes: Mapping[str, int], low: int, high: int) -> Sizes:
        """The sizes with one dim about as small as the model accepts."""
        least = self._facts.range(self._facts.input_dims.get(name, 0))[0]
        low = min(max(low, least), high)
        tries = sorted({min(low << doublings, high) for doublings in range(MAX_DIM.bit_length())})
        found = (self._with(name, size, sizes, low) for size in tries)
        return next((s for s in found if not s.failure()), self._with(name, low, sizes, low))

    def largest(
        self, name: str, sizes: Mapping[str, int], budget: int, low: int, high: int
    ) -> Sizes | None:
        """The sizes with one dim as large as the budget and the model allow."""
        low = self.smallest(name, sizes, low, high).sizes[name]
        verdicts: dict[int, bool] = {}

        def fits(size: int) -> bool:
            trial = self._with(name, size, sizes, low)
            if trial.sizes[name] not in verdicts:
                within = self._session.memory(trial).peak_bytes <= budget
                verdicts[trial.sizes[name]] = within and not trial.unbounded and not trial.failure()
            return verdicts[trial.sizes[name]]

        found = largest_within(fits, low, high)
        return None if found is None else self._with(name, found, sizes, low)

    def _with(self, name: str, size: int, sizes: Mapping[str, int], floor: int) -> Sizes:
        # A dim that the model ties to others follows them, and those others follow it.
        tied = self._facts.input_dims
        free = {n: s for n, s in sizes.items() if n not in tied or not is_tied(n, tied[n])}
        alike = {str(tied[name]): size} if str(tied.get(name)) in tied else {}
        return self.at(free | alike | {name: size}, dict.fromkeys((name, *alike), floor))

    def _completed(self, sizes: dict[str, int]) -> dict[str, int]:
        """With the dims that follow from the others."""
        for name, dim in self._facts.input_dims.items():
            if name not in sizes and all(s.name in sizes for s in symbols_of([dim])):
                sizes[name] = evaluate(dim, sizes)
        return sizes

    def _growth(self, name: str, sizes: Sizes, live: int) -> Growth | None:
        size = sizes.sizes[name]
        for wanted in (size // 2, size * 2):
            other = self._with(name, wanted, sizes.sizes, 1) if wanted else sizes
            if other.sizes[name] == size or other.failure():
                continue
            there, ratio = (
                max(self._timeline.curve(self._timeline.sized(other))),
                other.sizes[name] / size,
            )
            exponent = math.log(there / live, ratio) if there and live else 0.0
            slope = (there - live) / (other.sizes[name] - size)
            estimate = self._session.memory(other).peak_bytes
            return Growth(name, other.sizes[name], round(exponent, 2) + 0.0, slope + 0.0, estimate)
        return None


def is_tied(name: str, dim: object) -> bool:
    """Whether the model only runs with an input dim at a size that follows from other dims."""
    return all(symbol.name != name for symbol in symbols_of([dim]))


def _described(tensor: Tensor, size: int, sizes: Sizes) -> LiveTensor:
    dims = tensor.fact.dims
    expression = "?" if dims is None else f"[{', '.join(map(str, dims))}]"
    dtype = tensor.fact.container or (tensor.dtype.name.lower() if tensor.dtype else "?")
    return LiveTensor(tensor.name, size, dtype, sizes.shape(tensor), expression)
