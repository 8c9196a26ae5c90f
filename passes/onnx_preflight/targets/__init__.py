"""Other runtimes: for each, its hazards as data, and a driver that runs a model in it.

Importing this package imports no runtime. The files in `drivers/` run in the worker process only.
"""

from onnx_preflight.errors import InputError
from onnx_preflight.targets.mnn import MNN
from onnx_preflight.targets.must_stay import Reason, frozen_nodes, recognized_nodes
from onnx_preflight.targets.openvino import OPENVINO
from onnx_preflight.targets.ort import (
    HIDDEN_DIM,
    feeds_quantizer,
    fused_by_name,
    hidden_values,
    hidden_zeros,
    is_changed_in_place,
    is_fused_embedding,
    is_transposed_in_place,
    may_round,
    misinferences,
    misinfers_slices,
    scan_outputs,
    shields_weight,
    slice_annotations,
    spreads_mask,
    unannotated_values,
    unfused_residuals,
    unstated_rows,
    weight_roles,
)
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
    "HIDDEN_DIM",
    "MAX_OPERANDS",
    "TARGETS",
    "Hazard",
    "Reason",
    "Target",
    "feeds_quantizer",
    "frozen_nodes",
    "fused_by_name",
    "hidden_values",
    "hidden_zeros",
    "is_changed_in_place",
    "is_fused_embedding",
    "is_transposed_in_place",
    "may_round",
    "may_start_before_the_axis",
    "misinferences",
    "misinfers_slices",
    "recognized_nodes",
    "scan_outputs",
    "shields_weight",
    "slice_annotations",
    "spreads_mask",
    "target_named",
    "unannotated_values",
    "unfused_residuals",
    "unnamed_axes",
    "unstated_rows",
    "weight_roles",
]
