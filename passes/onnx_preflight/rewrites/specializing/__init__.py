"""The passes that narrow what a model takes, gives or tells. Each runs only on request."""

from onnx_preflight.rewrites.specializing.freeze_defaults import FreezeDefaultsPass
from onnx_preflight.rewrites.specializing.keep_outputs import KeepOutputsPass
from onnx_preflight.rewrites.specializing.pin_dims import PinDimsPass
from onnx_preflight.rewrites.specializing.set_inputs import SetInputsPass
from onnx_preflight.rewrites.specializing.strip import StripPass

__all__ = ["FreezeDefaultsPass", "KeepOutputsPass", "PinDimsPass", "SetInputsPass", "StripPass"]
