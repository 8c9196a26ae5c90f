"""The optimizer's first step: constants are folded, and no-ops and duplicates dropped."""

from __future__ import annotations

from collections.abc import Hashable

import onnx_ir as ir

from onnx_preflight.graph import RANDOM_OPS
from onnx_preflight.memory.ort.known_shapes import is_static
from onnx_preflight.memory.ort.load import Derivation
from onnx_preflight.memory.program import Block, ProgramStep, Tensor

_LARGEST_FOLD = 2**30
_NEVER_FOLDED = RANDOM_OPS | {"DequantizeLinear"}  # kept for the fusion of quantized ops


def fold_constants(block: Block) -> list[Derivation]:
    """Drop the steps that do not run, and return the weights that are computed in their place."""
    must_stay = {*block.outputs, *(tensor for step in block.steps for tensor in step.captured)}
    replacements: dict[Tensor | None, Tensor] = {}
    computed: dict[Hashable, ProgramStep] = {}
    kept, derived = [], []
    for step in block.steps:
        step.inputs = [replacements.get(tensor, tensor) for tensor in step.inputs]
        existing = _existing_results(step, computed)
        if existing is not None and must_stay.isdisjoint(step.outputs):
            replacements.update(zip(step.outputs, existing))
        elif _is_foldable(step):
            for tensor in step.outputs:
                tensor.constant = True
            derived.append(Derivation([t for t in step.reads if t.constant], step.outputs))
        else:
            kept.append(step)
    block.steps = kept
    return derived


def _existing_results(
    step: ProgramStep, computed: dict[Hashable, ProgramStep]
) -> list[Tensor] | None:
    """The tensors that already hold a step's results. A new computation joins `computed`."""
    source = step.input(0)
    if source is not None and len(step.outputs) == 1:
        keeps_type = step.op in ("Cast", "CastLike") and source.dtype == step.outputs[0].dtype
        if keeps_type or step.op in ("Identity", "Dropout"):
            return [source]
    if step.bodies or step.op in _NEVER_FOLDED:
        return None
    earlier = computed.setdefault(_signature(step), step)
    return None if earlier is step else earlier.outputs


def _signature(step: ProgramStep) -> Hashable:
    attributes = frozenset((name, _comparable(attr)) for name, attr in step.node.attributes.items())
    return step.op, tuple(step.inputs), len(step.outputs), attributes


def _comparable(attr: ir.Attr) -> Hashable:
    """Numbers and text compare by value. A tensor, which we do not read, equals only itself."""
    items = tuple(attr.value) if isinstance(attr.value, list | tuple) else (attr.value,)
    if all(isinstance(item, int | float | str | bytes) for item in items):
        return items
    return id(attr)


def _is_foldable(step: ProgramStep) -> bool:
    if step.bodies or step.op in _NEVER_FOLDED:
        return False
    if step.op == "Shape" and step.reads and is_static(step.reads[0].known):
        return True
    operands = step.reads[:1] if step.op == "CastLike" else step.reads  # the other gives a type
    if not all(tensor.constant for tensor in operands):
        return False
    sizes = [tensor.fixed_bytes for tensor in step.outputs]
    return all(size is not None and size <= _LARGEST_FOLD for size in sizes)
