"""MNN, on the CPU."""

from __future__ import annotations

from onnx_preflight.analysis import Int, SliceBound, at_least
from onnx_preflight.targets import spotting
from onnx_preflight.targets.target import DRIVERS, Hazard, Target, needs_module


def _may_stride_from_past_the_end(bound: SliceBound, dim: Int) -> bool:
    return at_least(bound.step, 2) and at_least(bound.start, 2) and not at_least(dim, bound.start)


_HAZARDS = (
    Hazard(
        name="cropping-pad",
        ops=("Pad",),
        spot=spotting.crops,
        message="MNN silently gives wrong values for a Pad with a negative amount",
        rewrite="pad-then-slice",
    ),
    Hazard(
        name="maybe-cropping-pad",
        ops=("Pad",),
        spot=spotting.may_crop,
        message="at sizes where an amount of this Pad is negative, MNN is wrong or crashes",
        certain=False,
        rewrite="pad-then-slice",
    ),
    Hazard(
        name="stride-past-the-end",
        ops=("Slice",),
        spot=spotting.on_some_axis(_may_stride_from_past_the_end),
        message="where a strided Slice starts past the end of its axis, MNN gives one element",
        certain=False,
        rewrite="slice-as-gather",
    ),
)

MNN = Target(
    name="mnn",
    title="MNN",
    hazards=_HAZARDS,
    driver=DRIVERS / "mnn.py",
    missing=needs_module("MNN", extra="mnn"),
    int32=True,
    single_file=True,
    precision=1e-2,  # its Exp, Sigmoid and Tanh are short polynomials
)
