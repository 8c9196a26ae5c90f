"""The passes that only run for a target, where one of its hazards names them."""

from onnx_preflight.rewrites.for_targets.base import TargetPass
from onnx_preflight.rewrites.for_targets.conv_defaults import ConvDefaultsPass
from onnx_preflight.rewrites.for_targets.drop_shapes import DropShapesPass
from onnx_preflight.rewrites.for_targets.inline_functions import InlineFunctionsPass
from onnx_preflight.rewrites.for_targets.name_dims import NameDimsPass
from onnx_preflight.rewrites.for_targets.narrow_integers import NarrowIntegersPass
from onnx_preflight.rewrites.for_targets.pad_then_slice import PadThenSlicePass
from onnx_preflight.rewrites.for_targets.scalar_operands import ScalarOperandsPass
from onnx_preflight.rewrites.for_targets.slice_as_gather import SliceAsGatherPass
from onnx_preflight.rewrites.for_targets.slice_axes import SortSliceAxesPass
from onnx_preflight.rewrites.for_targets.stft_rank import StftRankPass
from onnx_preflight.rewrites.for_targets.through_double import ThroughDoublePass

# In the order in which they run.
TARGET_PASSES: tuple[type[TargetPass], ...] = (
    InlineFunctionsPass,
    NameDimsPass,
    StftRankPass,
    ScalarOperandsPass,
    PadThenSlicePass,
    SliceAsGatherPass,
    ConvDefaultsPass,
    NarrowIntegersPass,
    SortSliceAxesPass,
    ThroughDoublePass,
    DropShapesPass,
)

__all__ = ["TARGET_PASSES", "TargetPass"]
