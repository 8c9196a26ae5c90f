"""MNN, on the CPU."""

from onnx_preflight.targets.target import DRIVERS, Target, needs_module

MNN = Target(
    name="mnn",
    title="MNN",
    hazards=(),
    driver=DRIVERS / "mnn.py",
    missing=needs_module("MNN", extra="mnn"),
    int32=True,
    single_file=True,
)
