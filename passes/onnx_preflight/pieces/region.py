"""A set of nodes that can be computed band by band along one axis.

Lengths are counted in *units*. Each tensor has a whole number of elements to a unit, its *scale*:
across a Conv with a stride of 2, the operand has 2 and the result 1. A *piece* is the same
computation with some units taken off the front and the back of every tensor. Its results are those
of the whole, but for a margin at each cut, where padding stood in for data.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import onnx_ir as ir

from onnx_preflight.analysis import Analysis
from onnx_preflight.pieces.axis_rules import Dependence, Follow, dependence


class Band(NamedTuple):
    """A tensor, the axis along which it is cut, and its elements to a unit."""

    value: ir.Value
    axis: int
    scale: int


class Margin(NamedTuple):
    front: int = 0
    back: int = 0


@dataclass(frozen=True)
class Region:
    """Use `region_of` to make one.

    Attributes:
        axes: The nodes in order, each with the axis of its results.
        dependences: What that axis of each node depends on.
        bands: For each node, its operands that are cut, by index.
        results: Every result of the nodes.
        outputs: Those that are needed outside.
        margin: The units that a piece needs on each side of those that it is to give.
        least_block: The fewest units that a piece may give. It exceeds any tensor's margins.
    """

    axes: dict[ir.Node, int]
    dependences: dict[ir.Node, Dependence]
    bands: dict[ir.Node, dict[int, Band]]
    results: dict[ir.Value, Band]
    outputs: list[Band]
    margin: Margin
    least_block: int

    @property
    def inputs(self) -> list[Band]:
        """The tensors from outside that are cut."""
        cut = (band for bands in self.bands.values() for band in bands.values())
        return list(dict.fromkeys(band for band in cut if band.value not in self.results))


def region_of(
    axes: Mapping[ir.Node, int], outputs: Sequence[ir.Value], facts: Analysis
) -> Region | None:
    """The region of these nodes, which must be in order, or None if they cannot be cut so."""
    found = {node: dependence(node, axis, facts) for node, axis in axes.items()}
    dependences = {node: each for node, each in found.items() if each is not None}
    if not outputs or len(dependences) < len(axes) or not _axes_agree(axes, dependences):
        return None
    if (scales := _scales(dependences)) is None:
        return None
    results = {
        v: Band(v, axes[node], scales[node]) for node in axes for v in node.outputs if v.name
    }
    bands = {
        node: {
            index: Band(value, follow.axis, scales[node] * follow.down // follow.up)
            for index, value, follow in _followed(node, dependences[node])
        }
        for node in axes
    }
    margins = _margins(dependences, scales)
    kept = [margins[value.producer()] for value in outputs]
    margin = Margin(max(each.front for each in kept), max(each.back for each in kept))
    least_block = 1 + max(map(sum, margins.values()))
    given = [results[value] for value in outputs]
    return Region(dict(axes), dependences, bands, results, given, margin, least_block)


def _followed(node: ir.Node, found: Dependence) -> Iterator[tuple[int, ir.Value, Follow]]:
    for index, follow in found.follows.items():
        if (value := node.inputs[index]) is not None:
            yield index, value, follow


def _axes_agree(axes: Mapping[ir.Node, int], dependences: Mapping[ir.Node, Dependence]) -> bool:
    """Whether each node reads the results of the others along the axis that they are cut on."""
    for node, found in dependences.items():
        for index, value in enumerate(node.inputs):
            producer = None if value is None else value.producer()
            if producer is not None and producer in axes:
                if index not in found.follows or found.follows[index].axis != axes[producer]:
                    return False
    return True


def _scales(dependences: Mapping[ir.Node, Dependence]) -> dict[ir.Node, int] | None:
    """The least whole scale of each node's results. None if they clash, or are not all linked."""
    links: dict[ir.Node, list[tuple[ir.Node, Fraction]]] = {node: [] for node in dependences}
    for node, found in dependences.items():
        for _, value, follow in _followed(node, found):
            if (producer := value.producer()) is not None and producer in links:
                links[producer].append((node, Fraction(follow.up, follow.down)))
                links[node].append((producer, Fraction(follow.down, follow.up)))
    pending = [next(iter(links))]
    scales = {pending[0]: Fraction(1)}
    while pending:
        node = pending.pop()
        for other, ratio in links[node]:
            if other not in scales:
                pending.append(other)
            if scales.setdefault(other, scales[node] * ratio) != scales[node] * ratio:
                return None
    if len(scales) < len(links):
        return None
    of_operands = (
        scales[node] * follow.down / follow.up
        for node, found in dependences.items()
        for follow in found.follows.values()
    )
    whole = math.lcm(*(scale.denominator for scale in (*scales.values(), *of_operands)))
    return {node: int(scale * whole) for node, scale in scales.items()}


def _margins(
    dependences: Mapping[ir.Node, Dependence], scales: Mapping[ir.Node, int]
) -> dict[ir.Node | None, Margin]:
    """How many units of each node's results are wrong next to a cut."""
    elements: dict[ir.Node | None, Margin] = {}
    for node, found in dependences.items():
        front = back = 0
        for _, value, follow in _followed(node, found):
            wrong = elements.get(value.producer(), Margin())
            front = max(front, ceil_div(wrong.front * follow.up + follow.front, follow.down))
            back = max(back, ceil_div(wrong.back * follow.up + follow.back, follow.down))
        elements[node] = Margin(front, back)
    return {
        node: Margin(*(ceil_div(count, scale) for count in elements[node]))
        for node, scale in scales.items()
    }


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
