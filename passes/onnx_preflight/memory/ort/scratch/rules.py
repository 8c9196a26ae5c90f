"""The table of rules, and the ops that are known to need none."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx

from onnx_preflight.memory.ort.kernels import kernel_of
from onnx_preflight.memory.program import ProgramStep, Tensor
from onnx_preflight.memory.tensor_sizes import TensorSizes

FLOAT = 4  # bytes
INDEX = 8

# A standard op up to this opset that has no rule needs almost no scratch memory.
_SURVEYED_OPSET = 24
_CANNOT_BE_BOUNDED = frozenset({"ImageDecoder", "SequenceMap"})
_CONTRIB_WITHOUT_SCRATCH = frozenset(
    {"CDist", "DequantizeLinear", "EmbedLayerNormalization", "ExpandDims", "FusedGemm", "Gelu"}
    | {"GatherBlockQuantized", "MatMulIntegerToFloat", "NhwcMaxPool", "QLinearAdd", "QLinearMul"}
    | {"QLinearConcat", "QLinearGlobalAveragePool", "QLinearLeakyRelu", "QLinearSigmoid"}
    | {"QEmbedLayerNormalization", "QuantizeLinear", "QuickGelu", "Range", "RotaryEmbedding"}
    | {"SimplifiedLayerNormalization", "SkipLayerNormalization"}
    | {"SkipSimplifiedLayerNormalization", "Trilu"}
)


@dataclass(frozen=True)
class Scratch:
    """What a kernel takes besides its results, and returns before it ends.

    Attributes:
        arena: The buffers that it takes from the arena after its results.
        arena_first: Those that it takes before its results, which decides where these land.
        malloc: The bytes of its C++ containers, which come on top of the arena.
    """

    arena: Sequence[int] = ()
    arena_first: Sequence[int] = ()
    malloc: int = 0


NOTHING = Scratch()


class _UnknownShape(Exception):
    """A rule needs a shape whose rank is unknown."""


@dataclass(frozen=True)
class Kernel:
    """A step at one size of each dim, as a rule sees it."""

    step: ProgramStep
    sizes: TensorSizes
    opset: int

    @property
    def op(self) -> str:
        return kernel_of(self.step)

    @property
    def result_shape(self) -> tuple[int, ...]:
        return self._shape(self.step.outputs[0])

    @property
    def result_bytes(self) -> int:
        return self.sizes.bytes(self.step.outputs[0])

    @property
    def has_shapes(self) -> bool:
        tensors = (*self.step.reads, *self.step.outputs)
        return all(self.sizes.shape(tensor) is not None for tensor in tensors)

    def shape(self, index: int) -> tuple[int, ...]:
        return self._shape(self.step.input(index))

    def count(self, index: int) -> int:
        return math.prod(self.shape(index))

    def bytes(self, index: int) -> int:
        tensor = self.step.input(index)
        return 0 if tensor is None else self.sizes.bytes(tensor)

    def _shape(self, tensor: Tensor | None) -> tuple[int, ...]:
        shape = None if tensor is None else self.sizes.shape(tensor)
        if shape is None:
            raise _UnknownShape
        return shape


Rule = Callable[[Kernel], Scratch]
_RULES: dict[str, Rule] = {}


def rule(*ops: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        _RULES.update(dict.fromkeys(ops, function))
        return function

    return register


def scratch_of(step: ProgramStep, sizes: TensorSizes, opset: int) -> Scratch | None:
    """None if the op is unknown, or a shape that decides its scratch memory."""
    node = step.node
    if node.domain not in ("", "ai.onnx.ml", "com.microsoft"):
        return None
    if found := _RULES.get(kernel_of(step).removeprefix("ai.onnx.ml.")):
        try:
            return found(Kernel(step, sizes, opset))
        except (_UnknownShape, IndexError, ZeroDivisionError):  # the last two: a malformed node
            return None
    is_standard = onnx.defs.has(node.op_type, _SURVEYED_OPSET, node.domain)
    is_known = is_standard or node.op_type in _CONTRIB_WITHOUT_SCRATCH
    return NOTHING if is_known and node.op_type not in _CANNOT_BE_BOUNDED else None
