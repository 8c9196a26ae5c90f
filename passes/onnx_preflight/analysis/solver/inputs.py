"""The symbols for a model's input axes, and the dims that they turn out to be."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from onnx_preflight.analysis.dim_names import read_expression
from onnx_preflight.analysis.facts import MAX_DIM
from onnx_preflight.analysis.solver.knowledge import Knowledge
from onnx_preflight.analysis.symbolic import Int, Symbol, maximum
from onnx_preflight.dims import DimRange, InputAxis, axis_ranges


class InputSymbols:
    """One size for each dim of `axes`, with what their names claim told to `knowledge`.

    Args:
        axes: Those with the same `dim` are taken as equal, unless their ranges differ.
        sums: The dims whose names are taken for the expressions that they spell.

    Attributes:
        sizes: The size of each axis, by its label.
    """

    def __init__(
        self,
        knowledge: Knowledge,
        axes: Sequence[InputAxis],
        ranges: Mapping[str, DimRange],
        sums: Collection[str],
    ) -> None:
        self._knowledge, self._ranges = knowledge, ranges
        self._bounds = axis_ranges(axes, ranges)
        self._axes = self._split_by_range(axes)
        self._dims: dict[str, Int] = {}
        # A symbol is only ever replaced by older ones, so the plainest names come first.
        plain = dict.fromkeys((axis.declared for axis in axes if axis.declared), 1)
        for axis in sorted(self._axes, key=lambda axis: _age(axis, plain)):
            if axis.dim not in self._dims:
                bounds = self._bounds.get(axis.label, DimRange())
                self._dims[axis.dim] = knowledge.input_dim(axis.dim, bounds.low, _high(bounds))
        self._apply_relations(sums)
        self._state_claims()
        self.sizes = {axis.label: self._dims[axis.dim] for axis in self._axes}

    def settled(self) -> tuple[list[InputAxis], dict[str, str]]:
        """The axes, with one dim for those of one name and size; and the dims that thereby go."""
        first: dict[tuple[str, Int], str] = {}
        merged: dict[str, str] = {}
        for axis in sorted(self._axes, key=lambda axis: axis.dim != axis.declared):
            if axis.declared is not None and axis.dim not in self._ranges.keys() - {axis.declared}:
                size = self._knowledge.current(self._dims[axis.dim])
                dim = first.setdefault((axis.declared, size), axis.dim)
                if dim != axis.dim:
                    merged[axis.dim] = dim
        return [axis._replace(dim=merged.get(axis.dim, axis.dim)) for axis in self._axes], merged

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
        by_name = {axis.label: self._dims[axis.dim] for axis in self._axes} | self._dims
        for axis in self._axes:
            relation = self._bounds.get(axis.label, DimRange()).equals
            size = None
            if relation is not None:
                size = relation.at(by_name)
            elif axis.dim in sums:
                size = read_expression(axis.declared or "", by_name)
            if size is not None and isinstance(self._dims[axis.dim], Symbol):
                self._dims[axis.dim] = maximum(size, 0)

    def _state_claims(self) -> None:
        namesakes: dict[str, dict[str, Int]] = {}
        for axis in self._axes:
            # A default has its own size, whatever the caller gives the other inputs.
            if axis.declared is not None and axis.default is None:
                namesakes.setdefault(axis.declared, {})[axis.dim] = self._dims[axis.dim]
        for name, dims in namesakes.items():
            spelled = read_expression(name, self._dims)
            claims = [*dims.values()] if spelled is None else [spelled, *dims.values()]
            if len(claims) > 1:
                self._knowledge.claim(dims, claims)


def _age(axis: InputAxis, declared: Mapping[str, Int]) -> tuple[bool, bool]:
    is_expression = read_expression(axis.declared or "", declared) is not None
    return is_expression, axis.declared not in (None, axis.dim)


def _high(bounds: DimRange) -> int:
    return MAX_DIM if bounds.high is None else min(bounds.high, MAX_DIM)
