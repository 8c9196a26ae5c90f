"""The passes that only run for a target, where one of its hazards names them."""

from onnx_preflight.rewrites.for_targets.base import TargetPass
from onnx_preflight.rewrites.for_targets.pad_then_slice import PadThenSlicePass
from onnx_preflight.rewrites.for_targets.port_dims import PortDimsPass
from onnx_preflight.rewrites.for_targets.slice_as_gather import SliceAsGatherPass
from onnx_preflight.rewrites.for_targets.stft_rank import StftRankPass

# In the order in which they run.
TARGET_PASSES: tuple[type[TargetPass], ...] = (
    PortDimsPass,
    StftRankPass,
    PadThenSlicePass,
    SliceAsGatherPass,
)

__all__ = ["TARGET_PASSES", "TargetPass"]
