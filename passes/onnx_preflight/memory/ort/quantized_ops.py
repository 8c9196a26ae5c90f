"""The fusions that let an op after DequantizeLinear run on the quantized data itself.

No other fusion is simulated: the tensors that they save are seldom those alive at the peak.
"""

from __future__ import annotations

import dataclasses

from onnx_preflight.memory.ort.load import Derivation
from onnx_preflight.memory.program import Block, ProgramStep, Tensor

_QUANTIZED_KERNELS = frozenset(
    {"Add", "AveragePool", "Concat", "Conv", "Gather", "Gemm", "GlobalAveragePool", "LeakyRelu"}
    | {"MatMul", "MaxPool", "Mul", "Reshape", "Resize", "Sigmoid", "Softmax", "Transpose"}
)


def fuse_quantized_ops(block: Block) -> None:
    """Make one step, such as `QConv`, of each such group, so that its floats never exist."""
    uses = block.count_uses()
    producers: dict[Tensor | None, ProgramStep] = {}
    kept: dict[ProgramStep, None] = {}  # a set that keeps its order
    for step in block.steps:
        core = producers.get(step.input(0)) if step.op == "QuantizeLinear" else None
        if core and uses[core.outputs[0]] == 1 and (raw := _quantized_operands(core, producers)):
            inputs = [tensor and raw.get(tensor, tensor) for tensor in core.inputs]
            uses.subtract([*core.reads, *step.reads])
            step = ProgramStep(f"Q{core.op}", core.node, inputs, step.outputs)
            uses.update(step.reads)
            kept.pop(core, None)
            for dequantized in raw:
                if not uses[dequantized]:
                    kept.pop(producers[dequantized], None)
        kept[step] = None
        producers.update(dict.fromkeys(step.outputs, step))
    block.steps = list(kept)


def _quantized_operands(
    step: ProgramStep, producers: dict[Tensor | None, ProgramStep]
) -> dict[Tensor, Tensor | None]:
    """What each float operand is dequantized from. Empty if the step has to run on floats."""
    if step.op not in _QUANTIZED_KERNELS:
        return {}
    found = {}
    for tensor in step.reads:
        if tensor.dtype is None or not tensor.dtype.is_floating_point():
            continue
        producer = producers.get(tensor)
        if producer is not None and producer.op == "DequantizeLinear":
            found[tensor] = producer.input(0)
        elif not tensor.constant:
            return {}
    return found


def fuse_dequantized_weights(block: Block) -> list[Derivation]:
    """Make a MatMulNBits of each product with a dequantized weight, and return the new weights.

    A product with a Transpose of such a weight becomes a FusedMatMul instead. That is a new node,
    which changes the order: it runs before the next weight is dequantized.
    """
    uses = block.count_uses()
    producers: dict[Tensor | None, ProgramStep] = {
        t: step for step in block.steps for t in step.outputs
    }
    dropped: set[ProgramStep] = set()
    derived = []

    def only_producer(tensor: Tensor | None, op: str) -> ProgramStep | None:
        step = producers.get(tensor)
        return step if step and tensor and step.op == op and uses[tensor] == 1 else None

    for position, step in enumerate(block.steps):
        if not _is_plain_product(step):
            continue
        source = only_producer(step.input(1), "DequantizeLinear")
        transpose = only_producer(step.input(1), "Transpose")
        if source and _suits_low_bit_kernel(source):
            repacked = [dataclasses.replace(tensor, stored=None) for tensor in source.reads]
            # A second copy of each lasts until the optimizer is done.
            spare = [dataclasses.replace(tensor) for tensor in repacked]
            derived.append(Derivation(source.reads, [*spare, *repacked]))
            inputs = [step.input(0), *repacked, *step.inputs[2:]]
            block.steps[position] = ProgramStep("MatMulNBits", step.node, inputs, step.outputs)
            dropped.add(source)
        elif transpose and only_producer(transpose.input(0), "DequantizeLinear"):
            inputs = [step.input(0), transpose.input(0), *step.inputs[2:]]
            block.steps[position] = ProgramStep("FusedMatMul", step.node, inputs, step.outputs)
            dropped.add(transpose)
    block.steps = [step for step in block.steps if step not in dropped]
    return derived


def _is_plain_product(step: ProgramStep) -> bool:
    is_transposed = step.int_attr("transA") or step.int_attr("transB")
    return step.op == "MatMul" or (step.op == "Gemm" and not is_transposed)


def _suits_low_bit_kernel(dequantize: ProgramStep) -> bool:
    """A constant matrix of up to 8 bits, scaled as a whole, by column, or in blocks of rows."""
    weight, scale = dequantize.input(0), dequantize.input(1)
    if weight is None or scale is None or not all(t.constant for t in dequantize.reads):
        return False
    is_narrow = (
        weight.dtype is not None and weight.dtype.is_integer() and weight.dtype.bitwidth <= 8
    )
    if len(weight.dims) != 2 or not is_narrow:
        return False
    axis, block_size = dequantize.int_attr("axis", 1) % 2, dequantize.int_attr("block_size")
    if block_size:
        return axis == 0 and block_size >= 16 and block_size.bit_count() == 1
    return axis == 1 or scale.fact.count == 1
