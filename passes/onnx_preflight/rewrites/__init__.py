"""The passes, one to a file. What they share is in `support/`."""

from onnx_preflight.rewrites.cleanup import (
    LiftConstantsPass,
    MergeWeightsPass,
    RemoveUnusedPass,
    SimplifyGraphPass,
)
from onnx_preflight.rewrites.folding import GuardedFoldConstantsPass
from onnx_preflight.rewrites.for_targets import TARGET_PASSES, TargetPass
from onnx_preflight.rewrites.hide_sizes import HideSizesPass
from onnx_preflight.rewrites.lazy_weights import LazyWeightsPass
from onnx_preflight.rewrites.pin_dims import PinDimsPass
from onnx_preflight.rewrites.precast_weights import PrecastWeightsPass
from onnx_preflight.rewrites.repair_shapes import RepairShapesPass
from onnx_preflight.rewrites.simplify_shapes import SimplifyShapesPass
from onnx_preflight.rewrites.slice_sentinels import ReplaceSliceSentinelsPass
from onnx_preflight.rewrites.specializing import (
    FreezeDefaultsPass,
    KeepOutputsPass,
    SetInputsPass,
    StripPass,
)
from onnx_preflight.rewrites.support import RewritePass, run_together

__all__ = [
    "TARGET_PASSES",
    "FreezeDefaultsPass",
    "GuardedFoldConstantsPass",
    "HideSizesPass",
    "KeepOutputsPass",
    "LazyWeightsPass",
    "LiftConstantsPass",
    "MergeWeightsPass",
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
    "run_together",
]
