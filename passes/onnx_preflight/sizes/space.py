"""Sizes for a model's dims that meet the relations between them. Nothing here runs the model."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping

import onnx_ir as ir

from onnx_preflight.analysis import (
    MAX_DIM,
    Int,
    Need,
    Origin,
    Requirement,
    Symbol,
    evaluate,
    substitute,
    symbol,
    symbols_of,
)
from onnx_preflight.dims import DimRange, axis_ranges
from onnx_preflight.graph import is_op
from onnx_preflight.sizes.input_constraints import InputConstraints, Sizes
from onnx_preflight.sizes.nearest import distinct_requirements, find_sizes

_Relations = dict[str, Int]
_STATED = ir.Node("", "Relation", [])  # for a requirement that comes from no node
_MOST_GUESSES = 4
_FEW_DIMS = 16
_FARTHEST = 2**22  # that a dim moves above the largest wanted size


class SizeSpace:
    """The dims of a model, within the user's ranges.

    Attributes:
        free: The dims that can take more than one size, and do not follow from others.
        rows: The dims that most likely count the rows of a batch.
        long: The free dims that are not in `rows`, or all free dims if none is left.
        cache: A decoder's dims that count past tokens.
        new: Its dims that count the tokens that are appended to those.
        default_axes: The dynamic axes of the inputs that have a default, with their ranges.
    """

    def __init__(self, constraints: InputConstraints, ranges: Mapping[str, DimRange]) -> None:
        self._constraints = constraints
        twins = constraints.twins
        inputs = [[twins.get(str(d), d) for d in axes] for axes in constraints.axes.values()]
        names = [axis for axes in inputs for axis in axes if isinstance(axis, str)]
        by_label = axis_ranges(constraints.dynamic_axes, ranges)
        self.default_axes = {
            axis: by_label.get(axis.label, DimRange())
            for axis in constraints.dynamic_axes
            if axis.default is not None
        }
        by_dim = {
            axis.dim: by_label.get(axis.label, DimRange()) for axis in constraints.dynamic_axes
        }
        self.ranges = {name: by_dim.get(name, ranges.get(name, DimRange())) for name in names}
        for twin, name in twins.items():  # an axis with a range of its own is a dim of its own
            if name in self.ranges and by_dim[twin] != self.ranges[name]:
                self.ranges[twin] = by_dim[twin]
        symbols = {
            axis.label: _symbol(axis.declared or axis.dim) for axis in constraints.dynamic_axes
        }
        symbols |= {name: _symbol(name) for name in (*by_dim, *self.ranges)}
        stated = {name: r.equals.at(symbols) for name, r in self.ranges.items() if r.equals}
        self._stated, named = self._usable(stated), self._usable(constraints.expression_names)

        varying = [name for name, bounds in self.ranges.items() if bounds.low != bounds.high]
        self.free = [n for n in varying if n not in self._stated and n not in named] or varying
        self.rows = {axes[0] for axes in inputs if len(axes) > 1 and isinstance(axes[0], str)}
        self.rows |= self._paired_with(self.rows)
        self.long = [name for name in self.free if name not in self.rows] or self.free
        self.cache, self.new = self._decoder_dims()
        guesses = [named, {}, *self._guessed_relations()]
        self._guesses = [guess for n, guess in enumerate(guesses) if guess not in guesses[:n]]
        self._requirements: dict[frozenset[str], list[Requirement]] = {}

    def distinct(self, least: int, step: int = 1) -> Sizes:
        """Two rows, and a different size for each other dim."""
        others = (least + step * offset for offset in itertools.cycle((0, 2, 4, 1, 6, 3, 8)))
        return {name: 2 if name in self.rows else next(others) for name in self.ranges}

    def allows(self, sizes: Sizes) -> bool:
        return all(size in self._range(name) for name, size in sizes.items())

    def on_steps(self, sizes: Sizes) -> Sizes:
        """The sizes, each raised to the next that the step of its range allows."""
        ranges = {name: self._range(name) for name in sizes}
        return {name: n + (ranges[name].low - n) % ranges[name].step for name, n in sizes.items()}

    def solutions(self, wanted: Sizes, fixed: Collection[str], known: Sizes) -> Iterator[Sizes]:
        """Sizes near the wanted ones that meet all requirements, the likeliest to run first.

        Args:
            fixed: The dims that must keep their wanted size.
            known: The values of inputs that requirements may depend on.
        """
        seen = []
        requirements = self._requirements_with(frozenset(wanted.keys() & self._constraints.twins))
        for guess in self._guesses:
            # No dim shrinks to 1, since a 1 broadcasts with anything and hides faults.
            sizes = self._solve(requirements, guess | self._stated, wanted | known, fixed, 2)
            if sizes is None and not guess and len(self.free) <= _FEW_DIMS:
                return  # more relations only help a search that gave up over too many dims
            if sizes is not None and sizes not in seen:
                seen.append(sizes)
                yield {name: sizes[name] for name in wanted}

    def as_stated(self, wanted: Sizes, fixed: Collection[str]) -> list[Sizes]:
        """The nearest sizes that the user allows, if any, ignoring the nodes' requirements."""
        sizes = self._solve([], self._stated, wanted, fixed, 0)
        return [] if sizes is None else [sizes]

    def _solve(
        self,
        requirements: list[Requirement],
        relations: _Relations,
        wanted: Sizes,
        fixed: Collection[str],
        least: int,
    ) -> Sizes | None:
        sizes, free = dict(wanted), {}
        dims = [n for n in sizes if n in self.ranges or n in self._constraints.twins]
        farthest = _FARTHEST + 4 * max((sizes[name] for name in dims), default=0)
        for name in dims:
            bounds = self._range(name)
            high = bounds.low + farthest if bounds.high is None else bounds.high
            if name in relations and name not in fixed:
                sizes[name] = evaluate(relations[name], sizes)
            sizes[name] = bounds.at_least(min(sizes[name], high))
            if name not in fixed:
                smallest = bounds.at_least(min(sizes[name], least))
                free[name] = range(smallest, max(high, sizes[name]) + 1, bounds.step)
        for name, total in relations.items():
            equation = Requirement(_STATED, Need.EQUAL, _symbol(name), total)
            requirements = [*requirements, equation]
        return find_sizes(requirements, sizes, free)

    def _range(self, name: str) -> DimRange:
        return self.ranges[name if name in self.ranges else self._constraints.twins[name]]

    def _requirements_with(self, apart: frozenset[str]) -> list[Requirement]:
        """The requirements, with each twin that is not `apart` under the name that it shares."""
        if apart not in self._requirements:
            constraints = self._constraints
            found = list(constraints.requirements)
            for name, axes in constraints.axes.items():
                for axis, dim in zip(axes, constraints.fact(constraints.ports[name]).dims or ()):
                    if isinstance(axis, str) and getattr(dim, "name", None) != axis:
                        found.append(Requirement(_STATED, Need.EQUAL, _symbol(axis), dim))
            names = {twin: name for twin, name in constraints.twins.items() if twin not in apart}
            new = {s: _symbol(names[s.name]) for r in found for s in r.symbols if s.name in names}
            self._requirements[apart] = distinct_requirements(r.substituted(new) for r in found)
        return self._requirements[apart]

    def _paired_with(self, names: set[str]) -> set[str]:
        """The dims that a node needs equal to one of these, or broadcasts with it."""
        pairs = (
            set(self._constraints.names_in([found.left, found.right]))
            for found in self._constraints.requirements
            if found.need in (Need.EQUAL, Need.BROADCAST)
            and isinstance(found.left, Symbol)
            and isinstance(found.right, Symbol)
        )
        return {name for pair in pairs if pair & names for name in pair}

    def _usable(self, relations: _Relations) -> _Relations:
        """The relations that use only dims in `ranges`, with each twin under its shared name."""
        twins = {
            twin: name for twin, name in self._constraints.twins.items() if twin not in self.ranges
        }
        found = {}
        for name, total in relations.items():
            total = substitute(
                total, {s: _symbol(twins.get(s.name, s.name)) for s in symbols_of([total])}
            )
            if all(dim in self.ranges for dim in (name, *(s.name for s in symbols_of([total])))):
                found[name] = total
        return found

    def _decoder_dims(self) -> tuple[list[str], list[str]]:
        """A cache is an input that a Concat or an attention op extends along one of its dims."""
        constraints = self._constraints
        cache: dict[str, None] = {}
        new: dict[str, None] = {}

        def names(value: ir.Value | None) -> list[str]:
            return constraints.names_in(constraints.dims(value) or ())

        for port in constraints.ports.values():
            for node, index in port.uses():
                if is_op(node, "Concat") and index == 0:
                    tokens = node.inputs[-1]
                elif node.op_type.endswith("Attention") and index > 2 and len(node.outputs) > 1:
                    tokens = node.inputs[0]
                else:
                    continue
                ours, theirs = names(port), names(tokens)
                dtype = constraints.fact(port).dtype
                if dtype is not None and dtype.is_floating_point():
                    cache |= dict.fromkeys(n for n in ours if n not in theirs and n in self.long)
                    new |= dict.fromkeys(n for n in theirs if n not in ours and n in self.long)
        return list(cache), [name for name in new if name not in cache]

    def _guessed_relations(self) -> Iterator[_Relations]:
        """Likely relations between dims, for ops with no shape rule and searches that give up."""
        if len(self.free) > _FEW_DIMS:
            yield self._alike_inputs()
        for past, new in zip(self.cache[:1], self.new):
            others = [name for name in self.long if name not in (past, new)]
            yield from ({n: _symbol(past) + _symbol(new)} for n in others[:_MOST_GUESSES])
        rows = _all_equal([name for name in self.free if name in self.rows])
        yield rows
        yield rows | _all_equal(self.long)
        yield _all_equal(self.free)

    def _alike_inputs(self) -> _Relations:
        """Inputs with the same fixed dims have one shape, as the layers of a cache do."""
        by_place: dict[Hashable, dict[str, None]] = defaultdict(dict)
        for axes in self._constraints.axes.values():
            fixed = tuple(None if isinstance(axis, str) else axis for axis in axes)
            for index, axis in enumerate(axes if any(fixed) else ()):
                if isinstance(axis, str) and axis in self.free:
                    by_place[fixed, index][axis] = None
        return {n: to for names in by_place.values() for n, to in _all_equal(list(names)).items()}


def _symbol(name: str) -> Int:
    return symbol(name, 0, MAX_DIM, Origin.INPUT)


def _all_equal(names: list[str]) -> _Relations:
    return {name: _symbol(names[0]) for name in names[1:]}
