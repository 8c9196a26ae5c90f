"""The result of `plan`."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from onnx_preflight.dims import DimRange, with_labels
from onnx_preflight.memory.ort import OrtMemory


@dataclass(frozen=True)
class LiveTensor:
    """A tensor that is alive at the peak. `expression` is its shape in terms of the dims."""

    name: str
    bytes: int
    dtype: str
    shape: tuple[int, ...] | None
    expression: str


@dataclass(frozen=True)
class Growth:
    """How the live peak follows one dim, between its planned size and `other_size`.

    Attributes:
        exponent: 1 where memory is proportional to the dim, 2 where to its square.
        bytes_per_unit: What one more costs, on average.
        ort_peak_bytes: The estimate at `other_size`.
    """

    dim: str
    other_size: int
    exponent: float
    bytes_per_unit: float
    ort_peak_bytes: int


@dataclass(frozen=True)
class Peaks:
    """The two main figures of a `Plan`, which take less time to work out.

    Attributes:
        at: The `sizes` as text.
        complete: False if a size or an op has no bound, which makes the figures lower limits.
    """

    live_peak_bytes: int
    ort_peak_bytes: int
    sizes: dict[str, int]
    complete: bool
    at: str = ""


@dataclass(frozen=True)
class Plan:
    """The memory that a model needs at `sizes`. With anything `unbounded`, these are lower limits.

    Attributes:
        live_peak_bytes: The most activation memory alive at once, in the model's node order.
        arena_bytes: The one buffer that holds all activations at fixed offsets.
        ort_peak_bytes: The estimated peak RSS of ONNX Runtime above the bare process.
        unbounded: The names that need a bound in `dims`.
        opaque: Those of `unbounded` whose rank or type is unknown. Their bound is in bytes.
        fit: The largest size within the budget: of the dim asked for, or else, when over budget,
            of each dim that is enough to lower on its own.
        bounds: The ranges given. `sizes` is below one where the model rejects its upper end.
        curve: The live bytes at each node.
        measure_error: Why there is no `measured_bytes`, although it was asked for.
        unmodelled_ops: The ops whose scratch memory is unknown. Only a measurement includes it.
        failing_branches: Why a branch cannot run at `sizes`, for each that is thus left out.
        sources: The node that each of the first `unbounded` names comes from.
        labels: The `input:axis` that reports use for each dim whose name an exporter made up.
    """

    live_peak_bytes: int
    arena_bytes: int
    ort_peak_bytes: int
    unbounded: list[str]
    opaque: list[str]
    sizes: dict[str, int]
    bounds: dict[str, DimRange]
    ort: OrtMemory
    peak_node: str | None
    peak_tensors: list[LiveTensor]
    growth: list[Growth]
    curve: list[int] = field(repr=False)
    fit: dict[str, int] = field(default_factory=dict)
    budget_bytes: int | None = None
    measured_bytes: int | None = None
    measure_error: str | None = None
    unmodelled_ops: list[str] = field(default_factory=list)
    failing_branches: list[str] = field(default_factory=list)
    sources: dict[str, str] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)

    @property
    def peak_bytes(self) -> int:
        """What the budget is held against: the measurement if there is one, else the estimate."""
        return self.ort_peak_bytes if self.measured_bytes is None else self.measured_bytes

    @property
    def within_budget(self) -> bool | None:
        """None without a budget. Never true for a lower limit, or if measuring failed."""
        if self.budget_bytes is None:
            return None
        is_lower_limit = self.unbounded or (self.unmodelled_ops and self.measured_bytes is None)
        if is_lower_limit or self.measure_error is not None:
            return False
        return self.peak_bytes <= self.budget_bytes

    def label(self, dim: str) -> str:
        """What a report calls a dim."""
        return with_labels(dim, self.labels)

    def show(self, dim: str, size: int) -> str:
        """A size of a dim, also as a duration if the dim was given a rate."""
        return self.bounds.get(dim, DimRange()).show(size)

    def to_json(self) -> dict[str, Any]:
        record = dataclasses.asdict(dataclasses.replace(self, curve=[]))
        del record["curve"]
        for tensor in record["peak_tensors"]:
            tensor["shape"] = None if tensor["shape"] is None else list(tensor["shape"])
        return record | {"within_budget": self.within_budget}
