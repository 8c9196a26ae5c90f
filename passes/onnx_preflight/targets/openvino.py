"""OpenVINO, on the CPU."""

from __future__ import annotations

from onnx_preflight.analysis import Int, SliceBound
from onnx_preflight.targets import spotting
from onnx_preflight.targets.target import DRIVERS, Hazard, Target, needs_module


def _reverses_to_a_computed_end(bound: SliceBound, dim: Int) -> bool:
    return bound.backward and not isinstance(bound.end, int) and not isinstance(dim, int)


_HAZARDS = (
    Hazard(
        name="computed-reversal",
        ops=("Slice",),
        spot=spotting.on_some_axis(_reverses_to_a_computed_end),
        message="OpenVINO may silently give nothing for a reversal whose end comes from a dim",
        certain=False,
        rewrite="slice-as-gather",
    ),
)

OPENVINO = Target(
    name="openvino",
    title="OpenVINO",
    hazards=_HAZARDS,
    driver=DRIVERS / "openvino.py",
    missing=needs_module("openvino", extra="openvino"),
    int32=True,
)
