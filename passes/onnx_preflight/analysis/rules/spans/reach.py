"""How far values reach, for reports: the spans of masks and of their sums.

`CumSum(mask)` reaches T where nothing is padded, so a table that it indexes limits T. That need
not hold in every run, so no rewrite may rely on it.
Each function here is tried before its namesake in `proven`.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

import onnx_ir as ir

from onnx_preflight.analysis.call import Call
from onnx_preflight.analysis.facts import FLOAT_BITS, INTEGER_RANGES, Fact, Span
from onnx_preflight.analysis.rules.kernels import MOVES
from onnx_preflight.analysis.rules.slices import slice_bounds
from onnx_preflight.analysis.rules.spans.floats import float_span, is_model_input, truncated
from onnx_preflight.analysis.rules.spans.proven import result_span, span_of
from onnx_preflight.analysis.symbolic import (
    Int,
    Unknown,
    at_least,
    equal,
    less,
    maximum,
    minimum,
    product,
    select,
)
from onnx_preflight.ops import expect, normalized, pad_mode, reduced_axes

BOOL = ir.DataType.BOOL
_MASK = Span(0, 1, attained=True, by_caller=True)


def callers_choice(dtype: ir.DataType | None) -> Span | None:
    """The span of an input, whose elements can be anything."""
    if dtype not in INTEGER_RANGES:
        return None
    return _MASK if dtype == BOOL else Span(*INTEGER_RANGES[dtype], by_caller=True)


def reach(call: Call, result: Fact) -> Span | None:
    """Like `result_span`, for an analysis that serves a report."""
    op = call.node.op_type
    if call.node.domain or result.dims is None:
        return None
    if result.dtype in FLOAT_BITS:
        span = float_span(call, result)
    elif result.dtype not in INTEGER_RANGES:
        return None
    else:
        try:
            span = _INTEGERS.get(op, result_span)(call, result)
        except Unknown:
            span = result_span(call, result)
    varies = span is not None and span.attained and span.least != span.most
    if span and varies and any(f and f.span and f.span.by_caller for f in call.inputs):
        return span._replace(by_caller=True)
    return span


def _is_mask(span: Span) -> bool:
    return span._replace(padding=None) == _MASK


def _mask_like(span: Span, change: Callable[[int], bool] = bool) -> Span:
    """A mask made element by element, so its padding is that of `span`, changed."""
    return _MASK._replace(padding=span.padding and (span.padding[0], int(change(span.padding[1]))))


def _is_raw(fact: Fact | None) -> bool:
    """Whether these are an integer input's own elements."""
    return bool(fact and fact.span and fact.span.by_caller and not fact.span.attained)


def _operand(call: Call, index: int = 0) -> Span:
    span = span_of(call.fact(index))
    if span is None or span.wrapped:
        raise Unknown
    return span


def _counted(call: Call, index: int = 0) -> Span:
    """An input that is summed is taken for a mask."""
    span = _operand(call, index)
    return _mask_like(span) if _is_raw(call.fact(index)) else span


def _uniform(x: Int) -> Span:
    return Span(x, x, attained=True)


# Masks


def _comparison(call: Call, result: Fact) -> Span:
    a, b = _operand(call, 0), _operand(call, 1)
    op = call.node.op_type
    if op in ("Greater", "GreaterOrEqual"):
        a, b = b, a
    if op == "Equal":
        is_apart = at_least(a.least, b.most + 1) or at_least(b.least, a.most + 1)
        least = int(at_least(a.least, b.most) and at_least(b.least, a.most))
        most = int(not is_apart)
    else:
        slack = int(op.endswith("Equal"))
        least = int(less(a.most, b.least + slack) == 1)
        most = int(less(a.least, b.most + slack) != 0)
    if least == most:
        return _uniform(least)
    expect(any(_is_mask(span) or (span.by_caller and not span.attained) for span in (a, b)))
    if a.padding is None and b.padding is None:
        return _MASK
    expect(op == "Equal" and isinstance(b.least, int) and b.least == b.most)
    return _mask_like(a, lambda filler: filler == b.least)


def _not(call: Call, result: Fact) -> Span:
    span = _operand(call)
    if _is_mask(span):
        return _mask_like(span, operator.not_)
    return Span(1 - span.most, 1 - span.least, span.attained)


def _connective(neutral: int, call: Call, result: Fact) -> Span:
    """And, whose neutral element is 1, or Or."""
    spans = [_operand(call, index)._replace(step=None, columns=()) for index in (0, 1)]
    if _uniform(1 - neutral) in spans:
        return _uniform(1 - neutral)
    others = {span for span in spans if span != _uniform(neutral)} or {_uniform(neutral)}
    expect(others == {_MASK} or spans.count(_uniform(neutral)) > 0)
    return others.pop()


def _masked(call: Call, result: Fact) -> Span:
    """A product with a mask is 0 or the other factor. Beside a count, an input is a mask too."""
    for index in (0, 1):
        other = _operand(call, 1 - index)
        is_count = other.attained and other.least != other.most
        if _is_mask(_operand(call, index)) or (_is_raw(call.fact(index)) and is_count):
            return Span(minimum(other.least, 0), maximum(other.most, 0), other.attained)
    raise Unknown


def _where(call: Call, result: Fact) -> Span:
    condition = _operand(call)
    if isinstance(condition.least, int) and condition.least == condition.most:
        return _operand(call, 1 if condition.least else 2)._replace(step=None, columns=())
    a, b = _operand(call, 1), _operand(call, 2)
    expect(_is_mask(condition) and a.attained and b.attained)
    return Span(minimum(a.least, b.least), maximum(a.most, b.most), attained=True)


def _cast(call: Call, result: Fact) -> Span | None:
    if call.dtype() in FLOAT_BITS:
        if is_model_input(call):
            return callers_choice(result.dtype)
        expect(result.dtype != BOOL)
        return truncated(call)
    span, choice = _operand(call), callers_choice(result.dtype)
    if _is_mask(span) or (_is_raw(call.fact()) and result.dtype == BOOL):
        return _mask_like(span)
    if _is_raw(call.fact()) and choice is not None:
        return choice._replace(padding=span.padding)
    if result.dtype != BOOL:
        return result_span(call, result)
    expect(span.least == span.most)
    return _uniform(select(span.least, 1, 0))


def _moved(call: Call, result: Fact) -> Span | None:
    """`proven` leaves out bool, and takes no part of a tensor for having its extremes."""
    op, span = call.node.op_type, _operand(call)
    moved = call.inputs if op == "Concat" else call.inputs[:1]
    if any(fact and fact.span and fact.span.padding for fact in moved):
        return None if _is_raw(call.fact()) else Span(span.least, span.most)
    if any(map(_is_raw, moved)):
        return callers_choice(result.dtype)
    if op != "Concat" and span == _MASK:
        return span
    if op == "Slice" and span.by_caller:  # a count along a mask is greatest at the end
        dims = call.shape()
        for bound in slice_bounds(call):
            expect(bound.step == 1 and at_least(bound.end, dims[bound.axis]))
        return span._replace(step=None, columns=())
    return result_span(call, result._replace(dtype=_as_integer(result.dtype)))


def _padded(call: Call, result: Fact) -> Span:
    """Tokens or their mask, padded along the last axis."""
    span, before, after = _operand(call), call.shape(min_rank=1), result.dims or ()
    filler = call.size(2) if call.has(2) else 0
    expect(pad_mode(call) == "constant" and None not in after)
    is_chosen = span == _MASK or (_is_raw(call.fact()) and span.padding is None)
    if is_chosen and isinstance(filler, int) and all(map(equal, before[:-1], after)):
        expect(span != _MASK or filler in (0, 1))
        return span._replace(padding=(maximum(after[-1] - before[-1], 0), filler))
    return Span(minimum(span.least, filler), maximum(span.most, filler))


def _as_integer(dtype: ir.DataType | None) -> ir.DataType | None:
    return ir.DataType.UINT8 if dtype == BOOL else dtype


# Sums and other integer arithmetic


def _sum_of(span: Span, fewest: Int, most: Int) -> Span:
    """Sums of `fewest` to `most` elements."""
    lows, highs = ([end * count for count in (fewest, most)] for end in (span.least, span.most))
    is_reached = span == _MASK or (span.attained and span.least == span.most)
    if at_least(span.least, 0):
        return Span(lows[0], highs[1], is_reached)
    return Span(minimum(*lows), maximum(*highs), is_reached)


def _running_sum(call: Call, result: Fact) -> Span:
    dims, axis = call.shape(min_rank=1), call.size(1)
    if not isinstance(axis, int):
        raise Unknown
    skipped = int(call.flag("exclusive"))
    span, axis = _counted(call), normalized(axis, len(dims))
    length = dims[axis] - skipped
    if span.padding is not None and axis == len(dims) - 1 and not skipped:
        count, filler = span.padding
        span, length = span._replace(padding=None), length - (0 if filler else count)
    return _sum_of(span, 1 - skipped, length)


def _total(call: Call, result: Fact) -> Span:
    dims = call.shape()
    count = product(dims[normalized(axis, len(dims))] for axis in reduced_axes(call))
    return _sum_of(_counted(call), count, count)


def _extreme(call: Call, result: Fact) -> Span:
    span = _operand(call)
    if span.attained and not span.by_caller and result.count == 1:
        return _uniform(span.most if call.node.op_type == "ReduceMax" else span.least)
    return Span(span.least, span.most, span.attained and span.by_caller)


def _clipped(call: Call, result: Fact) -> Span:
    span = _operand(call)
    least, most = span.least, span.most
    if call.node.op_type == "Relu":
        return Span(maximum(least, 0), maximum(most, 0), span.attained)
    for index, choose in ((1, maximum), (2, minimum)):
        if call.has(index):
            least, most = (choose(end, call.size(index)) for end in (least, most))
    return Span(least, most, span.attained)


def _absolute(call: Call, result: Fact) -> Span:
    span = _operand(call)
    if at_least(span.least, 0):
        return span
    # The least is not 0 in every run, but an index of 0 needs no more rows than the others do.
    return Span(0, maximum(span.most, -span.least), span.attained)


def _remainder(call: Call, result: Fact) -> Span:
    a, b = _operand(call, 0), _operand(call, 1)
    expect(at_least(b.least, 1) and (at_least(a.least, 0) or not call.flag("fmod")))
    return Span(0, minimum(a.most, b.most - 1) if at_least(a.least, 0) else b.most - 1)


def _nonzero(call: Call, result: Fact) -> Span:
    """Old exporters write `arange(n)` as the NonZero of n ones."""
    (length,) = call.shape(rank=1)
    expect(equal((result.dims or ())[-1] or 0, length))
    return Span(0, length - 1, attained=True, step=1)


_Rule = Callable[[Call, Fact], Span | None]
_INTEGERS: dict[str, _Rule] = {
    **dict.fromkeys(MOVES, _moved),
    **dict.fromkeys(("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"), _comparison),
    "Abs": _absolute,
    "And": functools.partial(_connective, 1),
    "Cast": _cast,
    "CastLike": _cast,
    "Clip": _clipped,
    "ConstantOfShape": lambda call, result: result_span(
        call, result._replace(dtype=_as_integer(result.dtype))
    ),
    "CumSum": _running_sum,
    "Mod": _remainder,
    "Mul": _masked,
    "NonZero": _nonzero,
    "Not": _not,
    "Pad": _padded,
    "Or": functools.partial(_connective, 0),
    "ReduceMax": _extreme,
    "ReduceMin": _extreme,
    "ReduceSum": _total,
    "Relu": _clipped,
    "Where": _where,
}
