"""Integer overflow that the dim ranges can reach."""

from __future__ import annotations

import bisect
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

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
from onnx_preflight.checks.findings import CheckReport, Finding, show_sizes
from onnx_preflight.dims import INT32_MAX, DimRange
from onnx_preflight.graph import is_op, label

INT32, INT64 = ir.DataType.INT32, ir.DataType.INT64
_BINARY = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul}
_GROWING = (*_BINARY, "Pow", "CumSum", "ReduceSum", "ReduceProd")
_ORDINARY = 4096  # a dim with no range is taken to reach this
_MAX_CORNERS = 64


class _Breach(NamedTuple):
    node: ir.Node
    kind: str
    result: int
    sizes: dict[str, int]  # the last one is the least at which it overflows, given the others


def check_overflows(
    facts: Analysis, ranges: Mapping[str, DimRange], report: CheckReport, *, int32: bool
) -> None:
    extremes: dict[ir.Value | None, Sequence[Int]] = {}
    breaches = []
    for node in _running_nodes(facts):
        dtype = facts[node.outputs[0]].dtype
        if int32:
            report.findings += _wide_constants(node, facts)
        if dtype not in (INT32, INT64):
            continue
        results = _results(node, facts, extremes)
        extremes[node.outputs[0]] = results or ()
        narrowing = is_op(node, "Cast") and dtype == INT32 and facts[node.inputs[0]].dtype == INT64
        if not (narrowing or is_op(node, *_GROWING, "Range", "Size", "Shape", "Neg")):
            continue
        for width in dict.fromkeys((dtype, INT32 if int32 else dtype)):
            kind, limits = f"{width.name.lower()}-overflow", INTEGER_RANGES[width]
            open_ = [x for x in results or () if not _inside(x, limits)]
            if results is not None and not open_:
                continue
            if results is None or any(s.origin is not Origin.INPUT for s in symbols_of(open_)):
                if (narrowing or is_op(node, *_GROWING)) and (width == INT32 or not int32):
                    message = (
                        f"whether this {node.op_type} fits depends on the values of the inputs"
                    )
                    report.unproven.append(Finding(kind, label(node), message))
            elif breach := _breach(node, kind, open_, limits, _ORDINARY):
                if not _inherited(node, facts, extremes, breach, limits):
                    breaches.append(breach)
                break
            elif note := _open_ended(node, kind, open_, limits):
                report.unproven.append(note)
    pins = {name: r.low for name, r in ranges.items() if r.pinned}
    report.findings += _findings(breaches, facts, ranges, pins)


def _running_nodes(facts: Analysis) -> Iterator[ir.Node]:
    return (n for graph in facts.graphs() if facts.may_run(graph) for n in graph if n.outputs)


def _wide_constants(node: ir.Node, facts: Analysis) -> Iterator[Finding]:
    """Stored numbers that narrowing would change. Slice bounds are a kind of their own."""
    for value in (
        () if is_op(node, "Slice", "Concat", "Cast", *RESHAPES, *_GROWING) else node.inputs
    ):
        if (
            value is not None
            and facts[value].dtype == INT64
            and not is_op(value.producer(), *_GROWING)
        ):
            wide = [x for x in facts[value].constant or () if not _inside(x, INTEGER_RANGES[INT32])]
            if wide:
                message = (
                    f"{node.op_type} reads {show_integer(wide[0])} from {value.name}, outside int32"
                )
                yield Finding("int32-overflow", label(node), message, "Store a smaller number.")


def _inside(x: Int, limits: tuple[int, int]) -> bool:
    return at_least(x, limits[0]) and at_least(limits[1], x)


def _results(
    node: ir.Node, facts: Analysis, extremes: Mapping[ir.Value | None, Sequence[Int]]
) -> Sequence[Int] | None:
    """Numbers that the node really computes, among them its least and its greatest."""
    fact = facts[node.outputs[0]]
    known = facts.unwrapped(node) or fact.elements
    if known is not None:
        return known
    operands = [facts[value].elements or extremes.get(value) for value in node.inputs]
    if is_op(node, "Range") and all(operands) and fact.dims:
        start, delta = facts[node.inputs[0]].elements, facts[node.inputs[2]].elements
        return start and delta and (start[0], start[0] + (fact.dims[0] - 1) * delta[0])
    if is_op(node, *RESHAPES, "Cast", "Expand", "Tile", "Transpose"):
        return (
            operands[0] if facts[node.inputs[0]].dtype in INTEGER_RANGES and operands[0] else None
        )
    if is_op(node, *_BINARY) and operands[0] and operands[1]:
        a, b = (reversed(facts[value].dims or ()) for value in node.inputs)
        every_pair_meets = all(1 in pair for pair in zip(a, b))
        if every_pair_meets and len(operands[0]) * len(operands[1]) <= 16:
            return [_BINARY[node.op_type](x, y) for x in operands[0] for y in operands[1]]
    return None


def _top(symbol: Symbol, default: int) -> int:
    return symbol.hi if symbol.hi < MAX_DIM else max(default, symbol.lo)


def _breach(
    node: ir.Node, kind: str, results: Sequence[Int], limits: tuple[int, int], reach: int
) -> _Breach | None:
    """Try the corners of the ranges, and then lower the widest dim as far as it still overflows."""
    symbols = sorted(symbols_of(results), key=lambda s: _top(s, reach))

    def outside(sizes: Mapping[str, int]) -> int | None:
        numbers = (evaluate(x, sizes) for x in results)
        return next((n for n in numbers if not limits[0] <= n <= limits[1]), None)

    ends = [(_top(s, reach), min(max(s.lo, 1), s.hi)) for s in symbols]
    for corner in itertools.islice(itertools.product(*ends), _MAX_CORNERS):
        sizes = {s.name: size for s, size in zip(symbols, corner)}
        if outside(sizes) is None:
            continue
        for s in symbols[-1:]:
            span = range(min(max(s.lo, 1), sizes[s.name]), sizes[s.name] + 1)
            first = bisect.bisect_left(
                span, True, key=lambda n: outside(sizes | {s.name: n}) is not None
            )
            sizes[s.name] = span[min(first, len(span) - 1)]
        return _Breach(node, kind, outside(sizes) or 0, sizes)
    return None


def _inherited(
    node: ir.Node,
    facts: Analysis,
    extremes: Mapping[ir.Value | None, Sequence[Int]],
    breach: _Breach,
    limits: tuple[int, int],
) -> bool:
    """Whether an operand has overflowed already, so that its node is the one to name."""
    computed = (
        v for v in node.inputs if v is not None and is_op(v.producer(), *_GROWING, *RESHAPES)
    )
    operands = [x for value in computed for x in extremes.get(value, ()) if not isinstance(x, int)]
    if is_op(node, "Cast") or any(s.name not in breach.sizes for s in symbols_of(operands)):
        return False
    return any(not limits[0] <= evaluate(x, breach.sizes) <= limits[1] for x in operands)


def _open_ended(
    node: ir.Node, kind: str, results: Sequence[Int], limits: tuple[int, int]
) -> Finding | None:
    unbounded = [s.name for s in symbols_of(results) if s.hi >= MAX_DIM]
    if not unbounded:
        return Finding(kind, label(node), f"{results[0]} could not be proven to fit")
    if _breach(node, kind, results, limits, INT32_MAX // 2) is None:
        return None  # the dim itself would be about to overflow
    names = ", ".join(unbounded)
    message = f"{node.op_type} computes {results[0]}, which overflows if {names} grows enough"
    return Finding(kind, label(node), message, f"Give a range with --dim {unbounded[-1]}=..SIZE.")


def _findings(
    breaches: list[_Breach], facts: Analysis, ranges: Mapping[str, DimRange], pins: dict[str, int]
) -> Iterator[Finding]:
    breaches.sort(key=lambda breach: list(breach.sizes.values())[-1:])
    safe: dict[tuple[object, ...], int] = {}  # the tightest limit on a dim, over all nodes
    for node, kind, result, sizes in breaches:
        narrow = kind.removesuffix("-overflow")
        message = describe_overflow(facts, node, result, narrow)
        fix = "Remove the arithmetic on the huge constant from the model's source."
        if sizes:
            *others, (name, size) = sizes.items()
            limit = safe.setdefault((kind, name, *others), size - 1)
            message = f"at {show_sizes(sizes, ranges)}, {message}"
            if limit > 0:
                message += (
                    f"; the largest safe {name} is {ranges.get(name, DimRange()).show(limit)}"
                )
            if limit > 0 and not sentinel_origin(facts, node):
                fix = "Keep the input within that size, or divide before multiplying."
        yield Finding(kind, label(node), message, fix, pins | sizes)
