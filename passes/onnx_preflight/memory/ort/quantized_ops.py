"""An op between DequantizeLinear and QuantizeLinear runs on the quantized data itself.

No other fusion is simulated: the tensors that they save are seldom those alive at the peak.
"""

from __future__ import annotations

from onnx_preflight.memory.program import Block, Step, Tensor

_QUANTIZED_KERNELS = frozenset(
    {"Add", "AveragePool", "Concat", "Conv", "Gather", "Gemm", "GlobalAveragePool", "LeakyRelu"}
    | {"MatMul", "MaxPool", "Mul", "Reshape", "Resize", "Sigmoid", "Softmax", "Transpose"}
)


def fuse_quantized_ops(block: Block) -> None:
    """Make one step, such as `QConv`, of each such group, so that its floats never exist."""
    uses = block.count_uses()
    producers: dict[Tensor | None, Step] = {}
    kept: dict[Step, None] = {}  # a set that keeps its order
    for step in block.steps:
        core = producers.get(step.input(0)) if step.op == "QuantizeLinear" else None
        if core and uses[core.outputs[0]] == 1 and (raw := _quantized_operands(core, producers)):
            inputs = [tensor and raw.get(tensor, tensor) for tensor in core.inputs]
            uses.subtract([*core.reads, *step.reads])
            step = Step(f"Q{core.op}", core.node, inputs, step.outputs)
            uses.update(step.reads)
            kept.pop(core, None)
            for dequantized in raw:
                if not uses[dequantized]:
                    kept.pop(producers[dequantized], None)
        kept[step] = None
        producers.update(dict.fromkeys(step.outputs, step))
    block.steps = list(kept)


def _quantized_operands(
    step: Step, producers: dict[Tensor | None, Step]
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
