"""The weights' way from the file to the kernels, with every copy that is made of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import onnx_ir as ir

from onnx_preflight.memory.ort.allocators import Chunk, Malloc
from onnx_preflight.memory.ort.folding import Derived
from onnx_preflight.memory.ort.kernels import packed_weights
from onnx_preflight.memory.program import Block, Tensor
from onnx_preflight.storage.tensors import FileTensor

_READ_BUFFER = 4 << 20


class Load:
    """Plays the load against the C allocator.

    Args:
        weights: Those in the file, in its order.
        rounds: What each rewrite derives. It frees what it has made needless only when it ends.

    Attributes:
        peak, resident: The bytes at the worst moment, and at the end.
        held: The part of `resident` that is still in use.
        mapped: The weights that stay in their data file, and count only once a kernel reads them.
        copied: The bytes written for each reason.
    """

    def __init__(
        self, program: Block, weights: Sequence[Tensor], rounds: Sequence[Sequence[Derived]]
    ) -> None:
        self._malloc, self._chunks = Malloc(), dict[Tensor, Chunk]()
        self.copied = dict.fromkeys(("inline", "folded", "prepacked"), 0)
        steps = [step for block in program.walk() for step in block.steps]
        uses = Counter(tensor for step in steps for tensor in step.inputs if tensor is not None)
        uses.update(tensor for block in program.walk() for tensor in block.outputs)
        self._parse([weight for weight in weights if not _is_external(weight)])
        for index, derived in enumerate(rounds):
            self._derive(derived)
            later = {t for future in rounds[index + 1 :] for made in future for t in made.sources}
            for tensor in [t for t in self._chunks if not uses[t] and t not in later]:
                self._malloc.release(self._chunks.pop(tensor))
        for step in sorted(steps, key=lambda step: step.index):
            for weight in packed_weights(step):
                uses[weight] -= 1
                self._pack(weight, needed=uses[weight] > 0)
        self.mapped = {weight for weight in weights if uses[weight] and _is_external(weight)}
        self.held = self.copied["prepacked"] + sum(size for _, size in self._chunks.values())
        self.peak, self.resident = self._malloc.peak, self._malloc.resident

    def _parse(self, inline: Sequence[Tensor]) -> None:
        """Protobuf reads every tensor, and then each moves to aligned memory."""
        self.copied["inline"] = sum(map(weight_bytes, inline))
        buffer = self._malloc.allocate(min(self.copied["inline"], _READ_BUFFER))
        parsed = [self._malloc.allocate(weight_bytes(weight)) for weight in inline]
        self._malloc.release(buffer)
        for weight, chunk in zip(inline, parsed):
            self._chunks[weight] = self._malloc.allocate(chunk[1])
            self._malloc.release(chunk)

    def _derive(self, derived: Sequence[Derived]) -> None:
        for sources, results, copies in derived:
            passing = [self._malloc.allocate(weight_bytes(t)) for t in sources * copies]
            for tensor in results:
                self._chunks[tensor] = self._malloc.allocate(weight_bytes(tensor))
                self.copied["folded"] += weight_bytes(tensor)
            for chunk in passing:
                self._malloc.release(chunk)

    def _pack(self, weight: Tensor, *, needed: bool) -> None:
        size = weight_bytes(weight)
        pages = self._malloc.map(size if _is_external(weight) else 0)
        self._malloc.allocate(size)
        self._malloc.unmap(pages)
        self.copied["prepacked"] += size
        if not needed and weight in self._chunks:
            self._malloc.release(self._chunks.pop(weight))


def weight_bytes(weight: Tensor) -> int:
    if weight.stored is not None and weight.stored.dtype is ir.DataType.STRING:
        return weight.stored.nbytes
    return weight.fixed_bytes or 0


def _is_external(weight: Tensor) -> bool:
    stored = weight.stored
    return (
        stored.span.external
        if isinstance(stored, FileTensor)
        else isinstance(stored, ir.ExternalTensor)
    )
