"""Integer overflow that the dim ranges can reach."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_preflight.analysis import (
    INTEGER_RANGES,
    MAX_DIM,
    RESHAPES,
    Analysis,
    Int,
    Origin,
    Symbol,
    at_least,
    describe_overflow,
    evaluate,
    sentinel_origin,
    show_integer,
    symbols_of,
)
from onnx_preflight.checks.findings import (
    Entry,
    Kind,
    finding,
    pinned_sizes,
    show_sizes,
    unproven,
)
from onnx_preflight.dims import INT32_MAX, DimRange
from onnx_preflight.graph import is_op, producer_of
from onnx_preflight.sizes import (
    constants_in,
    first_where,
    searched_range,
)

INT32, INT64 = ir.DataType.INT32, ir.DataType.INT64
_KINDS = {INT32: Kind.INT32_OVERFLOW, INT64: Kind.INT64_OVERFLOW}
_BINARY = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul}
_GROWING = (*_BINARY, "Pow", "CumSum", "ReduceSum", "ReduceProd")
_ORDINARY_SIZE = 4096  # a dim with no range is taken to reach this
_MAX_CORNERS = 64
_MAX_PAIRS = 16
_MAX_RISING_DEPTH = 6

# For each integer tensor seen so far, some of its elements, including the least and the greatest.
_Extremes = Mapping[ir.Value | None, Sequence[Int]]


@dataclass(frozen=True)
class _Overflow:
    """A result outside `dtype`. The last dim in `sizes` is as small as still overflows."""

    node: ir.Node
    dtype: ir.DataType
    result: int
    sizes: dict[str, int]


def integer_overflows(
    facts: Analysis, ranges: Mapping[str, DimRange], *, int32: bool
) -> Iterator[Entry]:
    extremes: dict[ir.Value | None, Sequence[Int]] = {}
    overflows = []
    for node in facts.running_nodes():
        if int32:
            yield from _wide_constants(node, facts)
        dtype = facts[node.outputs[0]].dtype
        if dtype is None or dtype not in _KINDS:
            continue
        results = _extreme_results(node, facts, extremes)
        extremes[node.outputs[0]] = results or ()
        is_narrowing = (
            is_op(node, "Cast") and dtype == INT32 and facts[node.inputs[0]].dtype == INT64
        )
        may_exceed_operands = is_narrowing or is_op(node, *_GROWING)
        if not may_exceed_operands and not is_op(node, "Range", "Size", "Shape", "Neg"):
            continue
        widths = [INT64, INT32] if int32 and dtype == INT64 else [dtype]
        for width in widths:
            may_overflow = [x for x in results or () if not _always_fits(x, width)]
            if results is None or any(
                s.origin is not Origin.INPUT for s in symbols_of(may_overflow)
            ):
                if may_exceed_operands and width == widths[-1]:  # report only the narrowest
                    message = f"whether this {node.op_type} overflows depends on the inputs' values"
                    yield unproven(node, _KINDS[width], message)
            elif not may_overflow:
                continue
            elif overflow := _find_overflow(node, facts, width, may_overflow, _ORDINARY_SIZE):
                if not _is_inherited(overflow, extremes):
                    overflows.append(overflow)
                break  # what overflows int64 need not be reported for int32 too
            elif entry := _unproven(node, facts, width, may_overflow):
                yield entry
    yield from _findings(overflows, facts, ranges)


def _wide_constants(node: ir.Node, facts: Analysis) -> Iterator[Entry]:
    """Stored numbers that narrowing would change."""
    # Slice bounds have their own check. The others pass the number on, or their result is checked.
    if is_op(node, "Slice", "Concat", "Cast", *RESHAPES, *_GROWING):
        return
    for value in node.inputs:
        if value is None or facts[value].dtype != INT64 or is_op(value.producer(), *_GROWING):
            continue
        if wide := [x for x in facts[value].constant or () if not _always_fits(x, INT32)]:
            message = (
                f"{node.op_type} reads {show_integer(wide[0])} from {value.name}, outside int32"
            )
            yield finding(node, Kind.INT32_OVERFLOW, message, "Store a smaller number.")


def _always_fits(x: Int, dtype: ir.DataType) -> bool:
    least, most = INTEGER_RANGES[dtype]
    return at_least(x, least) and at_least(most, x)


def _first_outside(
    results: Sequence[Int], dtype: ir.DataType, sizes: Mapping[str, int]
) -> int | None:
    least, most = INTEGER_RANGES[dtype]
    numbers = (evaluate(x, sizes) for x in results)
    return next((number for number in numbers if not least <= number <= most), None)


def _extreme_results(node: ir.Node, facts: Analysis, extremes: _Extremes) -> Sequence[Int] | None:
    """Numbers that the node really computes, among them its least and its greatest."""
    fact = facts[node.outputs[0]]
    known = facts.unwrapped(node) or fact.elements
    if known is not None:
        return known
    operands = [facts[value].elements or extremes.get(value) for value in node.inputs]
    if is_op(node, "Range") and all(operands) and fact.dims:
        start, delta = facts[node.inputs[0]].elements, facts[node.inputs[2]].elements
        if start is None or delta is None:
            return None
        return start[0], start[0] + (fact.dims[0] - 1) * delta[0]
    if is_op(node, *RESHAPES, "Cast", "Expand", "Tile", "Transpose"):
        is_from_integers = facts[node.inputs[0]].dtype in INTEGER_RANGES
        return operands[0] if is_from_integers and operands[0] else None
    if is_op(node, *_BINARY) and len(operands) == 2 and operands[0] and operands[1]:
        # `[N, 1] * [1, K]` multiplies the greatest elements with each other. `[N] * [N]` may not.
        left, right = (reversed(facts[value].dims or ()) for value in node.inputs)
        is_outer_product = all(1 in pair for pair in zip(left, right))
        if is_outer_product and len(operands[0]) * len(operands[1]) <= _MAX_PAIRS:
            return [_BINARY[node.op_type](x, y) for x in operands[0] for y in operands[1]]
        # Two vectors that rise from 0 or more, such as `r * r` of a Range, are greatest together.
        if is_op(node, "Add", "Mul") and all(_rises(value, facts) for value in node.inputs):
            if facts[node.inputs[0]].dims == facts[node.inputs[1]].dims:
                return list(map(_BINARY[node.op_type], operands[0], operands[1]))
    return None


def _rises(value: ir.Value | None, facts: Analysis, depth: int = 0) -> bool:
    """Whether a value is a number or a counting vector that is never negative and never falls."""
    fact, node = facts[value], producer_of(value)
    if fact.elements is not None:
        return fact.count == 1 and at_least(fact.elements[0], 0)
    if node is None or depth == _MAX_RISING_DEPTH or len(fact.dims or ()) != 1:
        return False
    operands = node.inputs[::2] if is_op(node, "Range") else node.inputs  # its start and its step
    return is_op(node, "Add", "Mul", "Range") and all(_rises(v, facts, depth + 1) for v in operands)


def _find_overflow(
    node: ir.Node, facts: Analysis, dtype: ir.DataType, results: Sequence[Int], default_size: int
) -> _Overflow | None:
    """Try the corners of the ranges, and then lower the widest dim as far as it overflows."""
    # Keep the guards that depend on input dims alone. Any other guard is taken to be true.
    guards = [
        guard
        for guard in map(facts.current, facts.call(node).frame.guards)
        if all(symbol.origin is Origin.INPUT for symbol in symbols_of([guard]))
    ]

    def largest(symbol: Symbol) -> int:
        return symbol.hi if symbol.hi < MAX_DIM else max(default_size, symbol.lo)

    def overflows(sizes: Mapping[str, int]) -> bool:
        is_reached = all(evaluate(guard, sizes) for guard in guards)
        return is_reached and _first_outside(results, dtype, sizes) is not None

    def corners_of(symbol: Symbol) -> list[int]:
        ends = [largest(symbol), searched_range(symbol).start]
        near_guards = (c + step for c in constants_in(guards) for step in (-1, 0, 1))
        return [*ends, *(size for size in sorted(set(near_guards)) if ends[1] < size < ends[0])]

    symbols = sorted({s.name: s for s in symbols_of((*guards, *results))}.values(), key=largest)
    names = [symbol.name for symbol in symbols]
    corners = itertools.islice(itertools.product(*map(corners_of, symbols)), _MAX_CORNERS)
    sizes = next(filter(overflows, (dict(zip(names, corner)) for corner in corners)), None)
    if sizes is None:
        return None
    if symbols:
        widest = symbols[-1]
        smaller = range(searched_range(widest).start, sizes[widest.name])
        if least := first_where(smaller, lambda n: overflows({**sizes, widest.name: n})):
            sizes[widest.name] = least
    return _Overflow(node, dtype, _first_outside(results, dtype, sizes) or 0, sizes)


def _is_inherited(overflow: _Overflow, extremes: _Extremes) -> bool:
    """Whether an operand has overflowed already. Its producer is then reported instead."""
    if is_op(overflow.node, "Cast"):  # its operand is of a wider type
        return False
    operands = [
        x
        for value in overflow.node.inputs
        if value is not None and is_op(value.producer(), *_GROWING, *RESHAPES)
        for x in extremes.get(value, ())
        if not isinstance(x, int)
    ]
    if any(symbol.name not in overflow.sizes for symbol in symbols_of(operands)):
        return False
    return _first_outside(operands, overflow.dtype, overflow.sizes) is not None


def _unproven(
    node: ir.Node, facts: Analysis, dtype: ir.DataType, results: Sequence[Int]
) -> Entry | None:
    """For results that fit at every size tried, without a proof that they always do."""
    unbounded = [symbol.name for symbol in symbols_of(results) if symbol.hi >= MAX_DIM]
    if not unbounded:
        return unproven(
            node,
            _KINDS[dtype],
            f"{results[0]} could not be proven to stay within {dtype.name.lower()}",
        )
    if _find_overflow(node, facts, dtype, results, INT32_MAX // 2) is None:
        return None  # it only overflows where the dim itself nearly does
    names = ", ".join(unbounded)
    message = f"{node.op_type} computes {results[0]}, which overflows if {names} grows enough"
    fix = f"Give a range with --dim {unbounded[-1]}=..SIZE."
    return unproven(node, _KINDS[dtype], message, fix)


def _findings(
    overflows: list[_Overflow], facts: Analysis, ranges: Mapping[str, DimRange]
) -> Iterator[Entry]:
    # The smallest sizes come first, so the first limit on a dim is the one safe for all nodes.
    safe_sizes: dict[tuple[ir.DataType, str, tuple[tuple[str, int], ...]], int] = {}
    for overflow in sorted(overflows, key=lambda overflow: list(overflow.sizes.values())[-1:]):
        node, dtype, sizes = overflow.node, overflow.dtype, overflow.sizes
        message = describe_overflow(facts, node, overflow.result, dtype.name.lower())
        fix = "Remove the arithmetic on the huge constant from the model's source."
        if sizes:
            message = f"at {show_sizes(sizes, ranges)}, {message}"
            *others, (name, size) = sizes.items()
            safe = safe_sizes.setdefault((dtype, name, tuple(others)), size - 1)
            if safe > 0:
                given = ranges.get(name, DimRange())
                shown = given.show(min(given.at_most(safe), safe))
                message += f"; the largest safe {name} is {shown}"
                if not sentinel_origin(facts, node):
                    fix = "Keep the input within that size, or divide before multiplying."
        yield finding(node, _KINDS[dtype], message, fix, pinned_sizes(ranges) | sizes)
