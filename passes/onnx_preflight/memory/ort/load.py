"""The weights' way from the file to the kernels, with every copy that is made of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_preflight.memory.heap import HeapChunk
from onnx_preflight.memory.ort.allocators import Malloc
from onnx_preflight.memory.ort.kernels import packed_weights
from onnx_preflight.memory.program import Block, Tensor
from onnx_preflight.storage import FileTensor

_READ_BUFFER = 4 << 20


@dataclass(frozen=True)
class Derivation:
    """Weights that are made at load, while `copies` more copies of their sources exist."""

    sources: list[Tensor]
    results: list[Tensor]
    copies: int = 1


@dataclass
class CopiedBytes:
    """The bytes that the load writes, by reason."""

    inline: int = 0
    folded: int = 0
    prepacked: int = 0


class Load:
    """Plays the load against the C allocator: parsing, the optimizer's rounds, then prepacking.

    Args:
        program: As the optimizer leaves it.
        weights: Those in the file, in its order.
        rounds: What each step of the optimizer derives.
        prepack: Whether kernels copy weights into a layout of their own.

    Attributes:
        peak, resident: The bytes at the worst moment, and at the end.
        held: The part of `resident` that is still in use.
        mapped: The weights that stay in their data file, and count only once a kernel reads them.
    """

    def __init__(
        self,
        program: Block,
        weights: Sequence[Tensor],
        rounds: Sequence[Sequence[Derivation]],
        *,
        prepack: bool,
    ) -> None:
        self._malloc = Malloc()
        self._chunks: dict[Tensor, HeapChunk] = {}
        self.copied = CopiedBytes()
        steps = [step for block in program.walk() for step in block.steps]
        self._uses = Counter(tensor for step in steps for tensor in step.inputs)
        self._uses.update(tensor for block in program.walk() for tensor in block.outputs)

        self._parse([weight for weight in weights if not _is_external(weight)])
        for index, derivations in enumerate(rounds):
            for derivation in derivations:
                self._derive(derivation)
            # Only when a round ends does it free what it has made needless.
            self._release_unused(rounds[index + 1 :])
        if prepack:
            for step in sorted(steps, key=lambda step: step.index):
                for weight in packed_weights(step):
                    self._pack(weight)

        self.mapped = {weight for weight in weights if self._uses[weight] and _is_external(weight)}
        self.held = self.copied.prepacked + sum(chunk.size for chunk in self._chunks.values())
        self.peak, self.resident = self._malloc.peak, self._malloc.resident

    def _parse(self, inline: Sequence[Tensor]) -> None:
        """Protobuf reads every tensor, and then each moves to aligned memory."""
        self.copied.inline = sum(map(weight_bytes, inline))
        buffer = self._malloc.allocate(min(self.copied.inline, _READ_BUFFER))
        parsed = [self._malloc.allocate(weight_bytes(weight)) for weight in inline]
        self._malloc.release(buffer)
        for weight, chunk in zip(inline, parsed):
            self._chunks[weight] = self._malloc.allocate(chunk.size)
            self._malloc.release(chunk)

    def _derive(self, derivation: Derivation) -> None:
        sources = derivation.sources * derivation.copies
        copies = [self._malloc.allocate(weight_bytes(tensor)) for tensor in sources]
        for tensor in derivation.results:
            self._chunks[tensor] = self._malloc.allocate(weight_bytes(tensor))
            self.copied.folded += weight_bytes(tensor)
        for chunk in copies:
            self._malloc.release(chunk)

    def _release_unused(self, later_rounds: Sequence[Sequence[Derivation]]) -> None:
        sources = {t for later in later_rounds for derivation in later for t in derivation.sources}
        for tensor in list(self._chunks):
            if not self._uses[tensor] and tensor not in sources:
                self._malloc.release(self._chunks.pop(tensor))

    def _pack(self, weight: Tensor) -> None:
        """Each kernel packs a copy of its own. The last one to do so frees the original."""
        size = weight_bytes(weight)
        file_pages = self._malloc.map(size if _is_external(weight) else 0)
        self._malloc.allocate(size)
        self._malloc.unmap(file_pages)
        self.copied.prepacked += size
        self._uses[weight] -= 1
        if self._uses[weight] <= 0 and weight in self._chunks:
            self._malloc.release_aligned(self._chunks.pop(weight))


def weight_bytes(weight: Tensor) -> int:
    if weight.stored is not None and weight.stored.dtype is ir.DataType.STRING:
        return weight.stored.nbytes
    return weight.fixed_bytes or 0


def _is_external(weight: Tensor) -> bool:
    if isinstance(weight.stored, FileTensor):
        return weight.stored.span.external
    return isinstance(weight.stored, ir.ExternalTensor)
