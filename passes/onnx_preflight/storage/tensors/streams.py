"""Tensors whose bytes are read only on their way to somewhere else."""

from __future__ import annotations

import abc
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import DTypeLike, NDArray

from onnx_preflight.errors import InputError
from onnx_preflight.storage.protos import byte_count, check_location
from onnx_preflight.storage.tensors.sources import CHUNK, ByteRange, SourceFile

Chunk = bytes | memoryview


class StreamedTensor(ir.TensorProtocol):
    """A tensor that holds no data, and makes it in chunks when asked."""

    # Plain attributes, where the protocol has properties.
    size = nbytes = 0

    def __init__(self, like: ir.TensorProtocol, dtype: ir.DataType, dims: Sequence[int]) -> None:
        """Take the name, doc string and metadata from `like`."""
        self.name = like.name
        self.doc_string = like.doc_string
        self.metadata_props = dict(like.metadata_props)
        self.meta = {}
        self.raw = None
        self.dtype = dtype
        self.shape = ir.Shape(dims, frozen=True)
        self.size = math.prod(dims)
        self.nbytes = byte_count(dtype, dims)

    @abc.abstractmethod
    def chunks(self) -> Iterator[Chunk]:
        """The little-endian bytes, in order."""

    def tofile(self, file: IO[bytes]) -> None:
        for chunk in self.chunks():
            file.write(chunk)

    def tobytes(self) -> bytes:
        return b"".join(self.chunks())

    def numpy(self) -> NDArray[Any]:
        dims = self.shape.numpy()
        if self.dtype.bitwidth >= 8:
            little_endian = self.dtype.numpy().newbyteorder("<")
            return np.frombuffer(self.tobytes(), little_endian).reshape(dims)
        packed = onnx.TensorProto(data_type=self.dtype, dims=dims, raw_data=self.tobytes())
        return ir.serde.deserialize_tensor(packed).numpy()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.numpy(), dtype) if copy else np.asarray(self.numpy(), dtype)

    def __dlpack__(self, *, stream: Any = None) -> object:
        writable = self.numpy().copy()  # DLPack takes no read-only array
        return writable.__dlpack__(stream=stream)

    def __dlpack_device__(self) -> tuple[int, int]:
        return np.empty(0).__dlpack_device__()

    def __repr__(self) -> str:
        return f"{type(self).__name__}<{self.dtype},{self.shape}>(name={self.name!r})"


class FileTensor(StreamedTensor):
    """A tensor in a file. Unlike an ir.ExternalTensor, it never serializes to a dangling link."""

    def __init__(self, like: ir.TensorProtocol, span: ByteRange) -> None:
        super().__init__(like, like.dtype, like.shape.numpy())
        self.span = span

    def chunks(self) -> Iterator[Chunk]:
        return self.span.chunks()

    def tobytes(self) -> bytes:
        return self.span.read()


def streamed(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """The tensor itself, or for an ir.ExternalTensor one that reads without mapping."""
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor
    if not tensor.valid():
        raise InputError(f"the data file of {tensor.name} was overwritten; load the model again")
    check_location(str(tensor.location), str(tensor.name))
    try:
        source = SourceFile(Path(tensor.path))
    except OSError as error:
        raise InputError(
            f"cannot read the data file {tensor.path} of tensor {tensor.name}: {error.strerror}; "
            "load the model with onnx_preflight.load, or set the tensor's base_dir"
        ) from None
    return FileTensor(tensor, ByteRange(source, tensor.offset or 0, tensor.nbytes, external=True))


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
    for start in range(0, len(data), CHUNK):
        yield data[start : start + CHUNK]


def same_bytes(a: Iterable[Chunk], b: Iterable[Chunk]) -> bool:
    """Whether two streams agree, however each is cut. Several times faster than hashing both."""
    return all(x == y for x, y in itertools.zip_longest(in_pieces(a, CHUNK), in_pieces(b, CHUNK)))


def in_pieces(chunks: Iterable[Chunk], size: int) -> Iterator[bytes]:
    """The same bytes in pieces of one size, and then the rest."""
    pending = bytearray()
    for chunk in chunks:
        if not pending and len(chunk) == size:
            yield bytes(chunk)
            continue
        rest = memoryview(chunk)
        while len(pending) + len(rest) >= size:
            missing = size - len(pending)
            yield b"".join((pending, rest[:missing]))
            pending, rest = bytearray(), rest[missing:]
        pending += rest
    if pending:
        yield bytes(pending)
