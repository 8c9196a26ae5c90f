"""2-D convolutions, and the ops between them, work on channels in blocks (NCHWc).

That costs a copy of a tensor wherever the two layouts meet, and of each filter at load.
"""

from __future__ import annotations

import dataclasses

import onnx_ir as ir

from onnx_preflight.analysis import Int
from onnx_preflight.memory.ort.conversions import Conversions
from onnx_preflight.memory.ort.load import Derivation
from onnx_preflight.memory.program import Block, ProgramStep, Tensor

_BLOCK = 8  # channels, with AVX2. AVX-512 has 16, which pads a little more.
_CHANNEL_ALIGNMENT = 4
_FILTER_COPIES = 3  # a filter is unpacked, reordered and serialized on its way to the new weight
_FUSED_ACTIVATIONS = frozenset({"HardSigmoid", "Relu", "Sigmoid", "Tanh"})
_KEEP_BLOCKS = _FUSED_ACTIVATIONS | frozenset(
    {"BatchNormalization", "Gelu", "GlobalAveragePool", "GlobalMaxPool", "com.microsoft.QuickGelu"}
)


def block_channels(block: Block) -> list[Derivation]:
    """Move the steps that can to the blocked layout, and return the reordered filters."""
    reorders = Conversions("Reorder", _blocked)
    uses = block.count_uses()
    fusable_convs: dict[Tensor, ProgramStep] = {}  # by their result, which has only one reader
    filters: dict[Tensor, Tensor] = {}
    for step in block.steps:
        count = _count_blocked_inputs(step, reorders)
        if count is None:
            reorders.append(step)
            continue
        result = step.outputs[0]
        conv = next((fusable_convs[t] for t in step.reads if t in fusable_convs), None)
        step.inputs[:count] = [t and reorders.read(t, step.node) for t in step.inputs[:count]]
        step.outputs = [reorders.write(result)]
        if conv is not None and step.op in _FUSED_ACTIVATIONS:
            conv.outputs = step.outputs
            continue
        if conv is not None and conv.op == "Conv" and _is_plain_sum(step):
            _accumulate_into(conv, step)
        else:
            if step.op == "Conv" and (weight := step.input(1)):
                step = ProgramStep(step.op, step.node, step.inputs, step.outputs)  # a new index
                reordered = dataclasses.replace(weight, stored=None)
                step.inputs[1] = filters.setdefault(weight, reordered)
            reorders.append(step)
            conv = step if step.op == "Conv" else None
        if conv is not None and uses[result] == 1:
            fusable_convs[result] = conv
    reorders.finish(block)
    return [Derivation([old], [new], _FILTER_COPIES) for old, new in filters.items()]


def _blocked(tensor: Tensor) -> Tensor:
    """No annotation names its height and width, so the runtime knows them only as numbers."""
    known = tensor.known
    if known is not None and not all(isinstance(dim, int) for dim in known[2:]):
        known = None
    return dataclasses.replace(tensor, stored=None, channel_block=_BLOCK, known=known)


def _is_plain_sum(step: ProgramStep) -> bool:
    return step.op in ("Add", "Sum") and len(step.inputs) == 2 and _have_same_dims(step)


def _accumulate_into(conv: ProgramStep, add: ProgramStep) -> None:
    """The Conv takes the other addend as a fourth input, and adds its own result onto that."""
    addends = [tensor for tensor in add.inputs if tensor is not conv.outputs[0]]
    conv.op = "ConvSum"
    conv.inputs = [conv.input(0), conv.input(1), conv.input(2), *addends]
    conv.outputs = add.outputs


def _count_blocked_inputs(step: ProgramStep, reorders: Conversions) -> int | None:
    """How many leading inputs a step reads in blocks, or None if it stays as it is."""
    source = step.input(0)
    if source is None or len(step.outputs) != 1 or source.dtype is not ir.DataType.FLOAT:
        return None
    if len(source.dims) != 4 or len(step.outputs[0].dims) != 4:
        return None
    # The runtime reorders the input of these ops if it has to.
    if step.op == "Conv":
        return _count_for_conv(step)
    if step.op in ("MaxPool", "AveragePool"):
        return 1 if _is_multiple(source.dims[1], _BLOCK) else None
    # The others run in blocks only if their input already is in blocks.
    if not reorders.is_computed_as_twin(source):
        return None
    if step.op in _KEEP_BLOCKS or _is_blocked_resize(step):
        return 1
    if all(map(reorders.is_computed_as_twin, step.inputs)) and _joins_blocks(step):
        return len(step.inputs)
    return None


def _count_for_conv(step: ProgramStep) -> int | None:
    weight = step.input(1)
    if weight is None or not all(tensor.constant for tensor in step.reads[1:]):
        return None
    if not weight.fact.count or len(weight.dims) < 2:
        return None
    filters, channels = weight.dims[:2]
    groups = step.int_attr("group", 1)
    if groups <= 1 and isinstance(channels, int) and channels < _BLOCK:
        return 0  # an RGB image is read as it is, and only the result is in blocks
    if groups <= 1:
        suits = _is_multiple(channels, _CHANNEL_ALIGNMENT)
    elif channels == 1 and filters == groups:  # depthwise
        suits = _is_multiple(filters, _CHANNEL_ALIGNMENT)
    else:
        suits = _is_multiple(channels, _BLOCK) and _is_multiple(filters, groups * _BLOCK)
    return 1 if suits else None


def _is_blocked_resize(step: ProgramStep) -> bool:
    if step.op not in ("Resize", "Upsample") or not all(t.constant for t in step.reads[1:]):
        return False
    if step.op == "Upsample" or step.text_attr("mode", "nearest") != "nearest":
        return True
    is_asymmetric = step.text_attr("coordinate_transformation_mode") == "asymmetric"
    return is_asymmetric and step.text_attr("nearest_mode") == "floor"


def _joins_blocks(step: ProgramStep) -> bool:
    if step.op == "Concat":
        whole_blocks = all(_is_multiple(tensor.dims[1], _BLOCK) for tensor in step.reads)
        return whole_blocks and step.int_attr("axis") == 1
    return step.op in ("Add", "Sum") or (step.op == "Mul" and _have_same_dims(step))


def _have_same_dims(step: ProgramStep) -> bool:
    return len({tensor.dims for tensor in step.reads}) == 1


def _is_multiple(dim: Int, factor: int) -> bool:
    return isinstance(dim, int) and dim % factor == 0
