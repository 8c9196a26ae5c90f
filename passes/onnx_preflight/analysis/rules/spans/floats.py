"""The spans of floats that count along an axis, such as `(arange(N) + 0.5) * scale`, for reports.

Every op here is monotone, so it maps the ends of a span to those of its result.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onnx_preflight.analysis.call import Call
from onnx_preflight.analysis.facts import FLOAT_BITS, Fact, Span
from onnx_preflight.analysis.rules.kernels import RESHAPES
from onnx_preflight.analysis.rules.sources import tensor_fact
from onnx_preflight.analysis.symbolic import Expr, Unknown, reals
from onnx_preflight.ops import expect, normalized

_FINEST_STEP = 256  # a Range in multiples of one over this adds up without rounding
_SOURCES = ("ConstantOfShape", "CumSum", "Range")
_MASK = Span(0.0, 1.0, attained=True, by_caller=True)  # type: ignore[arg-type]


def float_span(call: Call, result: Fact) -> Span | None:
    """The span of a float result. Its ends are reals."""
    op = call.node.op_type
    if op not in _SPANS or not (op in _SOURCES or any(f and f.span for f in call.inputs)):
        return None
    try:
        return _SPANS[op](call, FLOAT_BITS[result.dtype], result)
    except Unknown:
        return None


def is_model_input(call: Call) -> bool:
    """Whether the first operand comes straight from the caller."""
    source = call.node.inputs[0] if call.node.inputs else None
    return source is not None and source.is_graph_input() and call.frame.depth == 0


def truncated(call: Call) -> Span:
    """The span of a Cast from floats to integers."""
    span = _operand(call)
    return Span(reals.to_int(span.least), reals.to_int(span.most), span.attained)


def _between(least: Any, most: Any, attained: bool = True, *, swapped: bool = False) -> Span:
    return Span(most, least, attained) if swapped else Span(least, most, attained)


def _operand(call: Call, index: int = 0) -> Span:
    fact = call.fact(index)
    expect(fact.dtype in FLOAT_BITS)
    if fact.elements is not None and len(fact.elements) == 1:
        return _between(fact.elements[0], fact.elements[0])
    if fact.span is None:
        raise Unknown
    return fact.span


def _cast(call: Call, bits: int, result: Fact) -> Span:
    if call.dtype() in FLOAT_BITS:
        span = _operand(call)
        least, most = (reals.apply("Cast", bits, end) for end in (span.least, span.most))
        return _between(least, most, span.attained)
    whole = call.fact().span
    if whole is None or whole.wrapped or whole.padding or (whole.by_caller and not whole.attained):
        raise Unknown
    least, most = (reals.from_int(end, bits) for end in (whole.least, whole.most))
    return _between(least, most, whole.attained)


def _range(call: Call, bits: int, result: Fact) -> Span:
    start, step, (count,) = _operand(call).least, _operand(call, 2).least, result.dims or (None,)
    if count is None or isinstance(step, Expr) or not float(step * _FINEST_STEP).is_integer():
        raise Unknown
    way = reals.apply("Mul", bits, reals.from_int(count - 1, bits), step)
    return _between(start, reals.apply("Add", bits, start, way), swapped=step < 0)


def _filled(call: Call, bits: int, result: Fact) -> Span:
    fill = tensor_fact(call.tensor_attr("value")).elements if call.has_attr("value") else (0.0,)
    if fill is None or len(fill) != 1:
        raise Unknown
    return _between(fill[0], fill[0])


def _running_sum(call: Call, bits: int, result: Fact) -> Span:
    """A count along ones, or along a mask."""
    span = _MASK if is_model_input(call) else _operand(call)
    dims, axis = call.shape(min_rank=1), call.size(1)
    is_count = span.most == 1 and (span.least == 1 or (span.least == 0 and span.by_caller))
    if not is_count or not isinstance(axis, int) or call.flag("exclusive"):
        raise Unknown
    length = reals.from_int(dims[normalized(axis, len(dims))], bits)
    return _between(span.least, length, span.attained)._replace(by_caller=span.by_caller)


def _mapped(call: Call, bits: int, result: Fact) -> Span:
    """An op on one span, and at most one number."""
    op = call.node.op_type
    spans = [_operand(call, index) for index in range(len(call.inputs))]
    varying = [index for index, span in enumerate(spans) if span.least != span.most] or [0]
    expect(len(varying) == 1 and len(spans) == (1 if op in _UNARY else 2))
    (index,) = varying
    falls = op == "Neg" or (op == "Sub" and index == 1)
    if op in ("Mul", "Div"):
        factor = spans[1 - index].least
        low, high = (factor.lo, factor.hi) if isinstance(factor, Expr) else (factor, factor)
        expect((op == "Mul" or index == 0) and (low >= 0 or high <= 0))
        falls = low < 0
    least = reals.apply(op, bits, *(span.least for span in spans))
    most = reals.apply(op, bits, *(span.most for span in spans))
    return _between(least, most, spans[index].attained, swapped=falls)


def _clipped(call: Call, bits: int, result: Fact) -> Span:
    expect(call.opset >= 11)
    span = _operand(call)
    ends: list[Any] = [span.least, span.most]
    for index, op in ((1, "Max"), (2, "Min")):
        if call.has(index):
            ends = [reals.apply(op, bits, end, _operand(call, index).least) for end in ends]
    return _between(ends[0], ends[1], span.attained)


_UNARY = ("Ceil", "Floor", "Neg", "Round")
_SPANS: dict[str, Callable[[Call, int, Fact], Span]] = {
    **dict.fromkeys((*RESHAPES, "Expand", "Tile", "Transpose"), lambda call, *_: _operand(call)),
    **dict.fromkeys(reals.OPERATIONS, _mapped),
    "Cast": _cast,
    "CastLike": _cast,
    "Clip": _clipped,
    "ConstantOfShape": _filled,
    "CumSum": _running_sum,
    "Range": _range,
}
