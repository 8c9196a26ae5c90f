"""Other runtimes: for each, its hazards as data, and a driver that runs a model in it.

Importing this package imports no runtime. The files in `drivers/` run in the worker process only.
"""

from onnx_preflight.errors import InputError
from onnx_preflight.targets.mnn import MNN
from onnx_preflight.targets.must_stay import Reason, frozen_nodes, recognized_nodes
from onnx_preflight.targets.openvino import OPENVINO, why_no_constant_node
from onnx_preflight.targets.ort.buffer_reuse import (
    HIDDEN_DIM,
    SIZE_TYPES,
    hidden_values,
    hidden_zeros,
    misinfers_slices,
    slice_annotations,
    unannotated_values,
)
from onnx_preflight.targets.ort.elementwise import (
    MAX_OPERAND_ELEMENTS,
    ignores_order,
    is_neutral,
    may_be_neutral,
    may_be_normalized,
)
from onnx_preflight.targets.ort.empty_loops import scan_outputs, unstated_rows
from onnx_preflight.targets.ort.float16 import may_round
from onnx_preflight.targets.ort.fusion import fused_by_name, may_gain_minus_one, unfused_residuals
from onnx_preflight.targets.ort.memory_pattern import patternless_branch
from onnx_preflight.targets.ort.misinference import misinferences
from onnx_preflight.targets.ort.quantizers import (
    QUANTIZERS,
    TIED_WEIGHT_WARNING,
    feeds_quantizer,
    inferable_reversal,
    is_changed_in_place,
    is_transposed_in_place,
    shields_weight,
    weight_roles,
)
from onnx_preflight.targets.ort.recognized import is_fused_embedding, spreads_mask
from onnx_preflight.targets.ort_releases import RELEASE_TARGETS
from onnx_preflight.targets.releases import (
    RELEASES,
    STAND_INS,
    Carrier,
    Lowering,
    Release,
    Shortfall,
    Spelling,
    carried_operands,
    find_release,
    install_arguments,
    installed_release,
    is_same_version,
    lowering_for,
    opset_name,
    spelled_for,
    unmet_needs,
    unmet_versions,
)
from onnx_preflight.targets.spotting import may_start_before_the_axis, unnamed_axes
from onnx_preflight.targets.target import Hazard, Target, op_name
from onnx_preflight.targets.tract import TRACT, broadcast_numbers
from onnx_preflight.targets.web import WEB
from onnx_preflight.targets.webgpu import MAX_OPERANDS, WEBGPU, behind_transposes

TARGETS = {target.name: target for target in (OPENVINO, TRACT, MNN, WEB, WEBGPU)}


def target_named(name: str) -> Target:
    target = TARGETS.get(name.lower()) or RELEASE_TARGETS.get(name.lower())
    if target is None:
        oldest, *_, newest = RELEASE_TARGETS
        choices = f"{', '.join(TARGETS)}, and {oldest} to {newest}"
        raise InputError(f"there is no target {name}; choose from {choices}")
    return target


__all__ = [
    "HIDDEN_DIM",
    "MAX_OPERANDS",
    "MAX_OPERAND_ELEMENTS",
    "QUANTIZERS",
    "RELEASES",
    "SIZE_TYPES",
    "STAND_INS",
    "TARGETS",
    "TIED_WEIGHT_WARNING",
    "Carrier",
    "Hazard",
    "Lowering",
    "Reason",
    "Release",
    "Shortfall",
    "Spelling",
    "Target",
    "behind_transposes",
    "broadcast_numbers",
    "carried_operands",
    "feeds_quantizer",
    "find_release",
    "frozen_nodes",
    "fused_by_name",
    "hidden_values",
    "hidden_zeros",
    "ignores_order",
    "inferable_reversal",
    "install_arguments",
    "installed_release",
    "is_changed_in_place",
    "is_fused_embedding",
    "is_neutral",
    "is_same_version",
    "is_transposed_in_place",
    "lowering_for",
    "may_be_neutral",
    "may_be_normalized",
    "may_gain_minus_one",
    "may_round",
    "may_start_before_the_axis",
    "misinferences",
    "misinfers_slices",
    "op_name",
    "opset_name",
    "patternless_branch",
    "recognized_nodes",
    "scan_outputs",
    "shields_weight",
    "slice_annotations",
    "spelled_for",
    "spreads_mask",
    "target_named",
    "unannotated_values",
    "unfused_residuals",
    "unmet_needs",
    "unmet_versions",
    "unnamed_axes",
    "unstated_rows",
    "weight_roles",
    "why_no_constant_node",
]
