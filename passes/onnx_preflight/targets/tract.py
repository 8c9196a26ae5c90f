"""tract, on the CPU, with dynamic dims left symbolic."""

from __future__ import annotations

from onnx_preflight.analysis import Call, Int, SliceBound, at_least
from onnx_preflight.targets import spotting
from onnx_preflight.targets.target import DRIVERS, Hazard, Target, needs_module

_PIN = "Pin the dims with --dim."


def _has_step_on_dynamic_axis(bound: SliceBound, dim: Int) -> bool:
    return bound.step != 1 and not isinstance(dim, int)


def _may_pass_the_axis(bound: SliceBound, dim: Int) -> bool:
    reaches = [abs(x) for x in (bound.start, bound.end) if isinstance(x, int)]
    return not isinstance(dim, int) and any(
        1 < x < 2**31 - 1 and not at_least(dim, x) for x in reaches
    )


def _pads_by_varying_amounts(call: Call) -> bool:
    return not all(isinstance(amount, int) for amount in call.sizes(1, "pads"))


def _reads_unnamed_dims(call: Call) -> bool:
    return any(spotting.unnamed_axes(value) for value in call.node.inputs if value is not None)


_HAZARDS = (
    Hazard(
        name="unnamed-dims",
        spot=_reads_unnamed_dims,
        message="tract refuses the input that it reads, since a dynamic dim of it has no name",
        rewrite="port-dims",
    ),
    Hazard(
        name="stft-rank",
        ops=("STFT",),
        spot=spotting.has_rank_2_signal,
        message="tract refuses an STFT whose signal has rank 2; the spec asks for rank 3",
        rewrite="stft-rank",
    ),
    Hazard(
        name="cropping-pad",
        ops=("Pad",),
        spot=spotting.crops,
        message="tract crashes on a Pad with a negative amount",
        rewrite="pad-then-slice",
    ),
    Hazard(
        name="varying-pad",
        ops=("Pad",),
        spot=_pads_by_varying_amounts,
        message="tract refuses a Pad whose amounts depend on a dim",
        rewrite="pad-then-slice",
        fix="Where that leaves it, pin the dims with --dim.",
    ),
    Hazard(
        name="stepped-slice",
        ops=("Slice",),
        spot=spotting.on_some_axis(_has_step_on_dynamic_axis),
        message="tract refuses most Slices that reverse or stride a dynamic axis",
        certain=False,
        rewrite="slice-as-gather",
    ),
    Hazard(
        name="unclamped-slice",
        ops=("Slice",),
        spot=spotting.on_some_axis(_may_pass_the_axis),
        message="tract fails where the axis is shorter than a bound, instead of clamping it",
        certain=False,
        fix="Keep the inputs that long, and say so with --dim.",
    ),
)

TRACT = Target(
    name="tract",
    title="tract",
    hazards=_HAZARDS,
    driver=DRIVERS / "tract.py",
    missing=needs_module("tract", extra="tract"),
)
