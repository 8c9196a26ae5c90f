"""The bytes of a transposed tensor, in flat memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_preflight.storage.tensors.sources import CHUNK
from onnx_preflight.storage.tensors.streams import Chunk, FileTensor, chunks_of, in_pieces, streamed

_BLOCK_BYTES = 16 << 20  # how much of the result is put together at a time
_COLUMN_BYTES = 4 << 20  # likewise, where columns are read from a file
_LEAST_READ = 512  # bytes from each row; shorter reads cost more than reading the matrix again


def transposed_tensor(tensor: ir.TensorProtocol, perm: Sequence[int]) -> Iterator[Chunk]:
    """Like `transposed_stream`. A matrix in a file that has few rows is read only once."""
    source, dims = streamed(tensor), tensor.shape.numpy()
    has_few_rows = tuple(perm) == (1, 0) and 0 < dims[0] <= _COLUMN_BYTES // _LEAST_READ
    if isinstance(source, FileTensor) and has_few_rows:
        return _by_columns(source)
    return transposed_stream(lambda: chunks_of(source), tensor.dtype, dims, perm)


def transposed_stream(
    chunks: Callable[[], Iterable[Chunk]],
    dtype: ir.DataType,
    dims: Sequence[int],
    perm: Sequence[int],
) -> Iterator[Chunk]:
    """Reads the source once for each block of the result's first axis. Elements are whole bytes."""
    carrier, axis = _carrier(dtype), perm[0]
    if (size := math.prod(dims) * carrier.itemsize) == 0:
        return

    def some_rows() -> Iterator[NDArray[np.generic]]:
        row_bytes = size // dims[0]
        for piece in in_pieces(chunks(), max(1, CHUNK // row_bytes) * row_bytes):
            yield np.frombuffer(piece, carrier).reshape(-1, *dims[1:])

    if axis == 0:
        yield from (rows.transpose(perm).tobytes() for rows in some_rows())
        return
    step = min(max(1, _BLOCK_BYTES * dims[axis] // size), dims[axis])
    buffer = np.empty((step, *(dims[other] for other in perm[1:])), carrier)
    for first in range(0, dims[axis], step):
        block, done = buffer[: dims[axis] - first], 0
        in_source_order = block.transpose(np.argsort(perm))
        for rows in some_rows():
            wanted = rows.swapaxes(0, axis)[first : first + step].swapaxes(0, axis)
            in_source_order[done : done + len(rows)] = wanted
            done += len(rows)
        flat = block.reshape(-1).view(np.uint8)
        yield from (flat[start : start + CHUNK].tobytes() for start in range(0, flat.size, CHUNK))


def _by_columns(matrix: FileTensor) -> Iterator[Chunk]:
    span, (rows, columns), carrier = matrix.span, matrix.shape.numpy(), _carrier(matrix.dtype)
    width = carrier.itemsize
    step = _COLUMN_BYTES // (rows * width)
    for first in range(0, columns, step):
        starts = range(span.offset + first * width, span.offset + span.length, columns * width)
        block = span.source.read_each(starts, min(step, columns - first) * width)
        yield np.frombuffer(block, carrier).reshape(rows, -1).T.tobytes()


def _carrier(dtype: ir.DataType) -> np.dtype[np.generic]:
    """A type of the elements' width whose copies keep every bit."""
    width = int(dtype.itemsize)
    return np.dtype(f"u{width}" if width <= 8 else f"V{width}")
