"""Tensors whose bytes are read, and cast, only on their way to somewhere else."""

from __future__ import annotations

import abc
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_preflight.errors import InputError
from onnx_preflight.storage.casting import widen
from onnx_preflight.storage.locations import check_relative
from onnx_preflight.storage.sources import CHUNK, Source, Span

Chunk = bytes | memoryview


class StreamedTensor(ir.TensorProtocol):
    """A tensor that holds no data, and makes it in chunks when asked."""

    # Plain attributes, where the protocol has properties.
    size = nbytes = 0

    def __init__(self, like: ir.TensorProtocol, dtype: ir.DataType, dims: Sequence[int]) -> None:
        self.name, self.doc_string, self.raw = like.name, like.doc_string, None
        self.metadata_props, self.meta = dict(like.metadata_props), {}
        self.dtype, self.shape = dtype, ir.Shape(dims, frozen=True)
        self.size = math.prod(dims)
        self.nbytes = -(-self.size * dtype.bitwidth // 8)

    @abc.abstractmethod
    def chunks(self) -> Iterator[Chunk]:
        """The little-endian bytes, in order."""

    def tofile(self, file: Any) -> None:
        for chunk in self.chunks():
            file.write(chunk)

    def tobytes(self) -> bytes:
        return b"".join(self.chunks())

    def numpy(self) -> NDArray[Any]:
        dims = self.shape.numpy()
        if self.dtype.bitwidth >= 8:
            return np.frombuffer(self.tobytes(), self.dtype.numpy().newbyteorder("<")).reshape(dims)
        packed = onnx.TensorProto(data_type=self.dtype, dims=dims, raw_data=self.tobytes())
        return ir.serde.deserialize_tensor(packed).numpy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.numpy(), dtype) if copy else np.asarray(self.numpy(), dtype)

    def __dlpack__(self, *, stream: Any = None) -> Any:
        return self.numpy().copy().__dlpack__(stream=stream)

    def __dlpack_device__(self) -> Any:
        return np.empty(0).__dlpack_device__()

    def __repr__(self) -> str:
        return f"{type(self).__name__}<{self.dtype},{self.shape}>(name={self.name!r})"


class FileTensor(StreamedTensor):
    """A tensor in a file. Unlike an ir.ExternalTensor, it never serializes to a dangling link."""

    def __init__(self, like: ir.TensorProtocol, span: Span) -> None:
        super().__init__(like, like.dtype, like.shape.numpy())
        self.span = span

    def chunks(self) -> Iterator[Chunk]:
        return self.span.chunks()

    def tobytes(self) -> bytes:
        return self.span.read()


class WidenedTensor(StreamedTensor):
    """An fp16 or bf16 tensor as fp32, in the shape `dims`.

    Args:
        transpose: The shape to see `narrow` in, and the permutation to apply to it first.
            With this, `narrow` is in memory as a whole while it is read.
    """

    def __init__(
        self,
        narrow: ir.TensorProtocol,
        dims: Sequence[int] | None = None,
        transpose: tuple[Sequence[int], Sequence[int]] | None = None,
    ) -> None:
        super().__init__(narrow, ir.DataType.FLOAT, narrow.shape.numpy() if dims is None else dims)
        self.narrow, self._transpose = narrow, transpose

    def chunks(self) -> Iterator[Chunk]:
        for bits in self._bits():
            yield widen(bits, self.narrow.dtype).astype("<f4", copy=False).data.cast("B")

    def _bits(self) -> Iterator[NDArray[np.uint16]]:
        if not self.size:
            return
        if self._transpose is None:
            yield from (np.frombuffer(chunk, "<u2") for chunk in chunks_of(self.narrow))
            return
        dims, perm = self._transpose
        moved = np.frombuffer(streamed(self.narrow).tobytes(), "<u2").reshape(dims).transpose(perm)
        rows = max(1, 2 * CHUNK * len(moved) // self.size)
        for start in range(0, len(moved), rows):
            # A compact copy in the source's order first, so that the transposing hits the cache.
            flat = moved[start : start + rows].copy(order="K").ravel()
            yield from (flat[at : at + CHUNK] for at in range(0, flat.size, CHUNK))


def streamed(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """The tensor itself, or for an ir.ExternalTensor one that reads without mapping."""
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor
    if not tensor.valid():
        raise InputError(f"the data file of {tensor.name} was overwritten; load the model again")
    check_relative(str(tensor.location), str(tensor.name))
    try:
        source = Source(Path(tensor.path))
    except OSError as error:
        raise InputError(
            f"cannot read the data file {tensor.path} of tensor {tensor.name}: {error.strerror}; "
            "load the model with onnx_preflight.load, or set the tensor's base_dir"
        ) from None
    return FileTensor(tensor, Span(source, tensor.offset or 0, tensor.nbytes, external=True))


def chunks_of(tensor: ir.TensorProtocol) -> Iterator[Chunk]:
    """Any tensor's bytes, checked against its declared size."""
    tensor = streamed(tensor)
    if isinstance(tensor, StreamedTensor):
        yield from tensor.chunks()
        return
    data = memoryview(tensor.tobytes())
    if len(data) != tensor.nbytes:
        raise InputError(
            f"tensor {tensor.name} is declared as {tensor.dtype}{tensor.shape}, which takes "
            f"{tensor.nbytes:,} bytes, but its data has {len(data):,}"
        )
    yield from (data[start : start + CHUNK] for start in range(0, len(data), CHUNK))
