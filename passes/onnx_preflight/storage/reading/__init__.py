"""From a file to a model, or to one message that says what is wrong with the file."""

from onnx_preflight.storage.reading.formats import (
    TEXT_SUFFIXES,
    may_be_model,
    parse,
    starts_like_a_model,
)
from onnx_preflight.storage.reading.loader import (
    ModelFiles,
    data_locations,
    load,
    load_with_size,
    origins,
)

__all__ = [
    "TEXT_SUFFIXES",
    "ModelFiles",
    "data_locations",
    "load",
    "load_with_size",
    "may_be_model",
    "origins",
    "parse",
    "starts_like_a_model",
]
