"""The transpose of a stored matrix with long rows, in flat memory and one reading."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnx_preflight.storage.tensors.streams import Chunk, FileTensor, streamed

_BLOCK_BYTES = 4 << 20
_LEAST_READ = 512  # bytes from each row; shorter reads cost more than reading the matrix again


def is_wide(tensor: ir.TensorProtocol) -> bool:
    """Whether it is a matrix in a file, with few enough rows to read a block of columns."""
    dims = tensor.shape.numpy()
    if not isinstance(tensor, FileTensor | ir.ExternalTensor) or len(dims) != 2:
        return False
    has_whole_bytes = tensor.dtype.bitwidth in (8, 16, 32, 64)
    return has_whole_bytes and 0 < dims[0] <= _BLOCK_BYTES // _LEAST_READ


def transposed_chunks(wide: ir.TensorProtocol) -> Iterator[Chunk]:
    """The bytes of the transpose of a matrix that `is_wide`."""
    matrix = streamed(wide)
    assert isinstance(matrix, FileTensor)
    span, (rows, columns) = matrix.span, matrix.shape.numpy()
    width = int(matrix.dtype.itemsize)
    step = _BLOCK_BYTES // (rows * width)
    for first in range(0, columns, step):
        starts = range(span.offset + first * width, span.offset + span.length, columns * width)
        block = span.source.read_each(starts, min(step, columns - first) * width)
        yield np.frombuffer(block, f"u{width}").reshape(rows, -1).T.tobytes()
