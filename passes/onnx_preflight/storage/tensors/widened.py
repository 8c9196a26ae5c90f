"""16-bit floats as fp32, with the bits that ONNX Runtime's Cast gives."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_preflight import runtime
from onnx_preflight.storage.tensors.sources import CHUNK
from onnx_preflight.storage.tensors.streams import Chunk, StreamedTensor, chunks_of, streamed

_WORTH_A_SESSION = 1 << 15  # elements
_FP16_MAGNITUDE = 0x7FFF
_FP16_INFINITY = 0x7C00  # any larger magnitude is a NaN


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
        self.narrow = narrow
        self.transpose = transpose

    def chunks(self) -> Iterator[Chunk]:
        for bits in self._narrow_bits():
            floats = _widen(bits, self.narrow.dtype).astype("<f4", copy=False)
            yield floats.data.cast("B")

    def _narrow_bits(self) -> Iterator[NDArray[np.uint16]]:
        if self.size == 0:
            return
        if self.transpose is None:
            for chunk in chunks_of(self.narrow):
                yield np.frombuffer(chunk, "<u2")
        else:
            dims, perm = self.transpose
            whole = np.frombuffer(streamed(self.narrow).tobytes(), "<u2").reshape(dims)
            yield from _flat_chunks(whole.transpose(perm))


def _flat_chunks(view: NDArray[np.uint16]) -> Iterator[NDArray[np.uint16]]:
    """The elements of a transposed view in order, copied a few rows at a time."""
    row_size = view.size // len(view)
    rows = max(1, 2 * CHUNK // row_size)
    for first_row in range(0, len(view), rows):
        # A compact copy in the source's order first, so that the transposing hits the cache.
        flat = view[first_row : first_row + rows].copy(order="K").ravel()
        for start in range(0, flat.size, CHUNK):
            yield flat[start : start + CHUNK]


def _widen(bits: NDArray[np.uint16], dtype: ir.DataType) -> NDArray[np.float32]:
    """The fp32 values of a flat array of fp16 or bf16 bit patterns."""
    if dtype == ir.DataType.BFLOAT16:  # the upper half of an fp32
        return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)
    halves = bits.view(np.float16)
    # NumPy is ten times slower, and keeps a signalling NaN that the runtime may make quiet.
    if bits.size < _WORTH_A_SESSION and not _has_nan(bits):
        return halves.astype(np.float32)
    return runtime.cast_to_float(halves)


def _has_nan(fp16_bits: NDArray[np.uint16]) -> bool:
    return bool(np.any((fp16_bits & _FP16_MAGNITUDE) > _FP16_INFINITY))
