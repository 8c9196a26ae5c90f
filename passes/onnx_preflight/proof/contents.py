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

from onnx_preflight.storage import Chunk, chunks_of, in_pieces, transposed_stream, transposed_tensor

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
        if self.stored is not None:
            return Contents(self.dtype, dims, partial(transposed_tensor, self.stored, perm))
        chunks = partial(transposed_stream, self.chunks, self.dtype, self.dims, perm)
        return Contents(self.dtype, dims, chunks)
