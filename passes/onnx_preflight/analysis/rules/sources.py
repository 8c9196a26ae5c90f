"""Ops that make a tensor from attributes or sizes: constants, shapes, ranges and windows."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_preflight.analysis.call import Call, register_rule
from onnx_preflight.analysis.facts import (
    FLOAT_BITS,
    INTEGER_RANGES,
    MAX_ELEMENTS,
    UNKNOWN,
    Fact,
    Span,
)
from onnx_preflight.analysis.symbolic import Int, Unknown, ceildiv, differ, maximum, product, reals
from onnx_preflight.ops import expect

INT64, FLOAT = ir.DataType.INT64, ir.DataType.FLOAT
_MAX_FLOATS = 8  # enough for Resize's scales; anything longer is a weight
_MAX_POSITIONS = 2**16  # a stored row of integers up to this long is read for its span
# The attributes of Constant that are no tensors: the type that each must have, and the result's.
_LITERALS = {
    "value_int": (ir.AttributeType.INT, INT64),
    "value_ints": (ir.AttributeType.INTS, INT64),
    "value_float": (ir.AttributeType.FLOAT, FLOAT),
    "value_floats": (ir.AttributeType.FLOATS, FLOAT),
    "value_string": (ir.AttributeType.STRING, ir.DataType.STRING),
    "value_strings": (ir.AttributeType.STRINGS, ir.DataType.STRING),
}
_loaded: weakref.WeakKeyDictionary[ir.TensorProtocol, Fact] = weakref.WeakKeyDictionary()


def tensor_fact(source: ir.Value | ir.TensorProtocol) -> Fact:
    """The fact about a stored tensor, or about an initializer whose data may be absent."""
    tensor = source.const_value if isinstance(source, ir.Value) else source
    if tensor is None:
        if source.shape is None:
            return Fact(source.dtype)
        return Fact(source.dtype, tuple(d if isinstance(d, int) else None for d in source.shape))
    if type(tensor) is not ir.serde.TensorProtoTensor:  # an array could be written to
        return _read(tensor)
    fact = _loaded.get(tensor)
    if fact is None:
        fact = _loaded[tensor] = _read(tensor)
    return fact


def _read(tensor: ir.TensorProtocol) -> Fact:
    try:
        dtype, dims = tensor.dtype, tuple(tensor.shape.numpy())
    except ValueError:  # its type is none of ONNX's
        return UNKNOWN
    if dtype not in INTEGER_RANGES and dtype not in FLOAT_BITS:
        return Fact(dtype, dims)
    count = math.prod(dims)
    tracked = count <= (MAX_ELEMENTS if dtype in INTEGER_RANGES else _MAX_FLOATS)
    if not tracked and not _may_hold_positions(tensor):
        return Fact(dtype, dims)
    try:
        array = tensor.numpy().ravel()
    except (OSError, ValueError, OverflowError):  # its file is not there, or it is malformed
        return Fact(dtype, dims)
    if not tracked:
        return Fact(dtype, dims, span=_stored_span(array) if array.size == count else None)
    elements = array.tolist()
    if dtype == ir.DataType.BOOL:
        elements = list(map(int, elements))
    return _literal(dtype, dims, elements)


def _may_hold_positions(tensor: ir.TensorProtocol) -> bool:
    """Whether it is one row of indices, as loaded from a file. Nothing can write to that."""
    loaded = isinstance(tensor, ir.serde.TensorProtoTensor | ir.ExternalTensor)
    one_row = tensor.size in tensor.shape.numpy() and tensor.size <= _MAX_POSITIONS
    return loaded and one_row and tensor.dtype in (ir.DataType.INT32, INT64)


def _stored_span(row: NDArray[np.int64]) -> Span:
    least, most = int(row.min()), int(row.max())
    steps = np.diff(row)
    rises_evenly = steps[0] > 0 and (steps == steps[0]).all() and (row[1:] > row[:-1]).all()
    return Span(least, most, attained=True, step=int(steps[0]) if rises_evenly else None)


def _literal(dtype: ir.DataType, dims: tuple[int, ...], elements: Sequence[float]) -> Fact:
    lo, hi = INTEGER_RANGES.get(dtype, (-1e308, 1e308))
    valid = len(elements) == math.prod(dims) and all(lo <= x <= hi for x in elements)
    return Fact(dtype, dims, tuple(elements) if valid else None)


@register_rule("Constant")
def _constant(call: Call) -> Fact:
    expect(len(call.node.attributes.data) == 1)
    (name,) = call.node.attributes.data
    if name == "value":
        return tensor_fact(call.tensor_attr(name))
    attr = call.attribute(name)
    if name not in _LITERALS or attr is None or attr.value is None:
        raise Unknown
    kind, dtype = _LITERALS[name]
    expect(attr.type is kind)
    listed = name.endswith("s")
    elements = list(attr.value) if listed else [attr.value]
    dims = (len(elements),) if listed else ()
    if dtype == INT64 and len(elements) <= MAX_ELEMENTS:
        return _literal(dtype, dims, list(map(int, elements)))
    if dtype == FLOAT and len(elements) <= _MAX_FLOATS and all(abs(x) < 3e38 for x in elements):
        return Fact(dtype, dims, tuple(reals.apply("Cast", 32, x) for x in elements))
    return Fact(dtype, dims)


@register_rule("Shape")
def _shape(call: Call) -> Fact:
    dims = call.fact().dims
    if dims is None:
        return Fact(INT64, (None,))
    window = dims[call.int_attr("start", 0) : call.int_attr("end", len(dims))]
    return Fact(INT64, (len(window),), window)


@register_rule("Size")
def _size(call: Call) -> Fact:
    dims = call.fact().dims
    count = None if dims is None else product(dims)
    known = count is not None and not (isinstance(count, int) and count >= 2**63)
    return Fact(INT64, (), (count,) if known else None)


@register_rule("ConstantOfShape")
def _constant_of_shape(call: Call) -> Fact:
    dtype = tensor_fact(call.tensor_attr("value")).dtype if call.has_attr("value") else FLOAT
    return Fact(dtype, tuple(call.at_least(dim, 0, (0, None)) for dim in call.sizes(0)))


@register_rule("Range")
def _range(call: Call) -> Fact:
    if call.dtype() in FLOAT_BITS:
        return call.result((maximum(_float_steps(call), 0),))
    start, limit, delta = call.size(0), call.size(1), call.size(2)
    expect(differ(delta, 0))
    return call.result((maximum(ceildiv(limit - start, delta), 0),))


def _float_steps(call: Call) -> Int:
    expect(all(len(call.elements(index)) == 1 for index in range(3)))
    start, limit, delta = (call.elements(index)[0] for index in range(3))
    if start == 0 and delta == 1 and reals.converted_from(limit, FLOAT_BITS[call.dtype()]):
        return reals.to_int(limit)  # a whole number already

    def steps(bits: int) -> Int:
        span = limit if start == 0 else reals.apply("Sub", bits, limit, start)
        return reals.to_int(reals.apply("Ceil", 64, reals.apply("Div", 64, span, delta)))

    # Runtimes differ in the precision of the subtraction.
    if steps(FLOAT_BITS[call.dtype()]) != steps(64):
        raise Unknown
    return steps(64)


def _generated(call: Call, *dims: Int) -> Fact:
    return Fact(call.dtype_attr("output_datatype", FLOAT), dims)


@register_rule("BlackmanWindow", "HammingWindow", "HannWindow")
def _window(call: Call) -> Fact:
    return _generated(call, call.size(0))


@register_rule("MelWeightMatrix")
def _mel_weights(call: Call) -> Fact:
    return _generated(call, call.size(1) // 2 + 1, call.size(0))


@register_rule("AffineGrid")
def _affine_grid(call: Call) -> Fact:
    sizes = call.sizes(1)
    expect(len(sizes) >= 2)
    batch, _, *space = sizes
    return call.result((batch, *space, len(space)))
