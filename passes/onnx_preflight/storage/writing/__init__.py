"""From a model to files, which replace the old ones whole or not at all."""

from onnx_preflight.storage.writing.data_names import is_usual_for
from onnx_preflight.storage.writing.destinations import (
    MODEL_SUFFIXES,
    check_not_a_sample,
    is_one_of,
)
from onnx_preflight.storage.writing.layout import MODEL_PLACEHOLDER, OutputFormat, OutputLayout
from onnx_preflight.storage.writing.neighbours import data_files_of
from onnx_preflight.storage.writing.placement import prefer_external_data
from onnx_preflight.storage.writing.saver import StagedModel, save, staged
from onnx_preflight.storage.writing.serializer import copy_edited
from onnx_preflight.storage.writing.side_files import ARRAYS, PICTURE, copy_file

__all__ = [
    "ARRAYS",
    "MODEL_PLACEHOLDER",
    "MODEL_SUFFIXES",
    "PICTURE",
    "OutputFormat",
    "OutputLayout",
    "StagedModel",
    "check_not_a_sample",
    "copy_edited",
    "copy_file",
    "data_files_of",
    "is_one_of",
    "is_usual_for",
    "prefer_external_data",
    "save",
    "staged",
]
