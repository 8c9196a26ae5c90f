"""Whether the types and shapes stored in a model agree with the analysis."""

from __future__ import annotations

import re
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from onnx_preflight.analysis import (
    MAX_DIM,
    SENTINEL,
    Analysis,
    Atom,
    Expr,
    Int,
    Need,
    Origin,
    at_least,
    differ,
    equal,
    evaluate,
    read_expression,
    substitute,
    symbol,
    symbols_of,
)
from onnx_preflight.dims import real_name
from onnx_preflight.graph import is_op, subgraphs
from onnx_preflight.sizes.nearest import find_sizes
from onnx_preflight.sizes.trials import input_ranges

_NEAR = 4096  # a sentinel is often off by a small offset
# Multiples of 3840 divide by most strides, so a name such as `N/4` is right at those sizes.
_ORDINARY, _SMALL, _HUGE = 3840, 5, 3840 * 4096


@dataclass
class _Answers:
    """What has been worked out for one analysis. Many values have the same dims."""

    meanings: dict[str, list[Int]] = field(default_factory=dict)
    equal: dict[tuple[Int, Int], bool] = field(default_factory=dict)
    disproven: dict[tuple[Int, Int], bool] = field(default_factory=dict)


_answers: weakref.WeakKeyDictionary[Analysis, _Answers] = weakref.WeakKeyDictionary()


def annotated_values(facts: Analysis) -> Iterator[ir.Value]:
    """The values whose annotation the graph could contradict: node outputs and Loop states."""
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


def meanings_of(name: str, facts: Analysis) -> list[Int]:
    """The sizes that a dim name can mean: the input dim of that name, and the name as a sum."""
    known = _answers.setdefault(facts, _Answers()).meanings
    if name not in known:
        dims = {a.dim: facts.input_dims[a.dim] for a in facts.input_axes if a.dim == a.declared}
        found = [dims.get(name)]
        if name not in dims or name in facts.expression_names:
            found.append(read_expression(name, dims))
        known[name] = [size for size in found if size is not None]
    return known[name]


def equal_in_every_run(a: Int, b: Int, facts: Analysis) -> bool:
    """Whether two sizes are always equal, or a node requires them to be."""
    if a == b:
        return True
    known = _answers.setdefault(facts, _Answers()).equal
    if (a, b) not in known:
        known[a, b] = equal(a, b) or _is_required_equal(a, b, facts)
    return known[a, b]


def _is_required_equal(a: Int, b: Int, facts: Analysis) -> bool:
    # A broadcast makes `min(T, 512)` equal to T, since neither is 1 unless the other is.
    broadcast_suffices = _is_one_together(a, b)
    return any(
        not found.guards
        and (found.need is Need.EQUAL or (found.need is Need.BROADCAST and broadcast_suffices))
        and {facts.current(found.left), facts.current(found.right)} == {a, b}
        for found in facts.requirements
    )


def _is_one_together(a: Int, b: Int) -> bool:
    """Whether two sizes that depend on one dim are either equal or both at least 2."""
    symbols = symbols_of((a, b))
    if len(symbols) != 1:
        return False
    (only,) = symbols
    above_one = {only: symbol(only.name, min(max(only.lo, 2), only.hi), only.hi, only.origin)}
    return all(at_least(substitute(x, above_one), 2) for x in (a, b)) and all(
        evaluate(a, {only.name: size}) == evaluate(b, {only.name: size})
        for size in range(max(only.lo, 0), 2)
    )


class Stated:
    """One value's annotated dims and its proven ones. An annotation of another rank is ignored."""

    def __init__(self, value: ir.Value, facts: Analysis) -> None:
        self._facts = facts
        self._is_output = value.is_graph_output()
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
            return dim < 0 or _poisoned(dim) or _disproven(dim, proven, self._facts)
        name = real_name(dim) or ""
        if name not in self._facts.input_dims and _has_poison(name):
            return True
        if self._is_output:  # an output's name is only a label; in a branch it is the If's
            return False
        meanings = meanings_of(name, self._facts)
        return bool(meanings) and all(_disproven(x, proven, self._facts) for x in meanings)


def _has_poison(name: str) -> bool:
    """Tools write sums such as "N + 9223372036854775805" as names."""
    numbers = re.findall(r"(?<![\w.])\d{9,}(?![\w.])", name)
    return any(len(number) > 19 or _poisoned(int(number)) for number in numbers)


def _poisoned(dim: int) -> bool:
    """Whether a dim is a sentinel, or is near one because a tool added an offset to it."""
    return dim > MAX_DIM or any(
        abs(dim - huge) <= _NEAR for huge in (SENTINEL, 2**30, 2**31, 2**32)
    )


def _disproven(claim: Int, proven: Int | None, facts: Analysis) -> bool:
    """Whether they differ in an ordinary run. A difference only at sizes 0 and 1 is allowed."""
    if proven is None or claim == proven:
        return False
    known = _answers.setdefault(facts, _Answers()).disproven
    if (claim, proven) not in known:
        known[claim, proven] = differ(claim, proven) or _differ_in_a_run(claim, proven, facts)
    return known[claim, proven]


def _differ_in_a_run(claim: Int, proven: Int, facts: Analysis) -> bool:
    parts = (proven, *proven.nested) if isinstance(proven, Expr) else ()
    if any(s.origin is not Origin.INPUT for s in symbols_of((claim, proven))):
        return False
    if any(isinstance(part, Atom) and part.op.name == "broadcast" for part in parts):
        return False  # only the user knows which operand of the broadcast is 1
    allowed = input_ranges(facts, least=2)
    for unit in (_ORDINARY, _SMALL if isinstance(claim, int) else _HUGE):
        wanted = {
            name: min(max(size, allowed[name][0]), allowed[name][-1])
            for name, size in facts.sizes_as_declared(unit).items()
        }
        if evaluate(claim, wanted) == evaluate(proven, wanted):
            continue
        # The nodes may rule these sizes out. If no size is found to run, only _ORDINARY counts.
        sizes = find_sizes(facts.requirements, wanted, allowed)
        if sizes is None:
            return unit == _ORDINARY
        if evaluate(claim, sizes) != evaluate(proven, sizes):
            return True
    return False
