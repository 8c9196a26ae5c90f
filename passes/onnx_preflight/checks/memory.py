"""The warning that a model needs very much memory at the upper ends of its ranges."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from onnx_preflight.checks.findings import (
    MODEL,
    Entry,
    Kind,
    show_sizes,
    warning,
)
from onnx_preflight.dims import DimSpecs
from onnx_preflight.memory import Peaks, Plan, Planner
from onnx_preflight.units import show_bytes

_MOST_ACTIVATIONS = 2 << 30  # more than a phone gives an app, and than a 32-bit index reaches


def memory_warnings(model: ir.Model, dims: DimSpecs, peaks: Peaks | None) -> Iterator[Entry]:
    if peaks and peaks.live_peak_bytes > _MOST_ACTIVATIONS:
        yield _too_large(Planner(model, dims).plan())


def _too_large(plan: Plan) -> Entry:
    """The warning names the dims that the peak grows with, fastest growth first."""
    growths = sorted(plan.growth, key=lambda growth: -growth.exponent)
    sizes = {growth.dim: plan.sizes[growth.dim] for growth in growths if growth.bytes_per_unit}
    # The peak may grow fast with a dim of size 1, but that dim did not make it large.
    sizes = {name: size for name, size in sizes.items() if size > 1}
    message = f"activations take {show_bytes(plan.live_peak_bytes)}"
    fix = "Export the model for smaller inputs; `onnx-preflight plan` lists the largest tensors."
    if sizes:
        message += f" at the upper bound, {show_sizes(sizes, plan.bounds)}"
        fix = (
            "If the inputs never get that large, give the real bound with --dim. "
            "`onnx-preflight plan --budget SIZE` finds the sizes that fit."
        )
    return warning(plan.peak_node or MODEL, Kind.MEMORY, message, fix, sizes)
