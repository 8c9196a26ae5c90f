"""Tensors that hold no data, the files that they read from, and their places in a model."""

from onnx_preflight.storage.tensors.comparison import equal_tensors, is_transpose_of
from onnx_preflight.storage.tensors.slots import Slot, tensor_slots
from onnx_preflight.storage.tensors.sources import ByteRange, SourceFile, hold_sources
from onnx_preflight.storage.tensors.sparse import SparseTensor, hide_sparse, restore_sparse
from onnx_preflight.storage.tensors.streams import (
    Chunk,
    FileTensor,
    StreamedTensor,
    chunks_of,
    in_pieces,
    same_bytes,
    streamed,
)
from onnx_preflight.storage.tensors.transposing import transposed_stream, transposed_tensor
from onnx_preflight.storage.tensors.widened import WidenedTensor

__all__ = [
    "ByteRange",
    "Chunk",
    "FileTensor",
    "Slot",
    "SourceFile",
    "SparseTensor",
    "StreamedTensor",
    "WidenedTensor",
    "chunks_of",
    "equal_tensors",
    "hide_sparse",
    "hold_sources",
    "in_pieces",
    "is_transpose_of",
    "restore_sparse",
    "same_bytes",
    "streamed",
    "tensor_slots",
    "transposed_stream",
    "transposed_tensor",
]
