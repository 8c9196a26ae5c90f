"""The passes that only run for a target, where one of its hazards names them."""

from onnx_preflight.rewrites.for_targets.base import TargetPass
from onnx_preflight.rewrites.for_targets.drop_shapes import DropShapesPass
from onnx_preflight.rewrites.for_targets.inline_functions import InlineFunctionsPass
from onnx_preflight.rewrites.for_targets.late_lstm_weights import LateLstmWeightsPass
from onnx_preflight.rewrites.for_targets.lstm_outputs import LstmOutputsPass
from onnx_preflight.rewrites.for_targets.name_dims import NameDimsPass
from onnx_preflight.rewrites.for_targets.pad_then_slice import PadThenSlicePass
from onnx_preflight.rewrites.for_targets.scalar_operands import ScalarOperandsPass
from onnx_preflight.rewrites.for_targets.slice_as_gather import SliceAsGatherPass
from onnx_preflight.rewrites.for_targets.stft_rank import StftRankPass
from onnx_preflight.rewrites.for_targets.webgpu.conv_defaults import ConvDefaultsPass
from onnx_preflight.rewrites.for_targets.webgpu.flat_softmax import FlatSoftmaxPass
from onnx_preflight.rewrites.for_targets.webgpu.narrow_integers import NarrowIntegersPass
from onnx_preflight.rewrites.for_targets.webgpu.nest_concats import NestConcatsPass
from onnx_preflight.rewrites.for_targets.webgpu.plain_axes import PlainAxesPass
from onnx_preflight.rewrites.for_targets.webgpu.slice_axes import SortSliceAxesPass
from onnx_preflight.rewrites.for_targets.webgpu.slice_each_axis import SliceEachAxisPass
from onnx_preflight.rewrites.for_targets.webgpu.spare_filter import SpareFilterPass
from onnx_preflight.rewrites.for_targets.webgpu.split_as_slices import SplitAsSlicesPass
from onnx_preflight.rewrites.for_targets.webgpu.through_double import ThroughDoublePass

# In the order in which they run.
TARGET_PASSES: tuple[type[TargetPass], ...] = (
    InlineFunctionsPass,
    NameDimsPass,
    StftRankPass,
    ScalarOperandsPass,
    PadThenSlicePass,
    SliceAsGatherPass,
    LstmOutputsPass,
    LateLstmWeightsPass,
    ConvDefaultsPass,
    SpareFilterPass,
    FlatSoftmaxPass,
    PlainAxesPass,
    SplitAsSlicesPass,
    NarrowIntegersPass,
    SliceEachAxisPass,
    SortSliceAxesPass,
    NestConcatsPass,
    ThroughDoublePass,
    DropShapesPass,
)

__all__ = ["TARGET_PASSES", "TargetPass"]
