"""Marks: the values at which two models are likeliest to differ, read from both graphs.

One rule serves every op: any number or string that a node holds may be a value at which it starts
to behave differently, be it a bound, a tree's threshold, a category or a code for "missing".
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple, TypeVar

import onnx_ir as ir

from onnx_preflight.analysis import COMPARISONS, INTEGER_RANGES
from onnx_preflight.graph import is_op, subgraphs
from onnx_preflight.sizes import InputConstraints
from onnx_preflight.verification.inputs.roles import (
    NO_LIMIT,
    Mark,
    find_role,
    held_values,
)

_T = TypeVar("_T", bound=Hashable)
_MOST_MARKS = 2048
_LARGEST_UNTRACED = 1e6  # a larger constant, far from the inputs, is a mask value
_MOST_TRIPS = 2**18  # of a Loop; more would only run into the time limit
_TIES = (0.0, 0.5, 1.0, -1.0, 1.5, 2.5, -0.5)  # where signs and roundings change
# Where a type stops holding every integer, overflows, and underflows.
_FLOAT_LIMITS = {
    ir.DataType.FLOAT16: (2048, 65504, 3e-8),
    ir.DataType.BFLOAT16: (256,),
    ir.DataType.FLOAT: (2**24,),
}


class _Threshold(NamedTuple):
    op_type: str
    mark: Mark


class _Held(NamedTuple):
    """What a node holds. Nodes that only one model has hold what the rewrite changed."""

    op_type: str
    values: tuple[Mark, ...]


class Marks:
    """Values to feed, from the original `a` and its rewrite `b`."""

    def __init__(self, a: InputConstraints, b: InputConstraints) -> None:
        self._a, self._b = a, b

    def changed(self, name: str) -> list[Mark]:
        """The thresholds on an input that only one model has, and those of its comparisons."""
        ours, theirs = self._thresholds[name]
        found = one_sided(ours, theirs) + [t for t in ours if t.op_type in COMPARISONS][:8]
        marks = [t.mark for t in found]
        marks += [t.mark for t in ours if t.mark in (math.nan, math.inf, -math.inf)]
        return _distinct([*marks, math.nan] if self._treat_nan_differently else marks)

    def compared(self, name: str) -> list[Mark]:
        """What either model compares the input with."""
        every = itertools.chain(*self._thresholds[name])
        return _distinct(t.mark for t in every if t.op_type in COMPARISONS)

    def every(self, name: str) -> list[Mark]:
        """All thresholds on an input, and what the changed nodes hold wherever they are."""
        marks = [t.mark for t in itertools.chain(*self._thresholds[name])]
        if find_role(self._a.ports[name], self._a).is_data:
            is_float = _is_float(self._a.ports[name], self._a)
            held = (x for node in self._changed_nodes for x in node.values)
            marks += [
                x
                for x in held
                if isinstance(x, float) == is_float
                and (not isinstance(x, float) or abs(x) <= _LARGEST_UNTRACED)
            ]
        return _distinct(marks)

    def by_column(self, name: str) -> list[list[list[float]]]:
        """Guesses at the thresholds of each column of an input, the likeliest first.

        A tree lists its thresholds, and the column that each is for. So any two attributes of one
        length may be such a pair, if one holds floats and the other valid column numbers.
        """
        axes = self._a.axes[name]
        if len(axes) != 2 or not isinstance(width := axes[1], int):
            return []
        ways = []
        for node in (*self._a.model.graph.all_nodes(), *self._b.model.graph.all_nodes()):
            attributes = node.attributes.values()
            integers = [x.value for x in attributes if x.type is ir.AttributeType.INTS]
            floats = [x.value for x in attributes if x.type is ir.AttributeType.FLOATS]
            for indices, numbers in itertools.product(integers, floats):
                if len(indices) == len(numbers) > 1 and 0 <= min(indices) < max(indices) < width:
                    columns: list[dict[float, None]] = [{} for _ in range(width)]
                    for index, number in zip(indices, numbers):
                        columns[index][number] = None
                    ways.append([list(column) for column in columns])
        return sorted(ways, key=lambda columns: -sum(map(bool, columns)))

    def scales(self) -> list[float]:
        """Magnitudes for float data, to reach thresholds that cannot be traced back to an input."""
        ours, theirs = (
            [x for node in sorted(side, key=lambda n: len(n.values)) for x in node.values]
            for side in self._nodes
        )
        compared = (x for n in self._nodes[0] if n.op_type in COMPARISONS for x in n.values)
        scales: dict[int, float] = {}  # one for each power of 4
        for number in (*one_sided(ours, theirs), *compared):
            if isinstance(number, float) and 0 < (x := abs(number)) < NO_LIMIT:
                # A small threshold is often held against a square, as an epsilon against variance.
                for scale in (x, 16 * x) if x >= 1 else (x, math.sqrt(x)):
                    scales.setdefault(round(math.log(scale, 4)), scale)
        return [scale for power, scale in scales.items() if power]

    @cached_property
    def _thresholds(self) -> dict[str, list[list[_Threshold]]]:
        """For each input, those of both models."""
        models = self._a, self._b
        return {
            name: [list(_on(m.ports[name], m)) if name in m.ports else [] for m in models]
            for name in self._a.axes
        }

    @cached_property
    def _nodes(self) -> list[list[_Held]]:
        return [
            [_held(node, m) for node in m.model.graph.all_nodes() if node in m.live]
            for m in (self._a, self._b)
        ]

    @cached_property
    def _changed_nodes(self) -> list[_Held]:
        return one_sided(*self._nodes)

    @cached_property
    def _treat_nan_differently(self) -> bool:
        """Whether a test for NaN changed, or both models compare floats but not in the same way.

        NaN fails every comparison, so `x <= t` is not the opposite of `x > t`. It is not fed to
        other models: kernels that are otherwise equal, as Max and Relu, differ on it.
        """
        if any(node.op_type == "IsNaN" for node in self._changed_nodes):
            return True
        ours, theirs = ([node for node in side if _compares_floats(node)] for side in self._nodes)
        return bool(ours and theirs and one_sided(ours, theirs))


def _compares_floats(node: _Held) -> bool:
    compares = node.op_type in COMPARISONS or node.op_type.startswith("TreeEnsemble")
    return compares and any(isinstance(x, float) for x in node.values)


def _held(node: ir.Node, model: InputConstraints) -> _Held:
    values = [] if is_op(node, "Constant") else held_values(node, model)
    limits = type_limits(node, model)
    if limits and _is_float(node.inputs[0], model):
        limits = tuple(map(float, limits))
    return _Held(node.op_type, (*values, *limits))


def _on(value: ir.Value, model: InputConstraints) -> Iterator[_Threshold]:
    """The thresholds of the nodes that a value reaches, as elements of that value."""
    role = find_role(value, model)
    for path, node, index in role.readers:
        if node not in model.live or (role.is_binary and node.op_type not in COMPARISONS):
            continue
        is_float = _is_float(path.value, model)
        marks = [x for x in held_values(node, model) if isinstance(x, float) == is_float]
        marks += type_limits(node, model)
        marks = [x for x in marks if isinstance(x, str) or not abs(x) >= NO_LIMIT]  # keeps NaN
        if is_op(node, "IsNaN") or (is_op(node, "Equal") and len(set(node.inputs)) == 1):
            marks.append(math.nan)
        elif is_op(node, "IsInf"):
            marks += [math.inf, -math.inf]
        elif is_float and len(node.inputs) == 1 and not marks:
            marks += _TIES
        elif is_op(node, "Loop") and index == 0:
            # The counter stops one short of the trip count. Also go well past its thresholds,
            # since a sum over all iterations hides a few wrong ones.
            counters = (counter for body in subgraphs(node) for counter in body.inputs[:1])
            inner = [t.mark for counter in counters for t in _on(counter, model)]
            near = [x for x in inner if not isinstance(x, str) and x <= _MOST_TRIPS]
            marks = [n * x + 1 for x in near for n in (1, 2)]
        for mark in marks:
            is_number = not isinstance(mark, str) and math.isfinite(mark)
            yield _Threshold(node.op_type, path.source_of(float(mark)) if is_number else mark)


def type_limits(node: ir.Node, model: InputConstraints) -> tuple[float, ...]:
    """The values that a node's result type cannot hold, if that type is not its operand's."""
    if not is_op(node, "Cast", "CastLike"):
        return ()
    source, target = (model.fact(value).dtype for value in (node.inputs[0], node.outputs[0]))
    if source is None or target in (source, ir.DataType.BOOL):
        return ()
    if target in _FLOAT_LIMITS and (source.is_integer() or source.itemsize > 2):
        return _FLOAT_LIMITS[target]
    # A float that is too large for an integer has no defined result.
    return tuple(INTEGER_RANGES.get(target, ())) if target and source.is_integer() else ()


def _is_float(value: ir.Value | None, model: InputConstraints) -> bool:
    dtype = model.fact(value).dtype
    return dtype is None or dtype.is_floating_point()


def one_sided(ours: Iterable[_T], theirs: Iterable[_T]) -> list[_T]:
    """What one list has more often than the other."""
    counts = Counter(ours)
    counts.subtract(theirs)
    return [item for item, count in counts.items() if count]


def _distinct(marks: Iterable[Mark]) -> list[Mark]:
    """Each once. Of very many, an even sample."""
    distinct = list(dict.fromkeys(marks))
    return distinct[:: len(distinct) // _MOST_MARKS + 1]
