"""The memory that a model needs at the upper ends of its ranges."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.checks.findings import MODEL, CheckReport, Finding, Kind, show_sizes
from onnx_preflight.dims import DimSpecs
from onnx_preflight.memory import Plan, Planner, peaks_if_bounded
from onnx_preflight.units import show_bytes

_MOST_ACTIVATIONS = 2 << 30  # more than a phone gives an app, and than a 32-bit index reaches


def check_memory(model: ir.Model, dims: DimSpecs, report: CheckReport) -> None:
    """State the memory if every dim has an upper bound, and warn if it is very large."""
    report.memory = peaks_if_bounded(model, dims)
    if report.memory and report.memory.live_peak_bytes > _MOST_ACTIVATIONS:
        report.warnings.append(_too_large(Planner(model, dims).plan()))


def _too_large(plan: Plan) -> Finding:
    """It names the dims that the peak grows with, the steepest first."""
    growths = sorted(plan.growth, key=lambda growth: -growth.exponent)
    sizes = {growth.dim: plan.sizes[growth.dim] for growth in growths if growth.bytes_per_unit}
    # A dim of 1 has a steep trend, but is not what made the peak large.
    sizes = {name: size for name, size in sizes.items() if size > 1}
    message = f"activations take {show_bytes(plan.live_peak_bytes)}"
    fix = "Export the model for smaller inputs; `onnx-preflight plan` lists the largest tensors."
    if sizes:
        message += f" at the upper bound, {show_sizes(sizes, plan.bounds)}"
        fix = (
            "If the inputs never get that large, give the real bound with --dim. "
            "`onnx-preflight plan --budget SIZE` finds the sizes that fit."
        )
    return Finding(Kind.MEMORY.value, plan.peak_node or MODEL, message, fix, sizes)
