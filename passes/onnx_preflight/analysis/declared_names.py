"""What the names of input dims say. No runtime checks it, so none of this is proven."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

from onnx_preflight.analysis.dim_names import read_expression
from onnx_preflight.analysis.facts import MAX_DIM, Requirement
from onnx_preflight.analysis.symbolic import Int, Origin, evaluate, symbol, symbols_of
from onnx_preflight.dims import DimRange, InputAxis, axis_ranges


class DeclaredNames:
    """The names of a model's input axes, beside what its nodes need of them."""

    def __init__(self, axes: Sequence[InputAxis], requirements: Sequence[Requirement]) -> None:
        self.input_axes, self.requirements = axes, requirements

    @cached_property
    def expression_names(self) -> dict[str, Int]:
        """The input dim names that spell an expression over others, where the graph agrees.

        It agrees if the requirements on that dim hold at ordinary sizes. So a mask named `P + 1`
        does not count if a node needs it to equal `P + T`.
        """
        sizes = self.sizes_as_declared(12)

        def agrees(name: str, expression: Int) -> bool:
            dims = {axis.dim for axis in self.input_axes if axis.declared == name}
            involved = dims | {s.name for s in symbols_of([expression])}
            for requirement in self.requirements:
                sides = {s.name for s in symbols_of((requirement.left, requirement.right))}
                is_relevant = len(sides) > 1 and sides & dims and sides & (involved - dims)
                if is_relevant and sides <= sizes.keys():
                    a, b = evaluate(requirement.left, sizes), evaluate(requirement.right, sizes)
                    if not requirement.met_by(a, b):
                        return False
            return True

        return {name: x for name, x in self._spelled.items() if agrees(name, x)}

    def sizes_as_declared(self, unit: int) -> dict[str, int]:
        """Sizes of `input_dims` as their names say, and else different multiples of `unit`."""
        names = dict.fromkeys(axis.declared or axis.label for axis in self.input_axes)
        sizes = {name: unit * (index + 1) for index, name in enumerate(names)}
        sizes |= {name: evaluate(x, sizes) for name, x in self._spelled.items()}
        return {axis.dim: sizes[axis.declared or axis.label] for axis in self.input_axes}

    @cached_property
    def _spelled(self) -> dict[str, Int]:
        names = [axis.declared for axis in self.input_axes if axis.declared is not None]
        symbols = {name: symbol(name, 0, MAX_DIM, Origin.INPUT) for name in names}
        found = {name: read_expression(name, symbols) for name in symbols}
        return {name: x for name, x in found.items() if x is not None}

    def pinned_by_name(
        self, ranges: Mapping[str, DimRange], groups: Mapping[str, str]
    ) -> dict[str, int]:
        """Sizes for the axes without a range that share a name and a group with a pinned axis."""
        bounds = axis_ranges(self.input_axes, ranges)
        named = [axis for axis in self.input_axes if axis.declared and axis.default is None]
        pins: dict[tuple[str | None, str], int] = {}
        for axis in named:
            if axis.label in bounds and bounds[axis.label].pinned:
                pins.setdefault((axis.declared, groups[axis.dim]), bounds[axis.label].low)
        found = {a.label: pins.get((a.declared, groups[a.dim])) for a in named}
        return {k: size for k, size in found.items() if size is not None and k not in bounds}

    def pinned_sums(self, ranges: Mapping[str, DimRange]) -> dict[InputAxis, int]:
        """The axes with no range of their own whose names spell an expression over pinned dims."""
        bounds = axis_ranges(self.input_axes, ranges)
        bounded = [(axis, bounds[axis.label]) for axis in self.input_axes if axis.label in bounds]
        pins = {axis.dim: given.low for axis, given in bounded if given.pinned}
        sizes = {}
        for axis in self.input_axes:
            spelled = self.expression_names.get(axis.declared or "")
            if spelled is not None and axis.label not in bounds:
                if all(s.name in pins for s in symbols_of([spelled])):
                    sizes[axis] = evaluate(spelled, pins)
        return {axis: size for axis, size in sizes.items() if size >= 0}

    def taken_as_true(
        self, apart: Collection[str], groups: Mapping[str, str | None]
    ) -> tuple[list[InputAxis], set[str]]:
        """The axes as they are if names are believed, and the dims whose names are expressions.

        Axes of one name then share a dim. An axis whose label is in `apart` keeps its own. So do
        the axes that share its name and group, unless that name is in `apart` too.
        """
        own = {a.dim: a.label for a in self.input_axes if a.label in apart or a.default is not None}
        given: dict[tuple[str | None, str | None], str] = {
            (a.declared, groups[a.label]): a.label
            for a in self.input_axes
            if a.label in apart and a.declared is not None and a.declared not in apart
        }
        for axis in self.input_axes:
            if label := given.get((axis.declared, groups[axis.label])):
                own.setdefault(axis.dim, label)
        named = {axis.declared for axis in self.input_axes if axis.dim not in own}
        axes = []
        for axis in self.input_axes:
            is_apart = axis.dim in own and (axis.declared in named or own[axis.dim] in apart)
            axes.append(axis._replace(dim=own[axis.dim] if is_apart else axis.declared or axis.dim))
        sums = {a.dim for a in axes if a.dim not in apart and a.declared in self.expression_names}
        return axes, sums


def linked_dims(dims: Mapping[str, Int], requirements: Sequence[Requirement]) -> dict[str, str]:
    """Group the dims that requirements relate, directly or not. One member names each group."""
    parents = {name: name for name in dims}

    def root(name: str) -> str:
        while parents.setdefault(name, name) != name:
            parents[name] = parents[parents[name]]
            name = parents[name]
        return name

    related = dict.fromkeys((found.left, found.right) for found in requirements)
    groups = [[s.name for s in symbols_of(sides) if s.origin is Origin.INPUT] for sides in related]
    groups += [[name, *(s.name for s in symbols_of([size]))] for name, size in dims.items()]
    for group in groups:
        for a, b in itertools.pairwise(group):
            parents[root(a)] = root(b)
    return {name: root(name) for name in dims}
