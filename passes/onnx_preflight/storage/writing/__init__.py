"""From a model to files, which replace the old ones whole or not at all."""

from onnx_preflight.storage.writing.layout import OutputFormat, OutputLayout
from onnx_preflight.storage.writing.placement import prefer_external_data
from onnx_preflight.storage.writing.saver import StagedModel, save, staged

__all__ = ["OutputFormat", "OutputLayout", "StagedModel", "prefer_external_data", "save", "staged"]
