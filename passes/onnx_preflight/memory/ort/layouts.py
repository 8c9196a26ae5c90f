"""Rewrites that keep tensors in another form, and convert them only where the two forms meet."""

from __future__ import annotations

import dataclasses
from collections import Counter

import onnx_ir as ir

from onnx_preflight.memory.ort.folding import Derived, derive
from onnx_preflight.memory.program import VIEWS, Block, Step, Tensor

_BLOCK = 8  # channels, with AVX2. AVX-512 has 16, which pads a little more.
_CHANNEL_ALIGNMENT = 4
_FILTER_COPIES = 3  # a filter is unpacked, reordered and serialized on its way to the new weight
_FUSED_ACTIVATIONS = frozenset({"HardSigmoid", "Relu", "Sigmoid", "Tanh"})
_KEEPS_BLOCKS = _FUSED_ACTIVATIONS | {"BatchNormalization", "Gelu", "com.microsoft.QuickGelu"}
# The ops with a float16 kernel. Nearly all only move data.
_HALF_KERNELS = VIEWS | frozenset(
    {"Cast", "Concat", "ConstantOfShape", "DequantizeLinear", "Expand", "Gather", "GatherElements"}
    | {"GatherND", "If", "LayerNormalization", "Loop", "QuantizeLinear", "Scan", "ScatterND"}
    | {"Shape", "Size", "Slice", "Split", "Transpose"}
)


class _Twins:
    """Builds a block's new steps, in which a tensor may have a twin in the other form."""

    def __init__(self, block: Block, op: str, /, **form: object) -> None:
        self.steps: list[Step] = []
        self.native: dict[Tensor | None, Tensor] = {}  # computed in the other form
        self._converted: dict[Tensor, Tensor] = {}
        self._back: list[Step] = []
        self._block, self._op, self._form = block, op, form

    def twin(self, tensor: Tensor) -> Tensor:
        return dataclasses.replace(tensor, stored=None, **self._form)  # type: ignore[arg-type]

    def read(self, tensor: Tensor, node: ir.Node) -> Tensor:
        if tensor in self.native:
            return self.native[tensor]
        if tensor not in self._converted:
            self._converted[tensor] = self.twin(tensor)
            self.steps.append(Step(self._op, node, [tensor], [self._converted[tensor]]))
        return self._converted[tensor]

    def write(self, tensor: Tensor, node: ir.Node) -> Tensor:
        self.native[tensor] = self.twin(tensor)
        self._back.append(Step(self._op, node, [self.native[tensor]], [tensor]))
        return self.native[tensor]

    def finish(self) -> None:
        used = {*self._block.outputs, *(t for step in self.steps for t in step.reads)}
        back = [Step(s.op, s.node, s.inputs, s.outputs) for s in self._back if s.outputs[0] in used]
        after = {step.inputs[0]: step for step in back}
        self._block.steps = [
            placed
            for step in self.steps
            for placed in (step, *(after[t] for t in step.outputs if t in after))
        ]


def widen_halves(block: Block, log: list[Derived]) -> None:
    """Most float16 math runs in float32, on weights that are widened at load."""
    twins = _Twins(block, "Cast", dtype=ir.DataType.FLOAT)
    weights: dict[Tensor, Tensor] = {}

    def wide(tensor: Tensor | None, node: ir.Node) -> Tensor | None:
        if tensor is None or tensor.dtype is not ir.DataType.FLOAT16:
            return tensor
        if tensor.constant and tensor not in weights:
            weights[tensor] = twins.twin(tensor)
            log.append(Derived([tensor], [weights[tensor]]))
        return weights.get(tensor) or twins.read(tensor, node)

    for step in block.steps:
        if step.op not in _HALF_KERNELS and not step.op.startswith("com.microsoft.MatMulNBits"):
            step.inputs = [wide(tensor, step.node) for tensor in step.inputs]
            step.outputs = [
                twins.write(t, step.node) if t.dtype is ir.DataType.FLOAT16 else t
                for t in step.outputs
            ]
        twins.steps.append(step)
    twins.finish()


def block_channels(block: Block, log: list[Derived]) -> None:
    """2-D convolutions, and the ops between them, work on channels in blocks (NCHWc)."""
    twins = _Twins(block, "Reorder", block=_BLOCK)
    uses = Counter([*block.outputs, *(t for step in block.steps for t in step.reads)])
    convs: dict[Tensor | None, Step] = {}  # those that could still take in the node after them
    filters: dict[Tensor, Tensor] = {}
    for step in block.steps:
        count = _blocked_inputs(step, twins)
        if count is None:
            twins.steps.append(step)
            continue
        result = step.outputs[0]
        host = next((convs[t] for t in step.reads if t in convs and uses[t] == 1), None)
        step.inputs[:count] = [t and twins.read(t, step.node) for t in step.inputs[:count]]
        step.outputs = [twins.write(result, step.node)]
        adds = step.op in ("Add", "Sum") and count == 2 and _same_dims(step)
        if host is not None and (step.op in _FUSED_ACTIVATIONS or (adds and host.op == "Conv")):
            others = [t for t in step.inputs[:count] if t is not host.outputs[0]]
            host.inputs = [*host.inputs, None, None][: 3 if adds else len(host.inputs)] + others
            host.outputs = step.outputs
            if adds:
                host.op, convs[result] = "ConvSum", host
            continue
        if step.op in ("Conv", "FusedConv") and (weight := step.inputs[1]):
            if weight not in filters:
                filters[weight] = derive(weight, log, _FILTER_COPIES)
            step = Step(step.op, step.node, step.inputs, step.outputs)
            step.inputs[1] = filters[weight]
            if step.op == "Conv":
                convs[result] = step
        twins.steps.append(step)
    twins.finish()


def _blocked_inputs(step: Step, twins: _Twins) -> int | None:
    """How many leading inputs a step reads in blocks, or None if it stays as it is."""
    source = step.input(0)
    if source is None or len(step.outputs) != 1 or source.dtype is not ir.DataType.FLOAT:
        return None
    dims, result = source.fact.dims or (), step.outputs[0].fact.dims or ()
    if len(dims) != 4 or len(result) != 4:
        return None
    if step.op in ("Conv", "FusedConv"):
        return _blocked_conv(step)
    if step.op in ("MaxPool", "AveragePool"):
        return 1 if _whole(dims[1], _BLOCK) else None
    if source not in twins.native:
        return None
    if step.op in _KEEPS_BLOCKS or step.op in ("GlobalAveragePool", "GlobalMaxPool"):
        return 1
    if step.op in ("Resize", "Upsample"):
        nearest = step.attr("mode", "nearest") == "nearest"
        plain = step.op == "Upsample" or (
            step.attr("coordinate_transformation_mode") == "asymmetric"
            and step.attr("nearest_mode") == "floor"
        )
        return 1 if (plain or not nearest) and all(t.constant for t in step.reads[1:]) else None
    if not all(tensor in twins.native for tensor in step.inputs):
        return None
    if step.op == "Concat":
        whole = all(_whole((t.fact.dims or ())[1], _BLOCK) for t in step.reads)
        return len(step.inputs) if whole and step.attr("axis") == 1 else None
    blocked = step.op in ("Add", "Sum") or (step.op == "Mul" and _same_dims(step))
    return len(step.inputs) if blocked else None


def _blocked_conv(step: Step) -> int | None:
    weight = step.input(1)
    if weight is None or not all(t.constant for t in step.reads[1:]) or not weight.fact.count:
        return None
    filters, channels, *_ = (*(weight.fact.dims or ()), 0, 0)
    groups = step.attr("group", 1)
    if groups <= 1:
        return 0 if channels < _BLOCK else 1 if _whole(channels, _CHANNEL_ALIGNMENT) else None
    if channels == 1 and filters == groups:
        return 1 if _whole(filters, _CHANNEL_ALIGNMENT) else None
    return 1 if _whole(channels, _BLOCK) and _whole(filters, groups * _BLOCK) else None


def _same_dims(step: Step) -> bool:
    return len({tensor.fact.dims for tensor in step.reads}) == 1


def _whole(dim: object, multiple: int) -> bool:
    return isinstance(dim, int) and dim % multiple == 0
