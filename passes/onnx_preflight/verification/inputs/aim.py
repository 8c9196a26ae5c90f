"""The sizes at which the difference between two models is likeliest to show."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import onnx_ir as ir

from onnx_preflight.analysis import COMPARISONS, Unknown, slice_bounds, symbols_of
from onnx_preflight.dims import INT32_MAX
from onnx_preflight.graph import is_op, nested_graphs, subgraphs
from onnx_preflight.proof import Proof, Side
from onnx_preflight.sizes import InputConstraints, Sizes, first_where, size_at, trial_sizes
from onnx_preflight.verification.inputs.marks import one_sided, type_limits
from onnx_preflight.verification.inputs.roles import NO_LIMIT

_MOST_MISMATCHES = 32
_MOST_EDGES = 256
_CONDITION_DEPTH = 3  # nodes before an If in which its threshold is sought


class Edge(NamedTuple):
    """A size of a dim at which something changes. A name of None stands for any dim."""

    name: str | None
    size: int


class Aim:
    """What to try, from two models and the places where a proof of their equality fails."""

    def __init__(self, a: InputConstraints, b: InputConstraints, proof: Proof) -> None:
        self._a, self._b, self._mismatches = a, b, proof.mismatches[:_MOST_MISMATCHES]
        ours = [node for mismatch in self._mismatches for node in _nodes(mismatch.a)]
        theirs = [node for mismatch in self._mismatches for node in _nodes(mismatch.b)]
        self._differing = [(a, ours), (b, list(dict.fromkeys([*theirs, *proof.unproven_nodes])))]
        self._conditions = [(model, _conditions(model, nodes)) for model, nodes in self._differing]

    def edges(self, sizes: Sizes) -> tuple[list[Edge], list[Edge]]:
        """The edges that belong to the difference, and the rest. Other dims are as in `sizes`."""
        ours, theirs = (list(_bounds(m, m.model.graph.all_nodes())) for m in (self._a, self._b))
        near = (_bounds(model, nodes) for model, nodes in (*self._conditions, *self._differing))
        aimed = [*self._sizes_that_differ(sizes)]
        aimed += self._solve([*one_sided(ours, theirs), *itertools.chain(*near)], sizes)
        rest = [edge for edge in self._solve(ours, sizes) if edge not in aimed]
        return list(dict.fromkeys(aimed)), sorted(set(rest), key=lambda e: (e.size, e.name or ""))

    def _solve(self, bounds: Iterable[tuple[Any, int]], sizes: Sizes) -> Iterator[Edge]:
        """Where each size reaches its bound, and where it last equals it."""
        for size, bound in itertools.islice(dict.fromkeys(bounds), _MOST_EDGES):
            if self._at(size, sizes) is None:
                edges = [Edge(None, bound)]
            else:
                edges = [
                    Edge(name, self._first_reaching(size, bound + step, sizes, name) - step)
                    for name, step in itertools.product(self._a.names_in([size]), (0, 1))
                ]
            yield from (edge for edge in edges if edge.size < INT32_MAX - 1)

    def _first_reaching(self, size: Any, goal: int, sizes: Sizes, name: str) -> int:
        def reaches(n: int) -> bool:
            return (self._at(size, sizes | {name: n}) or 0) >= goal

        return INT32_MAX if (first := first_where(range(INT32_MAX), reaches)) is None else first

    def _sizes_that_differ(self, sizes: Sizes) -> Iterator[Edge]:
        """For each dim or element that the models compute differently, a size that shows it."""
        for gap in dict.fromkeys(x - y for each in self._mismatches for x, y in each.unequal_sizes):
            for dim in symbols_of([gap]):
                for name in self._a.names_in([dim]):
                    trials = (n for n in trial_sizes(dim, [gap]) if n > 1)
                    parting = (Edge(name, n) for n in trials if self._at(gap, sizes | {name: n}))
                    yield from itertools.islice(parting, 1)

    def _at(self, size: Any, sizes: Sizes) -> int | None:
        return size_at([size], self._b.with_twins(self._a.with_twins(sizes)))


def _nodes(side: Side) -> list[ir.Node]:
    return list(side.nodes or filter(None, [side.value.producer()]))


def _conditions(model: InputConstraints, nodes: Iterable[ir.Node]) -> list[ir.Node]:
    """The last nodes of the conditions that these nodes run under, or choose by."""
    nodes = list(nodes)
    graphs = {node.graph for node in nodes}
    found = [node for node in nodes if is_op(node, "If", "Where")]
    for node in model.model.graph.all_nodes():
        inside = (graph for body in subgraphs(node) for graph in nested_graphs(body))
        if is_op(node, "If") and not graphs.isdisjoint(inside):
            found.append(node)
    values, found = [value for node in found for value in node.inputs[:1]], []
    for _ in range(_CONDITION_DEPTH):
        producers = dict.fromkeys(filter(None, (value.producer() for value in values if value)))
        values = [value for node in producers for value in node.inputs]
        found += producers
    return found


def _works_on_floats(node: ir.Node, model: InputConstraints) -> bool:
    dtype = model.fact(node.inputs[0]).dtype if node.inputs else None
    return dtype is not None and dtype.is_floating_point()


def _limits(model: InputConstraints, node: ir.Node) -> list[Any]:
    """A node's bounds and divisors, the length that it pads or crops to, and its type's limits."""
    is_integer_division = is_op(node, "Div") and not _works_on_floats(node, model)
    if is_op(node, *COMPARISONS, "Min", "Max", "Clip", "Mod", "Sub") or is_integer_division:
        return [x for value in node.inputs for x in model.constant(value, 8) or ()]
    return list(type_limits(node, model))


def _bounds(model: InputConstraints, nodes: Iterable[ir.Node]) -> Iterator[tuple[Any, int]]:
    """Pairs of a size, None if unknown, and a constant that it is held against."""
    for node in nodes:
        pairs: list[tuple[Any, Any]] = []
        if is_op(node, "Slice"):
            with contextlib.suppress(Unknown):
                dims = model.dims(node.inputs[0])
                for axis, start, end, _ in slice_bounds(model.call(node)):
                    pairs += itertools.product([dims[axis] if dims else None], (start, end))
        elif numbers := _limits(model, node):
            known = [x for value in node.inputs for x in (model.fact(value).elements or ())[:8]]
            sizes = [x for x in known if model.names_in([x])]
            # Integers in a tensor that grows with a dim may be positions.
            grows = any(model.names_in(model.dims(value) or ()) for value in node.inputs)
            if not sizes and grows and not _works_on_floats(node, model):
                sizes = [None]
            pairs = list(itertools.product(sizes, numbers))
        for size, bound in pairs:
            if isinstance(size, int):
                size, bound = bound, size
            is_number = isinstance(bound, int | float) and 1 <= abs(bound) < NO_LIMIT
            if is_number and not isinstance(size, int):
                yield size, int(abs(bound))
