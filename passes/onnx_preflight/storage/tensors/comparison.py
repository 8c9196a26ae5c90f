"""Finding tensors with the same bytes, in flat memory and without reading those that differ."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

import onnx_ir as ir

from onnx_preflight.errors import InputError
from onnx_preflight.storage.tensors.sparse import SparseTensor
from onnx_preflight.storage.tensors.streams import FileTensor, chunks_of, same_bytes, streamed
from onnx_preflight.storage.tensors.transposing import transposed_tensor
from onnx_preflight.storage.tensors.widened import WidenedTensor

Key = TypeVar("Key")

_SAMPLE_BYTES = 64  # at each end of a tensor
_UNREADABLE = (InputError, OSError, ValueError)  # a data file is missing, or too short


def equal_tensors(tensors: Mapping[Key, ir.TensorProtocol]) -> list[list[Key]]:
    """The groups of two or more keys whose tensors agree in type, shape and every bit.

    A tensor is read whole only if another has its first and last bytes too. Strings, sparse
    tensors and those that cannot be read equal no other.
    """
    groups = [[key for key, tensor in tensors.items() if _has_bytes(tensor)]]
    for feature in (_declaration, _ends):
        groups = _split(groups, tensors, feature)
    sampled_whole = [group for group in groups if tensors[group[0]].nbytes <= _SAMPLE_BYTES]
    larger = [group for group in groups if tensors[group[0]].nbytes > _SAMPLE_BYTES]
    return sampled_whole + _split(larger, tensors, _digest)


def is_transpose_of(a: ir.TensorProtocol, b: ir.TensorProtocol) -> bool:
    """Whether two matrices are each other's transpose, bit for bit."""
    dims = a.shape.numpy()
    if a.dtype != b.dtype or len(dims) != 2 or b.shape.numpy() != dims[::-1]:
        return False
    if not (_has_bytes(a) and _has_bytes(b) and a.size and a.dtype.bitwidth in (8, 16, 32, 64)):
        return False
    try:
        tall, wide = (a, b) if dims[0] > dims[1] else (b, a)
        blocks = transposed_tensor(wide, (1, 0))
        return _corners(a) == _corners(b) and same_bytes(chunks_of(tall), blocks)
    except _UNREADABLE:
        return False


def _split(
    groups: Iterable[Sequence[Key]],
    tensors: Mapping[Key, ir.TensorProtocol],
    feature: Callable[[ir.TensorProtocol], Hashable],
) -> list[list[Key]]:
    """Divide each group by a feature, and drop what is then alone."""
    found: dict[Hashable, list[Key]] = defaultdict(list)
    for number, group in enumerate(groups):
        for key in group:
            try:
                found[number, feature(tensors[key])].append(key)
            except _UNREADABLE:
                continue
    return [group for group in found.values() if len(group) > 1]


def _has_bytes(tensor: ir.TensorProtocol) -> bool:
    is_sparse = type(tensor) is SparseTensor
    return not is_sparse and tensor.dtype not in (ir.DataType.STRING, ir.DataType.UNDEFINED)


def _declaration(tensor: ir.TensorProtocol) -> Hashable:
    return tensor.dtype, tensor.shape.numpy()


def _ends(tensor: ir.TensorProtocol) -> tuple[bytes, bytes]:
    """The first and the last bytes. Those of a large widened tensor are its source's."""
    if tensor.nbytes <= _SAMPLE_BYTES:
        whole = b"".join(chunks_of(tensor))
        return whole, whole
    tensor = streamed(_source(tensor))
    if type(tensor) is FileTensor and tensor.nbytes >= _SAMPLE_BYTES:
        span = tensor.span
        last = span.offset + span.length - _SAMPLE_BYTES
        return span.source.read(span.offset, _SAMPLE_BYTES), span.source.read(last, _SAMPLE_BYTES)
    head = tail = b""
    for chunk in chunks_of(tensor):
        head = head or bytes(chunk[:_SAMPLE_BYTES])
        tail = (tail + bytes(chunk[-_SAMPLE_BYTES:]))[-_SAMPLE_BYTES:]
    return head, tail


def _source(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return tensor.narrow if type(tensor) is WidenedTensor else tensor


def _corners(matrix: ir.TensorProtocol) -> tuple[bytes, bytes]:
    """The first and the last element, which transposing leaves in place."""
    source = _source(matrix)
    head, tail = _ends(source)
    width = int(source.dtype.itemsize)
    return head[:width], tail[-width:]


def _digest(tensor: ir.TensorProtocol) -> bytes:
    state = hashlib.sha256()
    for chunk in chunks_of(tensor):
        state.update(chunk)
    return state.digest()
