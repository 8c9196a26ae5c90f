"""Reading and writing model files, in flat memory and without ever losing one.

Imports run down this list: `writing`, `reading`, `conversion`, `tensors`, `protos`.
"""

from onnx_preflight.storage.conversion import from_proto, to_proto
from onnx_preflight.storage.reading import LoadedModel, data_locations, load, load_with_size
from onnx_preflight.storage.tensors import (
    Chunk,
    FileTensor,
    SparseTensor,
    WidenedTensor,
    chunks_of,
    equal_tensors,
    is_transpose_of,
    tensor_slots,
)
from onnx_preflight.storage.writing import (
    ARRAYS,
    PICTURE,
    OutputFormat,
    OutputLayout,
    StagedModel,
    check_not_a_sample,
    is_one_of,
    prefer_external_data,
    save,
    staged,
)

__all__ = [
    "ARRAYS",
    "PICTURE",
    "Chunk",
    "FileTensor",
    "LoadedModel",
    "OutputFormat",
    "OutputLayout",
    "SparseTensor",
    "StagedModel",
    "WidenedTensor",
    "check_not_a_sample",
    "chunks_of",
    "data_locations",
    "equal_tensors",
    "from_proto",
    "is_one_of",
    "is_transpose_of",
    "load",
    "load_with_size",
    "prefer_external_data",
    "save",
    "staged",
    "tensor_slots",
    "to_proto",
]
