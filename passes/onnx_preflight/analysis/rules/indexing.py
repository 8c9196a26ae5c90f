"""Ops that select by index, or whose length depends on data."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_preflight.analysis.call import MICROSOFT, Call, register_rule
from onnx_preflight.analysis.facts import FLOAT_BITS, INTEGER_RANGES, Certainty, Fact, Need, Span
from onnx_preflight.analysis.rules.layout import replaced
from onnx_preflight.analysis.rules.slices import slice_bounds
from onnx_preflight.analysis.rules.spans import column_span, span_of
from onnx_preflight.analysis.symbolic import (
    Int,
    Origin,
    Unknown,
    at_least,
    equal,
    maximum,
    product,
    symbols_of,
    wrap,
)
from onnx_preflight.ops import expect, normalized

INT64 = ir.DataType.INT64


@register_rule("Slice")
def _slice(call: Call) -> Fact:
    dims = list(call.shape())
    try:
        lengths = {bound.axis: bound.length(dims[bound.axis]) for bound in slice_bounds(call)}
    except Unknown:  # any axis that may be sliced gets a length of its own
        known_axes = call.constants("axes") if call.fact(3).constant else None
        axes = known_axes or range(len(dims))
        lengths = dict.fromkeys(normalized(axis, len(dims)) for axis in axes)
    for axis, length in lengths.items():
        dims[axis] = call.unknown_length(dims[axis]) if length is None else length
    return call.result(dims)


@register_rule("Gather")
def _gather(call: Call) -> Fact:
    dims = call.shape()
    axis = call.axis(len(dims))
    _require_rows(call, axis, span_of(call.fact(1)), call.shape(1))
    return call.result(replaced(dims, axis, *call.shape(1)))


def _require_rows(
    call: Call,
    axis: int,
    indices: Span | None,
    only_if: Sequence[Int],
    table: int = 0,
    source: int = 1,
) -> None:
    """An axis of the input `table` must reach every index of `source` that is known to occur."""
    for_report, dim = call.context.for_report, call.shape(table)[axis]
    if indices is None and for_report:
        indices = span_of(Fact(call.dtype(source)))
    if indices is None or not (indices.attained or for_report):
        return
    ends = [indices.least, indices.most]
    if not for_report and any(symbol.origin is Origin.VALUE for symbol in symbols_of(ends)):
        return  # that would constrain data, and requirements are about sizes
    if indices.wrapped and indices.attained:
        ends = [wrap(end, *INTEGER_RANGES[call.dtype(source)]) for end in ends]
    least, most = ends
    needed = most + 1 if at_least(least, 0) else maximum(most + 1, -least)
    if not at_least(dim, needed):
        certainty = _certainty(indices, dim)
        operands = (table, axis), None if certainty is Certainty.ALWAYS else (source, None)
        call.require(Need.AT_LEAST, dim, needed, *operands, only_if=only_if, certainty=certainty)


def _certainty(indices: Span, rows: Int) -> Certainty:
    if not indices.attained:
        return Certainty.AT_MOST
    if not indices.by_caller:
        return Certainty.ALWAYS
    # `x[sum(mask)]` fails for a full mask at every size, so the model is meant for others.
    return Certainty.SOME_VALUES if isinstance(rows, int) else Certainty.AT_MOST


@register_rule("GatherBlockQuantized", domain=MICROSOFT)
def _gather_quantized(call: Call) -> Fact:
    dims = list(call.shape(min_rank=1))
    if call.dtype() == ir.DataType.UINT8:  # several values to a byte
        dims[-1] = dims[-1] * (8 // call.int_attr("bits", 4, least=1))
    axis = normalized(call.int_attr("gather_axis", 0), len(dims))
    # ONNX Runtime accepts an index past the end here, so the table sets no limit.
    return Fact(call.dtype(2), replaced(dims, axis, *call.shape(1)))


@register_rule("GatherElements")
def _gather_elements(call: Call) -> Fact:
    dims, indices = call.fact().dims, call.fact(1).dims
    if dims and indices and len(dims) == len(indices):
        axis = call.axis(len(dims))
        _require_rows(call, axis, span_of(call.fact(1)), indices)
        for other, (dim, taken) in enumerate(zip(dims, indices)):
            if other != axis and not at_least(dim, taken):
                call.require(Need.AT_LEAST, dim, taken, (0, other), (1, other), only_if=indices)
    return call.result(indices)


@register_rule("ScatterElements")
def _scatter_elements(call: Call) -> Fact:
    dims, indices = call.fact().dims, call.fact(1).dims
    if dims and indices:
        _require_rows(call, call.axis(len(dims)), span_of(call.fact(1)), (*indices, *dims))
    return call.result(dims)


@register_rule("ScatterND")
def _scatter_nd(call: Call) -> Fact:
    dims, indices, updates = (call.fact(index).dims for index in range(3))
    depth = indices[-1] if indices else None
    if dims and indices and updates is not None and isinstance(depth, int) and depth <= len(dims):
        expected = (*indices[:-1], *dims[depth:])
        for axis, size in enumerate(updates if len(updates) == len(expected) else ()):
            source = (1, axis) if axis < len(indices) - 1 else (0, axis - len(updates) + len(dims))
            if not equal(size, expected[axis]):
                call.require(Need.EQUAL, expected[axis], size, source, (2, axis), only_if=dims)
        for column in range(depth):
            _require_rows(call, column, column_span(call.fact(1), column, depth), (*dims, *updates))
    return call.result(dims)


@register_rule("RotaryEmbedding")
@register_rule("RotaryEmbedding", domain=MICROSOFT)
def _rotary(call: Call) -> Fact:
    """With a position for each token, the cosines are a table that has a row for each position."""
    cosines, positions = (2, 1) if call.node.domain else (1, 3)
    dims, table, indices = (call.fact(index).dims for index in (0, cosines, positions))
    if dims and table and indices and len(table) == len(indices) == 2:
        _require_rows(call, 0, span_of(call.fact(positions)), (*dims, *indices), cosines, positions)
    return call.result(dims)


@register_rule("GatherND")
def _gather_nd(call: Call) -> Fact:
    *outer, depth = call.shape(1, min_rank=1)
    if not isinstance(depth, int):  # the rank depends on it
        raise Unknown
    dims, batch = call.shape(), call.int_attr("batch_dims", 0, least=0)
    expect(batch + depth <= len(dims))
    result = (*outer, *dims[batch + depth :])
    for column in range(depth):  # ONNX Runtime checks no index if the result is empty
        _require_rows(call, batch + column, column_span(call.fact(1), column, depth), result)
    return call.result(result)


@register_rule("OneHot")
def _one_hot(call: Call) -> Fact:
    dims = call.shape()
    axis = call.axis(len(dims) + 1, -1)
    depth: Int
    if call.dtype(1) in FLOAT_BITS:
        given = call.ints(1) or ()
        expect(len(given) == 1)
        depth = int(given[0])
    else:
        depth = call.size(1)
    return Fact(call.dtype(2), (*dims[:axis], depth, *dims[axis:]))


@register_rule("TopK")
def _top_k(call: Call) -> list[Fact]:
    dims, given = call.shape(), call.vector("k", or_scalar=True)
    expect(len(given) == 1)
    (k,) = given
    axis = call.axis(len(dims), -1)
    call.at_least(dims[axis], k, (0, axis))
    return [call.result(replaced(dims, axis, k), dtype) for dtype in (None, INT64)]


@register_rule("NonZero")
def _non_zero(call: Call) -> Fact:
    dims = call.shape()
    # For a scalar, the spec says 0 rows and ONNX Runtime gives 1.
    span = call.fact().span if call.context.for_report else None
    count: Int
    if span is not None and not span.wrapped and span.least == span.most == 1:
        count = product(dims)
    elif call.context.for_report and (elements := call.fact().constant) is not None:
        count = sum(map(bool, elements))
    else:
        count = call.unknown_length(*dims)
    return Fact(INT64, (len(dims) or None, count))


@register_rule("Compress")
def _compress(call: Call) -> Fact:
    dims, axis = _along(call)
    return call.result(replaced(dims, axis, call.unknown_length(dims[axis])))


@register_rule("Unique")
def _unique(call: Call) -> list[Fact]:
    dims, axis = _along(call)
    found = call.unknown_length(dims[axis])
    rows = [Fact(INT64, (length,)) for length in (found, dims[axis], found)]
    return [call.result(replaced(dims, axis, found)), *rows]


def _along(call: Call) -> tuple[tuple[Int, ...], int]:
    """The input's dims and the chosen axis; without one, the input is flattened."""
    dims = call.shape()
    if not call.has_attr("axis"):
        return (product(dims),), 0
    return dims, call.axis(len(dims))


@register_rule("NonMaxSuppression")
def _suppression(call: Call) -> Fact:
    return Fact(INT64, (call.unknown_length(*call.shape(1)), 3))
