"""Reading and writing model files, in flat memory and without ever losing one.

Imports run down this list: `writing`, `reading`, `weightless`, `conversion`, `tensors`, `protos`.
"""

from onnx_preflight.storage.conversion import from_proto, to_proto
from onnx_preflight.storage.protos import bodies_in, is_map_or_opaque
from onnx_preflight.storage.reading import (
    TEXT_SUFFIXES,
    LoadedModel,
    data_locations,
    load,
    load_with_size,
    origins,
)
from onnx_preflight.storage.tensors import (
    Chunk,
    FileTensor,
    SparseTensor,
    WidenedTensor,
    chunks_of,
    equal_tensors,
    in_pieces,
    is_transpose_of,
    is_wide,
    same_bytes,
    tensor_slots,
    transposed_chunks,
)
from onnx_preflight.storage.weightless import outline
from onnx_preflight.storage.writing import (
    ARRAYS,
    MODEL_PLACEHOLDER,
    PICTURE,
    OutputFormat,
    OutputLayout,
    StagedModel,
    check_not_a_sample,
    copy_edited,
    copy_file,
    data_files_of,
    is_one_of,
    is_usual_for,
    prefer_external_data,
    save,
    staged,
)

__all__ = [
    "ARRAYS",
    "MODEL_PLACEHOLDER",
    "PICTURE",
    "TEXT_SUFFIXES",
    "Chunk",
    "FileTensor",
    "LoadedModel",
    "OutputFormat",
    "OutputLayout",
    "SparseTensor",
    "StagedModel",
    "WidenedTensor",
    "bodies_in",
    "check_not_a_sample",
    "chunks_of",
    "copy_edited",
    "copy_file",
    "data_files_of",
    "data_locations",
    "equal_tensors",
    "from_proto",
    "in_pieces",
    "is_map_or_opaque",
    "is_one_of",
    "is_transpose_of",
    "is_usual_for",
    "is_wide",
    "load",
    "load_with_size",
    "origins",
    "outline",
    "prefer_external_data",
    "same_bytes",
    "save",
    "staged",
    "tensor_slots",
    "to_proto",
    "transposed_chunks",
]
