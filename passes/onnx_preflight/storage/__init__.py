"""Reading and writing model files, in flat memory and without ever losing one.

Imports run down this list: `side_files`, `writing`, `loader_configs`, `reading`, `weightless`,
`conversion`, `tensors`, `protos`, `locks`, `access`.
"""

from onnx_preflight.storage.conversion import from_proto, to_proto
from onnx_preflight.storage.protos import (
    bodies_in,
    is_map_or_opaque,
    maps_untyped,
    root_cause,
    tensors_in,
)
from onnx_preflight.storage.reading import (
    TEXT_SUFFIXES,
    data_locations,
    load,
    load_with_size,
    origins,
)
from onnx_preflight.storage.side_files import ARRAYS, PAGE, PICTURE
from onnx_preflight.storage.tensors import (
    Chunk,
    FileTensor,
    SparseTensor,
    WidenedTensor,
    chunks_of,
    equal_tensors,
    in_pieces,
    is_transpose_of,
    same_bytes,
    tensor_slots,
    transposed_stream,
    transposed_tensor,
)
from onnx_preflight.storage.weightless import outline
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
    is_one_of,
)
from onnx_preflight.storage.writing.layout import MODEL_PLACEHOLDER, OutputFormat, OutputLayout
from onnx_preflight.storage.writing.neighbours import data_files_of, protecting, searching_once
from onnx_preflight.storage.writing.placement import prefer_external_data
from onnx_preflight.storage.writing.saver import StagedModel, save, save_proto, staged
from onnx_preflight.storage.writing.serializer import copy_edited

__all__ = [
    "ARRAYS",
    "MODEL_PLACEHOLDER",
    "MODEL_SUFFIXES",
    "PAGE",
    "PICTURE",
    "TEXT_SUFFIXES",
    "Chunk",
    "FileTensor",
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
    "is_marked",
    "is_one_of",
    "is_transpose_of",
    "is_usual_for",
    "load",
    "load_with_size",
    "make_folder",
    "maps_untyped",
    "mark",
    "may_copy",
    "origins",
    "outline",
    "prefer_external_data",
    "protecting",
    "root_cause",
    "same_bytes",
    "save",
    "save_proto",
    "searching_once",
    "staged",
    "tensor_slots",
    "tensors_in",
    "to_proto",
    "transposed_stream",
    "transposed_tensor",
    "update_count",
]
