"""Ops that select by index, or whose length depends on data."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.analysis.arithmetic import product
from onnx_preflight.analysis.call import Call, Unknown, normalized, register_rule
from onnx_preflight.analysis.expr import Int
from onnx_preflight.analysis.facts import Fact
from onnx_preflight.analysis.rules.elementwise import MICROSOFT
from onnx_preflight.analysis.rules.layout import replaced
from onnx_preflight.analysis.slices import slice_bounds

INT64 = ir.DataType.INT64


@register_rule("Slice")
def _slice(call: Call) -> Fact:
    dims = list(call.shape())
    try:
        bounds = slice_bounds(call)
        lengths = {bound.axis: bound.length(dims[bound.axis]) for bound in bounds}
        if any(bound.ambiguous and isinstance(dims[bound.axis], int) for bound in bounds):
            call.engine.contest(call.node)
        # Opset 10 infers a wrong dim name, and inside a function no annotation can overrule it.
        if call.opset == 10 and call.engine.frame.callers:
            call.engine.contest(call.node)
    except Unknown:
        axes = call.fact(3).constant or range(len(dims))
        lengths = dict.fromkeys(normalized(axis, len(dims)) for axis in axes)
    for axis, length in lengths.items():
        dims[axis] = call.unknown_length(dims[axis]) if length is None else length
    return call.result(dims)


@register_rule("Gather")
def _gather(call: Call) -> Fact:
    dims = call.shape()
    axis = call.axis(len(dims))
    if indices := call.fact(1).constant:
        call.at_least(dims[axis], max(max(indices) + 1, -min(indices)), (0, axis))
    return call.result(replaced(dims, axis, *call.shape(1)))


@register_rule("GatherBlockQuantized", domain=MICROSOFT)
def _gather_quantized(call: Call) -> Fact:
    dims = list(call.shape())
    if call.dtype() == ir.DataType.UINT8:  # several values to a byte
        dims[-1] = dims[-1] * (8 // call.attr("bits", 4))
    axis = normalized(call.attr("gather_axis", 0), len(dims))
    return Fact(call.dtype(2), replaced(dims, axis, *call.shape(1)))


@register_rule("GatherElements")
def _gather_elements(call: Call) -> Fact:
    return call.result(call.fact(1).dims)


@register_rule("GatherND")
def _gather_nd(call: Call) -> Fact:
    *outer, depth = call.shape(1)
    return call.result((*outer, *call.shape()[call.attr("batch_dims", 0) + depth :]))


@register_rule("OneHot")
def _one_hot(call: Call) -> Fact:
    dims, (depth,) = call.shape(), call.elements(1)
    axis = call.axis(len(dims) + 1, -1)
    if call.dtype(1) in (ir.DataType.FLOAT, ir.DataType.DOUBLE):
        depth = int(depth)
    return Fact(call.dtype(2), (*dims[:axis], depth, *dims[axis:]))


@register_rule("TopK")
def _top_k(call: Call) -> list[Fact]:
    dims, (k,) = call.shape(), call.elements(1, "k")
    axis = call.axis(len(dims), -1)
    call.at_least(dims[axis], k, (0, axis))
    return [call.result(replaced(dims, axis, k), dtype) for dtype in (None, INT64)]


@register_rule("NonZero")
def _non_zero(call: Call) -> Fact:
    dims = call.shape()
    # For a scalar, the spec says 0 rows and ONNX Runtime gives 1.
    return Fact(INT64, (len(dims) or None, call.unknown_length(*dims)))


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
    return ((product(dims),), 0) if call.attr("axis") is None else (dims, call.axis(len(dims)))


@register_rule("NonMaxSuppression")
def _suppression(call: Call) -> Fact:
    return Fact(INT64, (call.unknown_length(*call.shape(1)), 3))
