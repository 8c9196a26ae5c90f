"""tract, on the CPU."""

from onnx_preflight.targets.spotting import has_rank_2_signal
from onnx_preflight.targets.target import DRIVERS, Hazard, Target, needs_module

_HAZARDS = (
    Hazard(
        name="stft-rank",
        ops=("STFT",),
        spot=has_rank_2_signal,
        message="tract refuses an STFT whose signal has rank 2; the spec asks for rank 3",
        rewrite="stft-rank",
    ),
)

TRACT = Target(
    name="tract",
    title="tract",
    hazards=_HAZARDS,
    driver=DRIVERS / "tract.py",
    missing=needs_module("tract", extra="tract"),
)
