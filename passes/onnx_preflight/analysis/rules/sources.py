"""Ops that make a tensor from attributes or sizes: constants, shapes, ranges and windows."""

from __future__ import annotations

import math
import weakref
from typing import Any

import onnx_ir as ir

from onnx_preflight.analysis import reals
from onnx_preflight.analysis.arithmetic import ceildiv, maximum, product
from onnx_preflight.analysis.bounds import differ
from onnx_preflight.analysis.call import Call, Unknown, register_rule
from onnx_preflight.analysis.expr import Int
from onnx_preflight.analysis.facts import FLOAT_BITS, INTEGER_RANGES, MAX_ELEMENTS, Fact

INT64, FLOAT = ir.DataType.INT64, ir.DataType.FLOAT
_MAX_FLOATS = 8  # enough for Resize's scales; anything longer is a weight
_LITERALS = {"int": INT64, "float": FLOAT, "string": ir.DataType.STRING}
_loaded: weakref.WeakKeyDictionary[ir.TensorProtocol, Fact] = weakref.WeakKeyDictionary()


def tensor_fact(source: ir.Value | ir.TensorProtocol) -> Fact:
    """The fact about a stored tensor, or about an initializer whose data may be absent."""
    tensor = source.const_value if isinstance(source, ir.Value) else source
    if tensor is None:
        declared = source.shape and [d if isinstance(d, int) else None for d in source.shape]
        return Fact(source.dtype, None if source.shape is None else tuple(declared or ()))
    if type(tensor) is not ir.serde.TensorProtoTensor:  # an array could be written to
        return _read(tensor)
    fact = _loaded.get(tensor)
    if fact is None:
        fact = _loaded[tensor] = _read(tensor)
    return fact


def _read(tensor: ir.TensorProtocol) -> Fact:
    dtype, dims = tensor.dtype, tuple(tensor.shape.numpy())
    limit = MAX_ELEMENTS if dtype in INTEGER_RANGES else _MAX_FLOATS if dtype in FLOAT_BITS else -1
    if math.prod(dims) > limit:
        return Fact(dtype, dims)
    try:
        elements = tensor.numpy().ravel().tolist()
    except (OSError, ValueError, OverflowError):  # its file is not there, or it is malformed
        return Fact(dtype, dims)
    return _literal(
        dtype, dims, list(map(int, elements)) if dtype == ir.DataType.BOOL else elements
    )


def _literal(dtype: ir.DataType, dims: tuple[int, ...], elements: list[Any]) -> Fact:
    lo, hi = INTEGER_RANGES.get(dtype, (-1e308, 1e308))
    valid = len(elements) == math.prod(dims) and all(lo <= x <= hi for x in elements)
    return Fact(dtype, dims, tuple(elements) if valid else None)


@register_rule("Constant")
def _constant(call: Call) -> Fact:
    (name,) = call.node.attributes.data
    value = call.attr(name)
    if name == "value":
        return tensor_fact(value)
    kind = name.removeprefix("value_")
    dtype, listed = _LITERALS[kind.removesuffix("s")], kind.endswith("s")
    dims, elements = ((len(value),), list(value)) if listed else ((), [value])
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
    window = dims[call.attr("start", 0) : call.attr("end")]
    return Fact(INT64, (len(window),), window)


@register_rule("Size")
def _size(call: Call) -> Fact:
    dims = call.fact().dims
    count = None if dims is None else product(dims)
    known = count is not None and not (isinstance(count, int) and count >= 2**63)
    return Fact(INT64, (), (count,) if known else None)


@register_rule("ConstantOfShape")
def _constant_of_shape(call: Call) -> Fact:
    value = call.attr("value")
    dims = [call.at_least(dim, 0, (0, None)) for dim in call.elements(0)]
    return Fact(FLOAT if value is None else value.dtype, tuple(dims))


@register_rule("Range")
def _range(call: Call) -> Fact:
    (start,), (limit,), (delta,) = (call.elements(index) for index in range(3))
    if call.dtype() in FLOAT_BITS:
        return call.result((maximum(_float_steps(call, start, limit, delta), 0),))
    if not differ(delta, 0):
        raise Unknown
    return call.result((maximum(ceildiv(limit - start, delta), 0),))


def _float_steps(call: Call, start: Any, limit: Any, delta: Any) -> Int:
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
    return Fact(ir.DataType(call.attr("output_datatype", FLOAT)), dims)


@register_rule("BlackmanWindow", "HammingWindow", "HannWindow")
def _window(call: Call) -> Fact:
    return _generated(call, call.elements(0)[0])


@register_rule("MelWeightMatrix")
def _mel_weights(call: Call) -> Fact:
    return _generated(call, call.elements(1)[0] // 2 + 1, call.elements(0)[0])


@register_rule("AffineGrid")
def _affine_grid(call: Call) -> Fact:
    batch, _, *space = call.elements(1)
    return call.result((batch, *space, len(space)))
