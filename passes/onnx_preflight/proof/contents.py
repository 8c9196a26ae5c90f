"""The contents of a constant, as a stream of bytes that is never held whole."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_preflight.storage import Chunk, chunks_of, in_pieces, is_wide, transposed_chunks

_BLOCK_BYTES = 16 << 20  # how much of a transposed weight is put together at a time
_CHUNK_BYTES = 1 << 19
_HEAD_BYTES = 256


@dataclass(frozen=True)
class Contents:
    """A constant tensor. Each call of `chunks` reads or makes its bytes anew."""

    dtype: ir.DataType
    dims: tuple[int, ...]
    chunks: Callable[[], Iterable[Chunk]]
    stored: ir.TensorProtocol | None = None  # if it is a tensor of a model, as it is

    @classmethod
    def of(cls, tensor: ir.TensorProtocol) -> Contents:
        dims = tuple(tensor.shape.numpy())
        if tensor.dtype == ir.DataType.STRING:
            return cls(tensor.dtype, dims, lambda: [repr(tensor.numpy().tolist()).encode()])
        return cls(tensor.dtype, dims, partial(chunks_of, tensor), tensor)

    @property
    def is_array(self) -> bool:
        """Whether each element has bytes of its own, so that NumPy can move it."""
        return self.dtype != ir.DataType.STRING and self.dtype.bitwidth >= 8

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    def digest(self) -> bytes:
        state = hashlib.sha256()
        for chunk in self.chunks():
            state.update(chunk)
        return state.digest()

    def head(self) -> bytes:
        """The first bytes, which tell most tensors apart."""
        return next(in_pieces(self.chunks(), _HEAD_BYTES), b"")

    def array(self) -> NDArray[np.generic]:
        if type(self.stored) is ir.Tensor:  # it is in memory, and needs no copy
            return self.stored.numpy()
        return np.frombuffer(b"".join(self.chunks()), self.dtype.numpy()).reshape(self.dims)

    def reshaped(self, dims: Sequence[int]) -> Contents:
        return Contents(self.dtype, tuple(dims), self.chunks)

    def widened(self) -> Contents:
        """16-bit floats as fp32, which holds each of them exactly."""

        def chunks() -> Iterator[Chunk]:
            for chunk in self.chunks():
                yield np.frombuffer(chunk, self.dtype.numpy()).astype(np.float32).tobytes()

        return Contents(ir.DataType.FLOAT, self.dims, chunks)

    def transposed(self, perm: Sequence[int]) -> Contents:
        dims = tuple(self.dims[axis] for axis in perm)
        if self.stored is not None and is_wide(self.stored) and tuple(perm) == (1, 0):
            return Contents(self.dtype, dims, partial(transposed_chunks, self.stored))
        return Contents(self.dtype, dims, partial(self._transposed_chunks, tuple(perm)))

    def _transposed_chunks(self, perm: tuple[int, ...]) -> Iterator[Chunk]:
        """Reads the source once for each block of the result's first axis."""
        if self.size == 0:
            return
        axis = perm[0]
        row_bytes = self.size // self.dims[axis] * int(self.dtype.itemsize)
        block_rows = max(1, _BLOCK_BYTES // row_bytes)
        if axis == 0:
            yield from (rows.transpose(perm).tobytes() for rows in self._rows())
            return
        shape = (min(block_rows, self.dims[axis]), *(self.dims[other] for other in perm[1:]))
        buffer = np.empty(shape, self._carrier)
        for first in range(0, self.dims[axis], block_rows):
            last = min(first + block_rows, self.dims[axis])
            block = buffer[: last - first]
            in_source_order = block.transpose(np.argsort(perm))
            done = 0
            for rows in self._rows():
                wanted = rows.swapaxes(0, axis)[first:last].swapaxes(0, axis)
                in_source_order[done : done + len(rows)] = wanted
                done += len(rows)
            flat = block.reshape(-1).view(np.uint8)
            for start in range(0, flat.size, _CHUNK_BYTES):
                yield flat[start : start + _CHUNK_BYTES].tobytes()

    def _rows(self) -> Iterator[NDArray[np.generic]]:
        """The tensor in pieces of whole rows of its first axis."""
        row_bytes = self.size // self.dims[0] * int(self.dtype.itemsize)
        pending = bytearray()
        for chunk in self.chunks():
            pending += chunk
            whole = len(pending) // row_bytes * row_bytes
            if whole:
                yield np.frombuffer(pending[:whole], self._carrier).reshape(-1, *self.dims[1:])
                del pending[:whole]

    @property
    def _carrier(self) -> np.dtype[np.generic]:
        """A type of the elements' width whose copies keep every bit."""
        width = int(self.dtype.itemsize)
        return np.dtype(f"u{width}" if width <= 8 else f"V{width}")
