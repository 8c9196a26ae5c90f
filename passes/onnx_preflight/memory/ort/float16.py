"""Most float16 math runs in float32, on weights that are widened at load."""

from __future__ import annotations

import dataclasses

import onnx_ir as ir

from onnx_preflight.memory.ort.conversions import Conversions
from onnx_preflight.memory.ort.load import Derivation
from onnx_preflight.memory.program import VIEWS, Block, ProgramStep, Tensor

# Nearly all of them only move data.
_FLOAT16_KERNELS = VIEWS | frozenset(
    {"Cast", "Concat", "ConstantOfShape", "DequantizeLinear", "Expand", "Gather", "GatherElements"}
    | {"GatherND", "If", "LayerNormalization", "Loop", "QuantizeLinear", "Scan", "ScatterND"}
    | {"Shape", "Size", "Slice", "Split", "Transpose", "com.microsoft.MatMulNBits"}
)
_TYPED_BY_ATTRIBUTE = ("Cast", "ConstantOfShape")


def widen_float16(block: Block) -> list[Derivation]:
    """Put Casts around the steps that have no float16 kernel, and return the widened weights."""
    if not any(_is_float16(t) for step in block.steps for t in (*step.reads, *step.outputs)):
        return []
    casts = Conversions("Cast", _widened)
    weights: dict[Tensor, Tensor] = {}

    def operand(tensor: Tensor | None, node: ir.Node) -> Tensor | None:
        if tensor is None or not _is_float16(tensor):
            return tensor
        if tensor.constant:
            return weights.setdefault(tensor, _widened(tensor))
        return casts.read(tensor, node)

    in_float16 = _steps_in_float16(block)
    for step in block.steps:
        if step not in in_float16:
            step.inputs = [operand(tensor, step.node) for tensor in step.inputs]
            step.outputs = [casts.write(t) if _is_float16(t) else t for t in step.outputs]
        casts.append(step)
    casts.finish(block)
    return [Derivation([narrow], [wide]) for narrow, wide in weights.items()]


def _steps_in_float16(block: Block) -> set[ProgramStep]:
    """Those with a float16 kernel, except where all their neighbours run in float32."""
    able = [step for step in block.steps if step.op in _FLOAT16_KERNELS]
    made = {tensor for step in able for tensor in step.outputs}
    read = {*block.outputs, *(tensor for step in able for tensor in step.reads)}
    computed = {tensor for step in block.steps for tensor in step.outputs}

    def is_isolated(step: ProgramStep) -> bool:
        if step.bodies or step.op in _TYPED_BY_ATTRIBUTE or computed.isdisjoint(step.reads):
            return False
        operands, results = filter(_is_float16, step.reads), filter(_is_float16, step.outputs)
        return made.isdisjoint(operands) and read.isdisjoint(results)

    return {step for step in able if not is_isolated(step)}


def _is_float16(tensor: Tensor) -> bool:
    return tensor.dtype is ir.DataType.FLOAT16


def _widened(tensor: Tensor) -> Tensor:
    return dataclasses.replace(tensor, stored=None, dtype=ir.DataType.FLOAT)
