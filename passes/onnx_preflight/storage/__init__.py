"""Reading and writing model files, in flat memory and without ever losing one.

Imports run down this list: `writing`, `reading`, `tensors`, `protos`.
"""

from onnx_preflight.storage.reading import LoadedModel, load, load_with_size
from onnx_preflight.storage.tensors import Chunk, FileTensor, SparseTensor, WidenedTensor, chunks_of
from onnx_preflight.storage.writing import (
    OutputFormat,
    OutputLayout,
    StagedModel,
    prefer_external_data,
    save,
    staged,
)

__all__ = [
    "Chunk",
    "FileTensor",
    "LoadedModel",
    "OutputFormat",
    "OutputLayout",
    "SparseTensor",
    "StagedModel",
    "WidenedTensor",
    "chunks_of",
    "load",
    "load_with_size",
    "prefer_external_data",
    "save",
    "staged",
]
