"""The passes, one to a file. What they share is in `support/`."""

from onnx_preflight.rewrites.cleanup import (
    LiftConstantsPass,
    MergeWeightsPass,
    RemoveUnusedPass,
    SimplifyGraphPass,
    SimplifyShapesPass,
)
from onnx_preflight.rewrites.folding import GuardedFoldConstantsPass
from onnx_preflight.rewrites.for_targets import TARGET_PASSES, TargetPass
from onnx_preflight.rewrites.hide_sizes import HideSizesPass
from onnx_preflight.rewrites.slice_sentinels import ReplaceSliceSentinelsPass
from onnx_preflight.rewrites.specializing import (
    FreezeDefaultsPass,
    KeepOutputsPass,
    PinDimsPass,
    SetInputsPass,
    StripPass,
)
from onnx_preflight.rewrites.support import MAX_ROUNDS, PassContext, RewritePass, run_passes
from onnx_preflight.rewrites.value_info import RepairShapesPass
from onnx_preflight.rewrites.weights import LazyWeightsPass, PrecastWeightsPass

__all__ = [
    "MAX_ROUNDS",
    "TARGET_PASSES",
    "FreezeDefaultsPass",
    "GuardedFoldConstantsPass",
    "HideSizesPass",
    "KeepOutputsPass",
    "LazyWeightsPass",
    "LiftConstantsPass",
    "MergeWeightsPass",
    "PassContext",
    "PinDimsPass",
    "PrecastWeightsPass",
    "RemoveUnusedPass",
    "RepairShapesPass",
    "ReplaceSliceSentinelsPass",
    "RewritePass",
    "SetInputsPass",
    "SimplifyGraphPass",
    "SimplifyShapesPass",
    "StripPass",
    "TargetPass",
    "run_passes",
]
