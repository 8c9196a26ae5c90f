"""Axis rules of ops that slide a window, so that bands overlap."""

from __future__ import annotations

from onnx_preflight.analysis import Call, Unknown, equal
from onnx_preflight.ops import (
    expect,
    normalized,
)
from onnx_preflight.pieces.axis_rules.table import Dependence, Dims, Follow, first, rule


def _window(call: Call, axis: int, count: int) -> tuple[int, int, int, int]:
    """The span, stride and two pads of a window on a spatial axis, of which there are `count`."""
    kernel = call.ints_attr("kernel_shape") or call.shape(1)[2:]
    dilations = call.ints_attr("dilations") or (1,) * count
    strides = call.ints_attr("strides") or (1,) * count
    pads = call.ints_attr("pads") or (0,) * 2 * count
    expect(len(kernel) == len(dilations) == len(strides) == count and len(pads) == 2 * count)
    span = (kernel[axis] - 1) * dilations[axis] + 1
    if not isinstance(span, int) or min(pads) < 0:
        raise Unknown
    return span, strides[axis], pads[axis], pads[axis + count]


@rule("Conv ConvInteger MaxPool AveragePool LpPool")
def _sliding_window(call: Call, result: Dims, axis: int) -> Dependence:
    is_pool = call.node.op_type.endswith("Pool")
    if axis < 2:
        expect(axis == 0 or is_pool)
        return first(axis)
    span, stride, front, back = _window(call, axis - 2, len(result) - 2)
    padding = call.str_attr("auto_pad", "NOTSET")
    if stride > 1 and call.flag("ceil_mode"):
        # It is as if there were more padding. Runtimes disagree on a window that lies wholly in it.
        back += stride - 1
        expect(padding == "NOTSET" and back < span)
    if padding.startswith("SAME"):  # how it divides the padding is the same for every band
        expect(stride <= span and set(call.ints_attr("dilations")) <= {1})
        return Dependence({0: Follow(axis, 1, stride, stride - 1, span - 1, span - 1)})
    expect(padding == "NOTSET" or front == back == 0)
    return Dependence({0: Follow(axis, 1, stride, front + back - span + stride, front, back)})


@rule("ConvTranspose")
def _transposed_window(call: Call, result: Dims, axis: int) -> Dependence:
    expect(axis != 1 and not call.has_attr("output_shape"))
    if axis == 0:
        return first(0)
    expect(call.str_attr("auto_pad", "NOTSET") == "NOTSET")
    span, stride, front, back = _window(call, axis - 2, len(result) - 2)
    extra = (call.ints_attr("output_padding") or (0,) * len(result))[axis - 2]
    reach = span - stride  # how far an element's results extend over those of the next
    grow = reach + extra - front - back
    return Dependence({0: Follow(axis, stride, 1, grow, reach - front, reach + extra - back)})


@rule("STFT")
def _frames(call: Call, result: Dims, axis: int) -> Dependence:
    expect(axis < 2)
    if axis == 0:
        return first(0)
    step = call.size(1)
    length = call.size(3) if call.has(3) else call.shape(2, rank=1)[0]
    if not isinstance(step, int) or not isinstance(length, int) or step < 1:
        raise Unknown
    return Dependence({0: Follow(1, down=step, grow=step - length)})


@rule("DFT")
def _fourier(call: Call, result: Dims, axis: int) -> Dependence:
    default = 1 if call.opset < 20 else -2
    (along,) = call.constants("axis", or_scalar=True) if call.is_given("axis") else (default,)
    expect(axis not in (normalized(along, len(result)), len(result) - 1))
    return first(axis)


@rule("Resize")
def _resize(call: Call, result: Dims, axis: int) -> Dependence:
    """Only by a power of two, since then each coordinate is computed without rounding."""
    transformation = call.str_attr("coordinate_transformation_mode", "half_pixel")
    expect(call.opset >= 11 and not call.has_attr("axes"))
    expect(transformation in ("asymmetric", "half_pixel", "pytorch_half_pixel"))
    expect(call.str_attr("keep_aspect_ratio_policy", "stretch") == "stretch")
    factors = [2**power for power in range(7)]
    if call.has(3):
        factors = [
            each for each in factors if equal(call.sizes(3)[axis], call.shape()[axis] * each)
        ]
    else:
        factors = [each for each in factors if call.elements(2)[axis] == each]
    expect(len(factors) == 1)
    (factor,) = factors
    repeats = (call.str_attr("mode", "nearest"), call.str_attr("nearest_mode", ""), transformation)
    reach = 0 if factor == 1 or repeats == ("nearest", "floor", "asymmetric") else 2 * factor
    follow = Follow(axis, up=factor, front=reach, back=reach)
    return Dependence({0: follow}, (3, axis) if call.has(3) else None)
