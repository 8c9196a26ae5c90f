"""From a model to files, which replace the old ones whole or not at all."""

from onnx_preflight.storage.writing.destinations import check_not_a_sample, is_one_of
from onnx_preflight.storage.writing.layout import OutputFormat, OutputLayout
from onnx_preflight.storage.writing.placement import prefer_external_data
from onnx_preflight.storage.writing.saver import StagedModel, save, staged
from onnx_preflight.storage.writing.side_files import ARRAYS, PICTURE

__all__ = [
    "ARRAYS",
    "PICTURE",
    "OutputFormat",
    "OutputLayout",
    "StagedModel",
    "check_not_a_sample",
    "is_one_of",
    "prefer_external_data",
    "save",
    "staged",
]
