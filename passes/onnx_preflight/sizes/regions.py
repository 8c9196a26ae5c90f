"""The sizes at which a few nodes are run apart from their model."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import onnx_ir as ir

from onnx_preflight.analysis import (
    Analysis,
    Expr,
    Fact,
    Need,
    Requirement,
    Symbol,
    evaluate,
    select,
    symbols_of,
)
from onnx_preflight.sizes.crossings import inner_pairs, sizes_across
from onnx_preflight.sizes.input_constraints import Sizes, size_at
from onnx_preflight.sizes.nearest import Found, distinct_requirements, find_sizes, search_sizes
from onnx_preflight.sizes.trials import all_near

_SMALL_SIZES = (2, 3, 5, 4)
_LONG = 37
_MOST_ELEMENTS = 2**25  # of a tensor, where the region's own constants ask for it
_SOME_ELEMENTS = 2**21  # where such a constant is the size of another axis, as in a Reshape
_FEW_ELEMENTS = 2**17  # elsewhere
_FEW = 8  # of the dims of a region, or of the elements of an operand
_GUARD = ir.Node("", "If", [])  # stands for the node that needs a condition to hold


class RegionSizes:
    """Gives sizes to the symbols of a region: input dims, and lengths that depend on data."""

    def __init__(self, analysis: Analysis) -> None:
        self._names = {axis.dim: axis.declared or axis.dim for axis in analysis.input_axes}
        self._sums = analysis.expression_names
        found = distinct_requirements(analysis.requirements)
        self._requirements = {each: frozenset(each.symbols) for each in found}
        self._names_in = {each: _names(each.symbols) for each in found}
        self._solved: dict[tuple[Any, ...], Sizes | None] = {}

    def across(
        self, facts: list[Fact], claims: list[Fact], constants: set[int], guards: tuple[Any, ...]
    ) -> list[Sizes]:
        """Small sizes, and those on both sides of each constant that a region's sizes meet.

        A bound that is computed is among them, since a fact holds it as a number or an expression.

        Args:
            facts: About the region's inputs.
            claims: About its outputs.
            guards: What is not zero wherever the region's branch is taken.
        """
        dims = tuple(symbols_of(sizes_in(facts)))
        varying = [x for x in dict.fromkeys(sizes_in(facts + claims)) if _depends_on(x, dims)]
        elements = [x for fact in facts for x in fact.elements or () if isinstance(x, Expr)]
        inherited = dict.fromkeys(inner_pairs(sizes_in(facts)))
        fixed = {dim for fact in facts + claims if fact.count is None for dim in fact.dims or ()}
        of_other_axes = itertools.product(varying, sorted(constants & fixed))
        own = [
            *itertools.product(varying, sorted(constants - fixed)),
            *((x, y) for x in elements[:_FEW] for y in varying[:_FEW] if x.symbols & y.symbols),
            *inner_pairs(elements),
            *(pair for pair in inner_pairs(varying) if pair not in inherited),
        ]
        # The sizes 1 and `_LONG` are on both sides of a small constant already.
        least = 1 if all(fact.elements is not None for fact in facts) else _LONG
        changes = {(dim, size): _FEW_ELEMENTS for dim in dims[:_FEW] for size in (1, _LONG)}
        changes |= dict.fromkeys(sizes_across(inherited, _LONG), _FEW_ELEMENTS)
        changes |= dict.fromkeys(sizes_across(of_other_axes, least), _SOME_ELEMENTS)
        changes |= dict.fromkeys(sizes_across(own, least), _MOST_ELEMENTS)
        trials = {}
        for change, most in [(None, _MOST_ELEMENTS if dims else _FEW_ELEMENTS), *changes.items()]:
            sizes = self._solve(dims, change, guards)
            if sizes is not None and _fits([*facts, *claims], sizes, most):
                trials[tuple(sizes.values())] = sizes
        return list(trials.values())

    def breaking(self, facts: list[Fact], requirement: Requirement) -> list[Sizes]:
        """Sizes that go against a requirement, by as little as can be."""
        own = requirement.symbols
        base = _small(symbols_of([*sizes_in(facts), *own]))
        sides = requirement.left, requirement.right
        changes = [(dim, size) for dim in own for size in (1, base[dim.name] + 1)]
        changes += sizes_across([sides, *inner_pairs(sides)])
        trials = (base | {dim.name: size} for dim, size in changes)
        broken = [sizes for sizes in trials if _breaks(requirement, sizes)]
        return [sizes for sizes in broken if _fits(facts, sizes, _MOST_ELEMENTS)][:_FEW]

    def completed(self, sizes: Sizes, but_for: Requirement | None = None) -> Sizes | None:
        """These sizes, with those of all other dims. None if the model is said to rule them out.

        A search that gives up, or that fails whatever these sizes are, rules nothing out. The other
        dims then get sizes at which the model may not run.
        """
        wanted, found = self._search_others(sizes, but_for)
        if found.sizes is None and (found.gave_up or not self._finds_any_sizes):
            return wanted
        return found.sizes

    @cached_property
    def _finds_any_sizes(self) -> bool:
        return self._search_others({}, None)[1].sizes is not None

    def _search_others(self, sizes: Sizes, but_for: Requirement | None) -> tuple[Sizes, Found]:
        others = {dim for dims in self._requirements.values() for dim in dims}
        others = {dim for dim in others if dim.name not in sizes}
        node = but_for and but_for.node
        requirements = [each for each in self._requirements if each.node is not node]
        free = {dim.name: _range(dim) for dim in others}
        wanted = self._as_named(symbols_of(others), sizes) | sizes
        return wanted, search_sizes(requirements, wanted, free)

    def _as_named(self, dims: Sequence[Symbol], given: Sizes) -> Sizes:
        """Small sizes that agree with the dims' names, which spares the search most repairs."""
        names = {dim.name: self._names.get(dim.name, dim.name) for dim in dims}
        by_name = dict(zip(dict.fromkeys(names.values()), itertools.cycle(_SMALL_SIZES)))
        by_name |= {self._names.get(dim, dim): size for dim, size in given.items()}
        for name, total in self._sums.items():
            if (size := size_at([total], by_name)) is not None:
                by_name[name] = size
        return {dim.name: min(max(by_name[names[dim.name]], dim.lo), dim.hi) for dim in dims}

    def _solve(
        self, dims: tuple[Symbol, ...], change: tuple[Symbol, int] | None, guards: tuple[Any, ...]
    ) -> Sizes | None:
        """The nearest sizes at which the region is said to run, with one dim at least as given."""
        key = dims, change, guards
        if key not in self._solved:
            dims = tuple(symbols_of([*dims, *guards]))
            wanted, free = self._as_named(dims, {}), {dim.name: _range(dim) for dim in dims}
            needs = [each for each, own in self._names_in.items() if own <= wanted.keys()]
            needs += [Requirement(_GUARD, Need.AT_LEAST, select(g, 1, 0), 1) for g in guards]
            if change is not None and change[0].name in wanted:
                name, size = change[0].name, change[1]
                if size > 2 * _LONG:  # the other dims make room
                    wanted = all_near(dims, 1)
                wanted[name], free[name] = size, range(max(size, free[name].start), free[name].stop)
            self._solved[key] = find_sizes(needs, wanted, free) if all(free.values()) else None
        return self._solved[key]


def sizes_in(facts: Iterable[Fact]) -> Iterator[Any]:
    for fact in facts:
        yield from fact.dims or ()
        yield from fact.elements or ()
        for span in (fact.span, *fact.span.columns) if fact.span else ():
            yield from (span.least, span.most)


def dims_at(fact: Fact, sizes: Sizes) -> tuple[int, ...]:
    return tuple([d if isinstance(d, int) else evaluate(d, sizes) for d in fact.dims or ()])


def _small(dims: Iterable[Symbol]) -> Sizes:
    sizes = zip(dims, itertools.cycle(_SMALL_SIZES))
    return {dim.name: min(max(size, dim.lo), dim.hi) for dim, size in sizes}


def _range(dim: Symbol) -> range:
    """An empty input is left to the runs of the whole models."""
    return range(min(max(dim.lo, 1), dim.hi), min(dim.hi, max(dim.lo, 0) + 2**30) + 1)


def _names(dims: Iterable[Symbol]) -> set[str]:
    return {dim.name for dim in dims}


def _depends_on(x: Any, dims: Sequence[Symbol]) -> bool:
    return isinstance(x, Expr) and x.symbols.issubset(dims)


def _breaks(requirement: Requirement, sizes: Sizes) -> bool:
    try:
        return not requirement.holds(sizes)
    except ArithmeticError:
        return False


def _fits(facts: Iterable[Fact], sizes: Sizes, most: int) -> bool:
    """Whether the tensors exist at these sizes, and none has too many elements."""
    for fact in facts:
        try:
            dims = dims_at(fact, sizes)
        except KeyError:  # a result whose length depends on data
            continue
        except ArithmeticError:
            return False
        if min(dims, default=0) < 0 or math.prod(dims) > most:
            return False
    return True
