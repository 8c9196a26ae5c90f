"""What the analysis knows about sizes. It only chooses inputs; it never judges a result."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import logging
import math
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import Any

import onnx_ir as ir

from onnx_preflight.analysis import (
    Analysis,
    Expr,
    Fact,
    Requirement,
    analyze,
    distinct_requirements,
    evaluate,
    find_sizes,
    symbols_of,
)
from onnx_preflight.dims import INT32_MAX, dim_names
from onnx_preflight.graph import is_op, label, stored_tensor
from onnx_preflight.verification.copies import inlined

Sizes = dict[str, int]

_COMPARISONS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal", "Min", "Max", "Clip")
_OFFSETS = ("Sub", "Mod")  # what pads or crops to a length


class InputConstraints:
    """A model without functions, and the sizes of its values."""

    def __init__(self, model: ir.Model) -> None:
        self.model = inlined(model)
        self.names = dim_names(model)

    @cached_property
    def _analysis(self) -> Analysis | None:
        try:
            return analyze(self.model)
        except Exception:  # a broken model must still get its verdict from the runtime
            logging.getLogger("onnx_preflight").debug("no analysis", exc_info=True)
            return None

    def fact(self, value: ir.Value | None) -> Fact:
        if value is not None and self._analysis is not None:
            with contextlib.suppress(KeyError):
                return self._analysis[value]
        return Fact()

    def dims(self, value: ir.Value | None) -> tuple[Any, ...] | None:
        if value is not None and value.is_initializer() and value.const_value is not None:
            return tuple(value.const_value.shape.numpy())
        return self.fact(value).dims

    def constant(self, value: ir.Value | None, most: int = 64) -> list[Any] | None:
        """The elements of a small numeric constant."""
        tensor = stored_tensor(value, self.model) if value else None
        if tensor is not None and tensor.size <= most and tensor.dtype != ir.DataType.STRING:
            return list(tensor.numpy().reshape(-1).tolist())
        known = self.fact(value).constant
        return list(known) if known and all(isinstance(x, int | float) for x in known) else None

    def names_in(self, expressions: Collection[Any]) -> list[str]:
        return [symbol.name for symbol in symbols_of(expressions) if symbol.name in self.names]

    def work(self, sizes: Sizes) -> tuple[int, int]:
        """The elements in all tensors of known size, and in the largest."""
        counts = [size_at(dims, sizes) or 0 for dims in self._shapes]
        total = sum(count * uses for count, uses in zip(counts, self._shapes.values()))
        return total, max(counts, default=0)

    def always_empty(self) -> bool:
        """Whether no output has an element at small sizes or at huge ones."""
        shapes = [self.dims(value) for value in self.model.graph.outputs]
        trials = [dict.fromkeys(self.names, size) for size in (1, 7, 2**20, 2**40)]
        return all(
            dims is not None and any(size_at([dim], sizes) == 0 for dim in dims)
            for dims in shapes
            for sizes in trials
        )

    def edges(self, sizes: Sizes) -> Iterator[tuple[str | None, int]]:
        """Sizes at which a Slice bound or a comparison changes sides; None is any dim."""
        for size, bound in dict.fromkeys(self._bounds()):
            if size_at([size], sizes) is None:
                yield None, bound
                continue
            for name, goal in itertools.product(self.names_in([size]), (bound, bound + 1)):
                if 0 < (first := _first_reaching(size, goal, sizes, name)) < INT32_MAX:
                    yield name, first - (goal > bound)

    def nearest_valid(self, sizes: Sizes, fixed: Collection[str]) -> Sizes:
        """Nearby sizes that meet the nodes' requirements, with the dims in `fixed` unchanged.

        The sizes themselves if none are found.
        """
        # No dim shrinks to 1, which meets every broadcast and shows little.
        free = {n: range(min(size, 2), INT32_MAX) for n, size in sizes.items() if n not in fixed}
        return find_sizes(self._requirements, sizes, free) or sizes

    def stray_memory(self, sizes: Sizes) -> str | None:
        """Why a result would hold stray memory at these sizes, which the runtime lets pass."""
        for pad in self._requirements:
            if is_op(pad.node, "Pad") and not _holds(pad, sizes):
                return f"{label(pad.node)} would reflect or crop more than its input has"
        for node in self._checked_concats:
            if self._leaves_gap(node, sizes):
                return f"{label(node)} would leave part of its output unwritten"
        return None

    def _leaves_gap(self, concat: ir.Node, sizes: Sizes) -> bool:
        """No dim of an empty operand is checked: [2,5] and [2,0] on axis 0 give [4,5]."""
        counts = []
        for value in (*concat.inputs, *concat.outputs):
            dims = self.dims(value)
            if dims is None or (count := size_at(dims, sizes)) is None:
                return False
            counts.append(count)
        *operands, result = counts
        return 0 in operands and sum(operands) < result

    @cached_property
    def _checked_concats(self) -> list[ir.Node]:
        """The Concats that always run, and whose operands do not always match."""
        found = self._analysis.requirements if self._analysis else ()
        nodes = dict.fromkeys(requirement.node for requirement in found)
        return [node for node in nodes if is_op(node, "Concat") and node.graph is self.model.graph]

    @cached_property
    def _requirements(self) -> list[Requirement]:
        return distinct_requirements(self._analysis.requirements) if self._analysis else []

    @cached_property
    def _shapes(self) -> dict[tuple[Any, ...], int]:
        shapes: dict[tuple[Any, ...], int] = {}
        outputs = (value for node in self.model.graph.all_nodes() for value in node.outputs)
        for value in (*self.model.graph.inputs, *outputs):
            dims = self.fact(value).dims
            if dims and any(isinstance(dim, Expr) for dim in dims):
                shapes[dims] = shapes.get(dims, 0) + 1
        return shapes

    def _bounds(self) -> Iterator[tuple[Any, int]]:
        """Pairs of a size, None if unknown, and a constant that it is held against."""
        for node in self.model.graph.all_nodes():
            pairs: list[tuple[Any, Any]] = []
            if is_op(node, "Slice"):
                pairs = list(self._slice_pairs(node))
            elif is_op(node, *_COMPARISONS, *_OFFSETS):
                known = [x for value in node.inputs for x in (self.fact(value).elements or ())[:8]]
                pairs = [(x, y) for x in known if self.names_in([x]) for y in known]
            for size, bound in pairs:
                if isinstance(size, int):
                    size, bound = bound, size
                if not isinstance(size, int) and isinstance(bound, int) and abs(bound) < INT32_MAX:
                    yield size, abs(bound)

    def _slice_pairs(self, node: ir.Node) -> Iterator[tuple[Any, Any]]:
        def operand(index: int, name: str) -> list[Any]:
            value = node.inputs[index] if index < len(node.inputs) else None
            given = node.attributes.get_ints(name) or self.constant(value)
            return list(given or self.fact(value).elements or ())

        dims, axes = self.dims(node.inputs[0]) or (), operand(3, "axes")
        for bounds in (operand(1, "starts"), operand(2, "ends")):
            for axis, bound in zip(axes or range(len(bounds)), bounds):
                known = isinstance(axis, int) and -len(dims) <= axis < len(dims)
                yield dims[axis] if known else None, bound


def size_at(dims: Collection[Any], sizes: Mapping[str, int]) -> int | None:
    """The product of some dims, if these sizes decide it."""
    try:
        return int(math.prod(evaluate(dim, sizes) for dim in dims))
    except (KeyError, TypeError, ValueError, ArithmeticError):
        return None


def _first_reaching(size: Any, goal: int, sizes: Sizes, name: str) -> int:
    return bisect.bisect_left(
        range(INT32_MAX), goal, key=lambda n: size_at([size], sizes | {name: n}) or 0
    )


def _holds(requirement: Requirement, sizes: Sizes) -> bool:
    try:
        return bool(requirement.holds(sizes))
    except (KeyError, ArithmeticError, ValueError):
        return True
