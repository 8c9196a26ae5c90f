"""Stored annotations, held against what is proven."""

from __future__ import annotations

import re
from collections.abc import Iterator

import onnx_ir as ir

from onnx_preflight.analysis.facts import MAX_DIM, SENTINEL
from onnx_preflight.analysis.result import Analysis
from onnx_preflight.analysis.symbolic import Atom, Expr, Int, Origin, differ, evaluate, symbols_of
from onnx_preflight.dims import real_name
from onnx_preflight.graph import is_op, subgraphs

_NEAR = 4096  # a sentinel is often off by a small offset


def annotated_values(facts: Analysis) -> Iterator[ir.Value]:
    """The values whose annotation is a claim about a result, not a part of the interface."""
    for graph in facts.graphs():
        for node in graph:
            for value in node.outputs:
                if value.name and (value.type is not None or not is_op(node, "Constant")):
                    yield value
            if is_op(node, "Loop"):
                for body in subgraphs(node):
                    yield from (state for state in body.inputs[2:] if state.shape is not None)


def fault(value: ir.Value, facts: Analysis) -> str | None:
    """What is wrong with a value's annotation, in words."""
    fact, shape = facts[value], value.shape
    if not isinstance(value.type, ir.TensorType | None) or fact.container is not None:
        return None
    if None not in (value.dtype, fact.dtype) and value.dtype != fact.dtype:
        return f"{value.name} is annotated as {value.dtype} but is {fact.dtype}"
    if shape is None:
        return None
    if fact.dims is not None and len(fact.dims) != len(shape):
        return f"{value.name} is annotated with rank {len(shape)} but has rank {len(fact.dims)}"
    stated = Stated(value, facts)
    for axis, proven in enumerate(stated.proven):
        if stated.is_wrong(axis):
            truth = "no tensor is that long" if proven is None else f"it is {proven}"
            return f"axis {axis} of {value.name} is annotated as {shape[axis]}, but {truth}"
    return None


class Stated:
    """One value's annotated dims beside the proven ones. A proven rank wins."""

    def __init__(self, value: ir.Value, facts: Analysis) -> None:
        self._facts = facts
        dims, stated = facts[value].dims, tuple(value.shape or ())
        self.proven: tuple[Int | None, ...] = (None,) * len(stated) if dims is None else dims
        self._stated = stated if len(stated) == len(self.proven) else None

    def kept(self, axis: int) -> int | str | None:
        """The annotated number or name, unless it is wrong or says nothing."""
        if self._stated is None or self.is_wrong(axis):
            return None
        dim = self._stated[axis]
        return dim if isinstance(dim, int) and dim >= 0 else real_name(dim)

    def is_wrong(self, axis: int) -> bool:
        assert self._stated is not None
        dim, proven = self._stated[axis], self.proven[axis]
        if isinstance(dim, int):
            if dim in (proven, -1):
                return False
            return dim < 0 or _poisoned(dim) or _disproven(dim, proven)
        name = real_name(dim)
        if name in self._facts.input_dims:
            return _disproven(self._facts.input_dims[name], proven)
        # Tools write sums such as "N + 9223372036854775805" as names.
        numbers = re.findall(r"(?<![\w.])\d{9,}(?![\w.])", name or "")
        return any(len(number) > 19 or _poisoned(int(number)) for number in numbers)


def _poisoned(dim: int) -> bool:
    """Whether a dim is a sentinel, give or take the small arithmetic that tools did on it."""
    return dim > MAX_DIM or any(
        abs(dim - huge) <= _NEAR for huge in (SENTINEL, 2**30, 2**31, 2**32)
    )


def _disproven(claim: Int, proven: Int | None) -> bool:
    """Whether they differ at ordinary sizes. A claim that fails only at 0 or 1 is let stand."""
    if proven is None or claim == proven:
        return False
    if differ(claim, proven):
        return True
    symbols = symbols_of((claim, proven))
    parts = (proven, *proven.nested) if isinstance(proven, Expr) else ()
    if any(s.origin is not Origin.INPUT for s in symbols):
        return False
    if any(isinstance(part, Atom) and part.op.name == "broadcast" for part in parts):
        return False  # which of its operands it equals is the user's knowledge
    # Multiples of 3840 divide by most strides, so a claim that assumes so is let stand.
    sizes = {s.name: min(max(3840 * (i + 1), s.lo), s.hi) for i, s in enumerate(symbols)}
    return bool(evaluate(claim, sizes) != evaluate(proven, sizes))
