"""The first rewrites: constants are folded, and idle or repeated nodes dropped."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import NamedTuple

import onnx_ir as ir

from onnx_preflight.graph import RANDOM_OPS
from onnx_preflight.memory.program import Block, Step, Tensor

_LARGEST_FOLD = 2**30
_NEVER_FOLDED = RANDOM_OPS | {"DequantizeLinear"}  # which waits for the fusion of quantized ops
_PLAIN = (int, float, str, bytes)


class Derived(NamedTuple):
    """Weights that are made at load, while `copies` copies of their sources exist."""

    sources: list[Tensor]
    results: list[Tensor]
    copies: int = 1


def derive(weight: Tensor, log: list[Derived], copies: int = 1) -> Tensor:
    """A new weight of the same shape."""
    made = dataclasses.replace(weight, stored=None)
    log.append(Derived([weight], [made], copies))
    return made


def fold(block: Block, log: list[Derived]) -> None:
    pinned = {*block.outputs, *(tensor for step in block.steps for tensor in step.captured)}
    same: dict[Tensor | None, Tensor] = {}
    seen: dict[Hashable, Step] = {}
    steps = []
    for step in block.steps:
        step.inputs = [same.get(tensor, tensor) for tensor in step.inputs]
        twins = _idle(step)
        if twins is None and not step.bodies and step.op not in _NEVER_FOLDED:
            earlier = seen.setdefault(_signature(step), step)
            twins = None if earlier is step else earlier.outputs
        if twins is not None and pinned.isdisjoint(step.outputs):
            same.update(zip(step.outputs, twins))
        elif _folds(step):
            for tensor in step.outputs:
                tensor.constant = True
            log.append(Derived([t for t in step.reads if t.constant], step.outputs))
        else:
            steps.append(step)
    block.steps = steps


def _idle(step: Step) -> list[Tensor] | None:
    """The input of a node that changes nothing."""
    source = step.input(0)
    if source is None or len(step.outputs) != 1:
        return None
    idle = step.op in ("Identity", "Dropout") or (
        step.op in ("Cast", "CastLike") and source.dtype == step.outputs[0].dtype
    )
    return [source] if idle else None


def _signature(step: Step) -> Hashable:
    def held(attr: ir.Attr) -> Hashable:
        value = tuple(attr.value) if isinstance(attr.value, list | tuple) else (attr.value,)
        return value if all(isinstance(x, _PLAIN) for x in value) else id(attr)

    attributes = frozenset((name, held(attr)) for name, attr in step.node.attributes.items())
    return step.op, tuple(step.inputs), len(step.outputs), attributes


def _folds(step: Step) -> bool:
    if step.bodies or step.op in _NEVER_FOLDED:
        return False
    if step.op == "Shape" and step.reads and step.reads[0].fact.count is not None:
        return True
    reads = step.reads[:1] if step.op == "CastLike" else step.reads
    if not all(tensor.constant for tensor in reads):
        return False
    sizes = [tensor.fixed_bytes for tensor in step.outputs]
    return all(size is not None and size <= _LARGEST_FOLD for size in sizes)
