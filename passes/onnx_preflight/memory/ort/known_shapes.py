"""The shapes that the runtime knows at load, which decide what may share a buffer.

It joins the stored annotations with ONNX's inference, which has numbers and names but no
arithmetic, and reads an operand such as a Reshape target only if that is constant.
"""

from __future__ import annotations

from typing import NamedTuple

from onnx_preflight.analysis import (
    MAX_ELEMENTS,
    Analysis,
    Fact,
    Int,
    Origin,
    Symbol,
    infer_with_onnx,
    symbol,
)
from onnx_preflight.dims import real_name
from onnx_preflight.memory.program import Block, KnownShape, ProgramStep, Tensor


class SizeKey(NamedTuple):
    """Equal for tensors that the runtime knows to be the same size."""

    bitwidth: int
    shape: KnownShape


def size_key(tensor: Tensor) -> SizeKey | None:
    if not is_known(tensor.known) or tensor.dtype is None or tensor.dtype.is_string():
        return None
    return SizeKey(tensor.dtype.bitwidth, tensor.known or ())


def is_known(shape: KnownShape | None) -> bool:
    return shape is not None and None not in shape


def is_static(shape: KnownShape | None) -> bool:
    return shape is not None and all(isinstance(dim, int) for dim in shape)


def note_known_shapes(program: Block, facts: Analysis, *, folds: bool) -> None:
    """Set `known` on every tensor. A runtime that `folds` constants can read more operands."""
    readable: set[Tensor] = set()
    for block in program.walk():
        for tensor in block.inputs:
            tensor.known = _annotated(tensor)
        for weight in block.weights:
            weight.known = _proven(weight) if weight.constant else _annotated(weight)
        readable.update(weight for weight in block.weights if weight.constant)
        for step in block.steps:
            _note_results(step, facts, readable)
            if folds and _is_folded(step, readable):
                readable.update(step.outputs)


def _is_folded(step: ProgramStep, readable: set[Tensor]) -> bool:
    if step.op == "Shape":
        return all(is_static(tensor.known) for tensor in step.reads)
    return not step.bodies and readable.issuperset(step.reads)


def _note_results(step: ProgramStep, facts: Analysis, readable: set[Tensor]) -> None:
    for tensor in step.outputs:
        # Skip the slow inference for shape arithmetic, where it agrees with the analysis.
        is_tiny = tensor.fact.elements is not None and len(tensor.fact.elements) <= MAX_ELEMENTS
        tensor.known = _proven(tensor) if is_tiny else _annotated(tensor)
    # Skip it for an unknown rank too, which may be huge: each Gather can double a rank.
    if all(_is_fully_stated(tensor) or tensor.fact.dims is None for tensor in step.outputs):
        return
    for tensor, inferred in inferred_shapes(step, facts, readable).items():
        tensor.known = joined(tensor.known, inferred)


def _is_fully_stated(tensor: Tensor) -> bool:
    """Whether inference can add nothing. It can find the number behind a name such as `unk__7`."""
    dims = zip(tensor.known or (), tensor.dims)
    names_a_number = any(isinstance(stated, str) and isinstance(dim, int) for stated, dim in dims)
    return is_known(tensor.known) and not names_a_number


def inferred_shapes(
    step: ProgramStep, facts: Analysis, readable: set[Tensor]
) -> dict[Tensor, KnownShape | None]:
    """What the runtime infers of a step's results, if it can read the data of `readable`."""
    return dict.fromkeys(step.outputs) | dict(zip(step.outputs, _inferred(step, facts, readable)))


def _inferred(step: ProgramStep, facts: Analysis, readable: set[Tensor]) -> list[KnownShape | None]:
    results: list[Fact] = []
    if step.node.graph is not None and facts.covers(step.node.graph):
        call = facts.call(step.node)
        call.inputs = [None if t is None else _as_seen(t, t in readable) for t in step.inputs]
        named = zip(step.node.outputs, infer_with_onnx(call, rank_only=False))
        results = [fact for value, fact in named if value.name != ""]
    if results and all(fact.dims is not None for fact in results):
        return [tuple(map(_number_or_name, fact.dims or ())) for fact in results]
    # `infer_with_onnx` has no answer for contrib ops and Squeeze, but the runtime has.
    keeps_dims = step.op == "Squeeze" or bool(step.node.domain)
    if keeps_dims and all(is_known(tensor.known) for tensor in step.reads):
        return list(map(_proven, step.outputs))
    return []


def _as_seen(tensor: Tensor, is_readable: bool) -> Fact:
    if is_readable:
        return tensor.fact
    if tensor.known is None:
        return Fact(tensor.dtype)
    dims = (symbol(d, 0, 2, Origin.INPUT) if isinstance(d, str) else d for d in tensor.known)
    return Fact(tensor.dtype, tuple(dims))


def joined(stated: KnownShape | None, inferred: KnownShape | None) -> KnownShape | None:
    """An inferred number overrules a stated name, and a stated name an inferred one."""
    if stated is None or inferred is None or len(stated) != len(inferred):
        return inferred if stated is None else stated
    return tuple(
        new if old is None or isinstance(new, int) else old for old, new in zip(stated, inferred)
    )


def _proven(tensor: Tensor) -> KnownShape | None:
    return None if tensor.fact.dims is None else tuple(map(_number_or_name, tensor.fact.dims))


def _annotated(tensor: Tensor) -> KnownShape | None:
    if tensor.value.shape is None:
        return None
    return tuple(d if isinstance(d, int) and d >= 0 else real_name(d) for d in tensor.value.shape)


def _number_or_name(dim: Int | None) -> int | str | None:
    if isinstance(dim, int):
        return dim
    return dim.name if isinstance(dim, Symbol) and dim.origin is Origin.INPUT else None
