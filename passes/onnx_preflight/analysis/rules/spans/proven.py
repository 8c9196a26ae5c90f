"""The least and the greatest element of an integer tensor whose elements are not tracked.

`Range(P, P + T)` spans P to P + T - 1, and still does after Unsqueeze and Expand. A Gather that
takes it as indices therefore needs P + T rows. Each function here runs after the node's rule.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable

import onnx_ir as ir

from onnx_preflight.analysis.call import Call
from onnx_preflight.analysis.facts import INTEGER_RANGES, Fact, Span
from onnx_preflight.analysis.rules.kernels import RESHAPES
from onnx_preflight.analysis.rules.slices import slice_bounds
from onnx_preflight.analysis.rules.sources import tensor_fact
from onnx_preflight.analysis.symbolic import (
    Expr,
    Int,
    Unknown,
    at_least,
    ceildiv,
    equal,
    maximum,
    minimum,
    select,
)
from onnx_preflight.ops import expect, normalized

_MAX_PARTS = 8  # operands or symbolic elements; each adds a case to the bounds


def span_of(fact: Fact) -> Span | None:
    """What a fact says about the range of its elements. None if the tensor holds no integers."""
    if fact.dtype not in INTEGER_RANGES:
        return None
    if fact.span is not None:
        return fact.span
    elements = fact.elements or ()
    if len(elements) == 1:
        return Span(elements[0], elements[0], attained=True)
    symbolic = [x for x in elements if isinstance(x, Expr)]
    if not elements or len(symbolic) > _MAX_PARTS:
        return Span(*INTEGER_RANGES[fact.dtype])
    steps = {after - before for before, after in itertools.pairwise(elements)}
    if len(steps) == 1 and isinstance(step := steps.pop(), int) and step > 0:
        return Span(elements[0], elements[-1], attained=True, step=step)
    numbers = [x for x in elements if isinstance(x, int)]
    cases = symbolic + ([min(numbers), max(numbers)] if numbers else [])
    return Span(minimum(*cases), maximum(*cases), attained=True)


def column_span(fact: Fact, column: int, width: int) -> Span | None:
    """The span of `x[..., column]`, where the last axis is `width` long."""
    if fact.elements is not None:
        return span_of(Fact(fact.dtype, None, fact.elements[column::width]))
    if width == 1 or fact.span is None:
        return fact.span
    return fact.span.columns[column] if fact.span.columns else None


def result_span(call: Call, result: Fact) -> Span | None:
    """The span of a node's result, if that says more than its type does."""
    derive = _SPANS.get(call.node.op_type)
    if derive is None or call.node.domain or result.dims is None:
        return None
    if result.dtype not in INTEGER_RANGES or result.dtype == ir.DataType.BOOL:
        return None
    try:
        span = derive(call, result)
    except Unknown:
        return None
    covers_type = span.wrapped or (span.least, span.most) == INTEGER_RANGES[result.dtype]
    return None if covers_type and not span.attained and not span.columns else span


def _operand(call: Call, index: int = 0) -> Span:
    span = span_of(call.fact(index))
    if span is None:
        raise Unknown
    return span


def _marked_if_wrapping(call: Call, result: Fact, exact: Span) -> Span:
    """The span of exact results, marked if their type may not hold them."""
    lo, hi = INTEGER_RANGES[result.dtype]
    fits = all(call.context.fits(end, lo, hi) for end in (exact.least, exact.most))
    return exact._replace(wrapped=not fits)


# Sources


def _range(call: Call, result: Fact) -> Span:
    start, limit, delta = call.size(0), call.size(1), call.size(2)
    last = start + (ceildiv(limit - start, delta) - 1) * delta
    if at_least(delta, 1):
        return Span(start, last, attained=True, step=delta if isinstance(delta, int) else None)
    expect(at_least(-1, delta))
    return Span(last, start, attained=True)


def _filled(call: Call, result: Fact) -> Span:
    span = span_of(tensor_fact(call.tensor_attr("value")))
    if span is None or span.least != span.most:
        raise Unknown
    return span


# Data movement


def _reshaped(call: Call, result: Fact) -> Span:
    span = _operand(call)
    same_rows = call.shape()[-1:] == (result.dims or ())[-1:] if span.columns else True
    return span if same_rows else span._replace(columns=())


def _repeated(call: Call, result: Fact) -> Span:
    """A result that is not empty has every element of the input, in some order."""
    return _operand(call)._replace(step=None, columns=())


def _selected(call: Call, result: Fact) -> Span:
    span = _operand(call)
    attained = span.attained and span.least == span.most
    return Span(span.least, span.most, attained, span.wrapped)


def _sliced(call: Call, result: Fact) -> Span:
    span, dims = _operand(call), call.shape()
    long_axes = [axis for axis, dim in enumerate(dims) if dim != 1]
    if span.step is None or len(long_axes) != 1 or result.dims is None:
        return _selected(call, result)
    (axis,) = long_axes
    bound = next((bound for bound in slice_bounds(call) if bound.axis == axis), None)
    if bound is None:
        return span
    length = bound.length(dims[axis])
    if length is None or not isinstance(bound.step, int):
        return _selected(call, result)
    first, step = span.least + span.step * bound.first(dims[axis]), span.step * bound.step
    last = first + step * (length - 1)
    if step > 0:
        return Span(first, last, span.attained, span.wrapped, step)
    return Span(last, first, span.attained, span.wrapped)


def _joined(call: Call, result: Fact) -> Span:
    dims = result.dims or ()
    axis, count = call.axis(len(dims), 1), len(call.inputs)
    expect(0 < count <= _MAX_PARTS)
    shapes = [call.shape(index) for index in range(count)]
    # An empty operand may differ on another axis, and then leaves its part unwritten.
    others = [other for other in range(len(dims)) if other != axis]
    expect(all(equal(shape[other], dims[other]) for shape in shapes for other in others))
    spans = [_operand(call, index)._replace(step=None, columns=()) for index in range(count)]
    lengths = [shape[axis] for shape in shapes]
    least, most, before = spans[0].least, spans[0].most, lengths[0]
    for span, length in zip(spans[1:], lengths[1:]):  # an empty part does not count
        least = select(before, select(length, minimum(least, span.least), least), span.least)
        most = select(before, select(length, maximum(most, span.most), most), span.most)
        before = before + length
    stacked = axis == len(dims) - 1 and all(length == 1 for length in lengths)
    return Span(
        least,
        most,
        attained=all(span.attained for span in spans),
        wrapped=any(span.wrapped for span in spans),
        columns=tuple(spans) if stacked else (),
    )


# Arithmetic. Sums, products and narrowing give the same bits whether or not an operand has wrapped.


def _cast(call: Call, result: Fact) -> Span:
    span = _operand(call)
    source, target = INTEGER_RANGES[call.dtype()], INTEGER_RANGES[result.dtype]
    if source == target:
        return span
    if span.wrapped and target[1] - target[0] > source[1] - source[0]:
        span = Span(*source)
    columns = tuple(_marked_if_wrapping(call, result, column) for column in span.columns)
    return _marked_if_wrapping(call, result, span._replace(columns=columns))


def _negated(span: Span) -> Span:
    return Span(-span.most, -span.least, span.attained, span.wrapped)


def _pair(call: Call) -> tuple[Span, Span, bool]:
    """Two operands, and whether every pair of their extreme elements is proven to occur."""
    expect(len(call.inputs) == 2 and call.dtype(0) == call.dtype(1))
    a, b = _operand(call, 0), _operand(call, 1)
    axes = zip(call.shape(0)[::-1], call.shape(1)[::-1])
    independent = a.least == a.most or b.least == b.most or all(1 in pair for pair in axes)
    return a, b, a.attained and b.attained and independent


def _sum(call: Call, result: Fact) -> Span:
    a, b, attained = _pair(call)
    if call.node.op_type == "Sub":
        b = _negated(b)
    step = a.step if call.fact(1).count == 1 else b.step if call.fact(0).count == 1 else None
    exact = Span(a.least + b.least, a.most + b.most, attained, step=step if attained else None)
    return _marked_if_wrapping(call, result, exact)


def _product(call: Call, result: Fact) -> Span:
    a, b, attained = _pair(call)
    if at_least(a.least, 0) and at_least(b.least, 0):
        return _marked_if_wrapping(call, result, Span(a.least * b.least, a.most * b.most, attained))
    corners = [x * y for x in (a.least, a.most) for y in (b.least, b.most)]
    return _marked_if_wrapping(call, result, Span(minimum(*corners), maximum(*corners), attained))


def _extremum(choose: Callable[[Int, Int], Int], call: Call, result: Fact) -> Span:
    a, b, attained = _pair(call)
    expect(not a.wrapped and not b.wrapped)
    return Span(choose(a.least, b.least), choose(a.most, b.most), attained)


def _quotient(call: Call, result: Fact) -> Span:
    """Dividing by a positive number moves each element toward zero."""
    a, b, _ = _pair(call)
    expect(not a.wrapped and not b.wrapped and at_least(b.least, 1))
    if isinstance(b.least, int) and at_least(a.least, 0):
        if b.least == b.most:
            return Span(a.least // b.least, a.most // b.least, a.attained)
        return Span(0, a.most // b.least)
    return Span(minimum(a.least, 0), maximum(a.most, 0))


def _running_sum(call: Call, result: Fact) -> Span:
    """A CumSum of one repeated number, as when positions are counted along a mask of ones."""
    span, dims = _operand(call), call.shape(min_rank=1)
    step, axis = span.least, call.size(1)
    if not isinstance(step, int) or not isinstance(axis, int):
        raise Unknown
    expect(step == span.most and step >= 0 and not span.wrapped and not call.flag("exclusive"))
    return _marked_if_wrapping(
        call, result, Span(step, step * dims[normalized(axis, len(dims))], attained=True)
    )


def _either(call: Call, result: Fact) -> Span:
    a, b = _operand(call, 1), _operand(call, 2)
    return Span(minimum(a.least, b.least), maximum(a.most, b.most), wrapped=a.wrapped or b.wrapped)


_SPANS: dict[str, Callable[[Call, Fact], Span]] = {
    **dict.fromkeys(RESHAPES, _reshaped),
    **dict.fromkeys(("Expand", "Tile", "Transpose"), _repeated),
    **dict.fromkeys(("Gather", "GatherElements", "GatherND"), _selected),
    "Add": _sum,
    "Cast": _cast,
    "CastLike": _cast,
    "Concat": _joined,
    "ConstantOfShape": _filled,
    "CumSum": _running_sum,
    "Div": _quotient,
    "Max": functools.partial(_extremum, maximum),
    "Min": functools.partial(_extremum, minimum),
    "Mul": _product,
    "Neg": lambda call, result: _marked_if_wrapping(call, result, _negated(_operand(call))),
    "Range": _range,
    "Slice": _sliced,
    "Sub": _sum,
    "Where": _either,
}
