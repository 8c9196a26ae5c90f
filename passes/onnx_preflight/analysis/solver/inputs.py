"""The symbols for a model's input axes."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from onnx_preflight.analysis.dim_names import read_expression
from onnx_preflight.analysis.facts import MAX_DIM
from onnx_preflight.analysis.solver.knowledge import Knowledge
from onnx_preflight.analysis.symbolic import Int, Symbol, maximum
from onnx_preflight.dims import DimRange, InputAxis, axis_ranges


class InputSymbols:
    """One size for each dim of `axes`.

    Args:
        axes: Those with the same `dim` are taken as equal, unless their ranges differ.
        sums: The dims whose names are taken for the expressions that they spell.

    Attributes:
        axes: The given ones, with a dim of their own for those whose range differs.
        sizes: The size of each axis, by its label.
    """

    def __init__(
        self,
        knowledge: Knowledge,
        axes: Sequence[InputAxis],
        ranges: Mapping[str, DimRange],
        sums: Collection[str],
    ) -> None:
        self._bounds = axis_ranges(axes, ranges)
        self.axes = self._split_by_range(axes)
        self._dims: dict[str, Int] = {}
        # A symbol can only be replaced by older ones, so plain names are made before expressions.
        plain = dict.fromkeys((axis.declared for axis in axes if axis.declared), 1)
        for axis in sorted(self.axes, key=lambda axis: _creation_order(axis, plain)):
            if axis.dim not in self._dims:
                bounds = self._bounds.get(axis.label, DimRange())
                self._dims[axis.dim] = knowledge.input_dim(axis.dim, bounds.low, _high(bounds))
        self._apply_relations(sums)
        self.sizes = {axis.label: self._dims[axis.dim] for axis in self.axes}

    def _split_by_range(self, axes: Sequence[InputAxis]) -> list[InputAxis]:
        names: dict[tuple[str, DimRange | None], str] = {}
        taken: set[str] = set()
        split = []
        for axis in axes:
            key = axis.dim, self._bounds.get(axis.label)
            names.setdefault(key, axis.label if axis.dim in taken else axis.dim)
            taken.add(axis.dim)
            split.append(axis._replace(dim=names[key]))
        return split

    def _apply_relations(self, sums: Collection[str]) -> None:
        by_name = {axis.label: self._dims[axis.dim] for axis in self.axes} | self._dims
        for axis in self.axes:
            relation = self._bounds.get(axis.label, DimRange()).equals
            size = None
            if relation is not None:
                size = relation.at(by_name)
            elif axis.dim in sums:
                size = read_expression(axis.declared or "", by_name)
            if size is not None and isinstance(self._dims[axis.dim], Symbol):
                self._dims[axis.dim] = maximum(size, 0)


def _creation_order(axis: InputAxis, declared: Mapping[str, Int]) -> tuple[bool, bool]:
    is_expression = read_expression(axis.declared or "", declared) is not None
    return is_expression, axis.declared not in (None, axis.dim)


def _high(bounds: DimRange) -> int:
    return MAX_DIM if bounds.high is None else min(bounds.high, MAX_DIM)
