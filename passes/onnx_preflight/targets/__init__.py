"""Other runtimes: for each, its hazards as data, and a driver that runs a model in it.

Importing this package imports no runtime. The files in `drivers/` run in the worker process only.
"""

from onnx_preflight.errors import InputError
from onnx_preflight.targets.mnn import MNN
from onnx_preflight.targets.openvino import OPENVINO
from onnx_preflight.targets.spotting import may_start_before_the_axis, unnamed_axes
from onnx_preflight.targets.target import Hazard, Target
from onnx_preflight.targets.tract import TRACT
from onnx_preflight.targets.web import WEB
from onnx_preflight.targets.webgpu import MAX_OPERANDS, WEBGPU

TARGETS = {target.name: target for target in (OPENVINO, TRACT, MNN, WEB, WEBGPU)}


def target_named(name: str) -> Target:
    if name.lower() not in TARGETS:
        raise InputError(f"there is no target {name}; choose from {', '.join(TARGETS)}")
    return TARGETS[name.lower()]


__all__ = [
    "MAX_OPERANDS",
    "TARGETS",
    "Hazard",
    "Target",
    "may_start_before_the_axis",
    "target_named",
    "unnamed_axes",
]
