"""Most float16 math runs in float32, on weights that are widened at load."""

from __future__ import annotations

import dataclasses

import onnx_ir as ir

from onnx_preflight.memory.ort.conversions import Conversions
from onnx_preflight.memory.ort.load import Derivation
from onnx_preflight.memory.program import VIEWS, Block, Tensor

# Nearly all of them only move data.
_FLOAT16_KERNELS = VIEWS | frozenset(
    {"Cast", "Concat", "ConstantOfShape", "DequantizeLinear", "Expand", "Gather", "GatherElements"}
    | {"GatherND", "If", "LayerNormalization", "Loop", "QuantizeLinear", "Scan", "ScatterND"}
    | {"Shape", "Size", "Slice", "Split", "Transpose", "com.microsoft.MatMulNBits"}
)


def widen_float16(block: Block) -> list[Derivation]:
    """Put Casts around the steps that have no float16 kernel, and return the widened weights."""
    casts = Conversions("Cast", _widened)
    weights: dict[Tensor, Tensor] = {}

    def operand(tensor: Tensor | None, node: ir.Node) -> Tensor | None:
        if tensor is None or not _is_float16(tensor):
            return tensor
        if tensor.constant:
            return weights.setdefault(tensor, _widened(tensor))
        return casts.read(tensor, node)

    for step in block.steps:
        if step.op not in _FLOAT16_KERNELS:
            step.inputs = [operand(tensor, step.node) for tensor in step.inputs]
            step.outputs = [casts.write(t) if _is_float16(t) else t for t in step.outputs]
        casts.append(step)
    casts.finish(block)
    return [Derivation([narrow], [wide]) for narrow, wide in weights.items()]


def _is_float16(tensor: Tensor) -> bool:
    return tensor.dtype is ir.DataType.FLOAT16


def _widened(tensor: Tensor) -> Tensor:
    return dataclasses.replace(tensor, stored=None, dtype=ir.DataType.FLOAT)
