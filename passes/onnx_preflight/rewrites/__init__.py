"""The passes, one to a file. What they share is in `support/`."""

from onnx_preflight.rewrites.cleanup.lift_constants import LiftConstantsPass
from onnx_preflight.rewrites.cleanup.merge_weights import MergeWeightsPass
from onnx_preflight.rewrites.cleanup.remove_unused import RemoveUnusedPass
from onnx_preflight.rewrites.cleanup.repair_nodes import RepairNodesPass
from onnx_preflight.rewrites.cleanup.simplify_graph import SimplifyGraphPass
from onnx_preflight.rewrites.cleanup.simplify_shapes import SimplifyShapesPass
from onnx_preflight.rewrites.cleanup.split_sequences import SplitSequencesPass
from onnx_preflight.rewrites.folding.fold_constants import GuardedFoldConstantsPass
from onnx_preflight.rewrites.for_targets import TARGET_PASSES, TargetPass
from onnx_preflight.rewrites.hide_sizes import HideSizesPass
from onnx_preflight.rewrites.lower_versions import LowerVersionsPass
from onnx_preflight.rewrites.slice_sentinels import ReplaceSliceSentinelsPass
from onnx_preflight.rewrites.specializing.freeze_defaults import FreezeDefaultsPass
from onnx_preflight.rewrites.specializing.outputs.hoist_slices import HoistSlicesPass
from onnx_preflight.rewrites.specializing.outputs.keep_outputs import KeepOutputsPass
from onnx_preflight.rewrites.specializing.pin_dims import PinDimsPass
from onnx_preflight.rewrites.specializing.set_inputs import SetInputsPass
from onnx_preflight.rewrites.specializing.strip import StripPass
from onnx_preflight.rewrites.support import (
    MAX_ROUNDS,
    PassContext,
    RewritePass,
    grouped_operands,
    run_passes,
)
from onnx_preflight.rewrites.value_info.repair_shapes import RepairShapesPass
from onnx_preflight.rewrites.weights.lazy_weights import LazyWeightsPass
from onnx_preflight.rewrites.weights.precast_weights import PrecastWeightsPass

__all__ = [
    "MAX_ROUNDS",
    "TARGET_PASSES",
    "FreezeDefaultsPass",
    "GuardedFoldConstantsPass",
    "HideSizesPass",
    "HoistSlicesPass",
    "KeepOutputsPass",
    "LazyWeightsPass",
    "LiftConstantsPass",
    "LowerVersionsPass",
    "MergeWeightsPass",
    "PassContext",
    "PinDimsPass",
    "PrecastWeightsPass",
    "RemoveUnusedPass",
    "RepairNodesPass",
    "RepairShapesPass",
    "ReplaceSliceSentinelsPass",
    "RewritePass",
    "SetInputsPass",
    "SimplifyGraphPass",
    "SimplifyShapesPass",
    "SplitSequencesPass",
    "StripPass",
    "TargetPass",
    "grouped_operands",
    "run_passes",
]
