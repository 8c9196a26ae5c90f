"""Reading and writing model files, in flat memory and without ever losing one."""

from onnx_preflight.storage.layout import prefer_external_data
from onnx_preflight.storage.reading import load, load_with_size
from onnx_preflight.storage.sparse import SparseTensor
from onnx_preflight.storage.tensors import FileTensor, WidenedTensor
from onnx_preflight.storage.writing import output_path, save, staged

__all__ = [
    "FileTensor",
    "SparseTensor",
    "WidenedTensor",
    "load",
    "load_with_size",
    "output_path",
    "prefer_external_data",
    "save",
    "staged",
]
