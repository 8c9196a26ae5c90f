"""From a model to files, which replace the old ones whole or not at all."""

from onnx_preflight.storage.writing.copies import (
    copy_file,
    is_marked,
    make_folder,
    mark,
    may_copy,
    update_count,
)
from onnx_preflight.storage.writing.data_names import is_usual_for
from onnx_preflight.storage.writing.destinations import (
    MODEL_SUFFIXES,
    check_not_a_sample,
    check_replaceable,
    is_one_of,
    write_errors,
)
from onnx_preflight.storage.writing.layout import MODEL_PLACEHOLDER, OutputFormat, OutputLayout
from onnx_preflight.storage.writing.neighbours import data_files_of, minding
from onnx_preflight.storage.writing.placement import prefer_external_data
from onnx_preflight.storage.writing.saver import StagedModel, save, staged
from onnx_preflight.storage.writing.serializer import copy_edited
from onnx_preflight.storage.writing.stage import staging

__all__ = [
    "MODEL_PLACEHOLDER",
    "MODEL_SUFFIXES",
    "OutputFormat",
    "OutputLayout",
    "StagedModel",
    "check_not_a_sample",
    "check_replaceable",
    "copy_edited",
    "copy_file",
    "data_files_of",
    "is_marked",
    "is_one_of",
    "is_usual_for",
    "make_folder",
    "mark",
    "may_copy",
    "minding",
    "prefer_external_data",
    "save",
    "staged",
    "staging",
    "update_count",
    "write_errors",
]
