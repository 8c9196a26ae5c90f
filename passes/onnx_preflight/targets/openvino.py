"""OpenVINO, on the CPU."""

from onnx_preflight.targets.target import DRIVERS, Target, needs_module

OPENVINO = Target(
    name="openvino",
    title="OpenVINO",
    hazards=(),
    driver=DRIVERS / "openvino.py",
    missing=needs_module("openvino", extra="openvino"),
    int32=True,
)
