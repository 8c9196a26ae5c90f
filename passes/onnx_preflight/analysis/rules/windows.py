"""Ops that slide a window or resample: convolution, pooling, Resize, STFT and DFT."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_preflight.analysis.call import MICROSOFT, Call, register_rule
from onnx_preflight.analysis.facts import Element, Fact
from onnx_preflight.analysis.symbolic import (
    Int,
    at_least,
    ceildiv,
    floordiv,
    less,
    maximum,
    minimum,
    product,
    reals,
    select,
    truncdiv,
)
from onnx_preflight.ops import expect, normalized


class Window(NamedTuple):
    """One spatial axis of a sliding window.

    Attributes:
        size: The input's dim.
        width, reach: The kernel's extent, without and with dilation.
        before, after: The padding.
        same: Whether `auto_pad` chooses the padding instead.
    """

    axis: int
    size: Int
    width: Int
    reach: Int
    stride: int
    before: int
    after: int
    same: bool


def _channels_last(call: Call) -> bool:
    return call.node.op_type == "NhwcMaxPool" or call.flag("channels_last")


def _channel_axis(call: Call) -> int:
    rank = len(call.shape(min_rank=2))
    return rank - 1 if _channels_last(call) else 1


def _image(call: Call, channels: Int, sizes: Sequence[Int]) -> tuple[Int, ...]:
    """The dims of a result with the input's batch and layout."""
    batch = call.shape()[0]
    return (batch, *sizes, channels) if _channels_last(call) else (batch, channels, *sizes)


def _windows(call: Call, kernel: Sequence[Int]) -> list[Window]:
    dims, mode = call.shape(min_rank=2), call.str_attr("auto_pad", "NOTSET")
    first_axis, sizes = (1, dims[1:-1]) if _channels_last(call) else (2, dims[2:])
    rank = len(sizes)
    explicit_pads = call.ints_attr("pads") if mode in ("NOTSET", "") else ()
    pads = explicit_pads or (0,) * (2 * rank)
    strides = call.ints_attr("strides") or (1,) * rank
    dilations = call.ints_attr("dilations") or (1,) * rank
    expect(len(kernel) == rank and len(pads) >= 2 * rank)
    expect(len(strides) >= rank and len(dilations) >= rank)
    expect(all(stride >= 1 for stride in strides))
    return [
        Window(
            axis=first_axis + i,
            size=sizes[i],
            width=kernel[i],
            reach=(kernel[i] - 1) * dilations[i] + 1,
            stride=strides[i],
            before=pads[i],
            after=pads[i + rank],
            same="SAME" in mode,
        )
        for i in range(rank)
    ]


@register_rule("Conv", "ConvInteger", "DeformConv", "QLinearConv")
@register_rule("FusedConv", "QLinearConv", domain=MICROSOFT)
def _conv(call: Call) -> Fact:
    op = call.node.op_type
    weights, typed_like = (3, 7) if op == "QLinearConv" else (1, 0)
    dtype = ir.DataType.INT32 if op == "ConvInteger" else call.dtype(typed_like)
    filters, depth, *kernel = call.shape(weights, min_rank=2)
    if call.fact().dims is None and not _channels_last(call):  # it has the rank of the weights
        return Fact(dtype, (None, filters, *(None for _ in kernel)))
    axis = _channel_axis(call)
    call.same(call.shape()[axis], depth * call.int_attr("group", 1), (0, axis), (weights, 1))
    sizes = []
    for w in _windows(call, kernel):
        shortest = 1 if w.same else w.reach - w.before - w.after
        size = call.at_least(w.size, shortest, (0, w.axis))
        sizes.append((size - shortest) // w.stride + 1)
    return Fact(dtype, _image(call, filters, sizes))


@register_rule("ConvTranspose")
def _conv_transpose(call: Call) -> Fact:
    _, filters, *kernel = call.shape(1, min_rank=2)
    dims = [call.shape(min_rank=2)[0], filters * call.int_attr("group", 1)]
    if wanted := call.ints_attr("output_shape"):
        return call.result((*dims, *wanted[-len(kernel) :]))
    output_padding = call.ints_attr("output_padding") or (0,) * len(kernel)
    expect(len(output_padding) >= len(kernel))
    for w, extra in zip(_windows(call, kernel), output_padding):
        full = (w.size - 1) * w.stride + extra + w.reach
        size = minimum(full, w.size * w.stride) if w.same else full - w.before - w.after
        dims.append(call.at_least(size, 1))
    return call.result(dims)


def _pooled(w: Window, ceil: bool) -> Int:
    """What pooling makes of one axis, as ONNX Runtime's kernel computes it."""
    if w.same:  # ONNX Runtime pads as if there were no dilation
        room = (ceildiv(w.size, w.stride) - 1) * w.stride + w.width - w.reach
    else:
        room = w.size + w.before + w.after - w.reach
    # Division is toward zero, so an input shorter than the window can still give one.
    if ceil:
        size = ceildiv(room, w.stride) + 1
    elif at_least(room, -w.stride):  # as a max, since that stays small through many pools
        size = maximum(room // w.stride + 1, minimum(room + w.stride, 1))
    else:
        size = truncdiv(room, w.stride) + 1
    dropped: Int = 0  # a window that would start in the padding
    if ceil and not w.same and not at_least(w.reach - w.after, w.stride):
        last_start = (size - 1) * w.stride
        dropped = less(w.size + w.before, last_start + 1)
    return size - dropped


@register_rule("AveragePool", "LpPool", "MaxPool")
@register_rule("NhwcMaxPool", "QLinearAveragePool", domain=MICROSOFT)
def _pool(call: Call) -> list[Fact]:
    windows, ceil = _windows(call, call.ints_attr("kernel_shape")), call.flag("ceil_mode")
    sizes = [call.at_least(_pooled(window, ceil), 0) for window in windows]
    dims = _image(call, call.shape()[_channel_axis(call)], sizes)
    return [call.result(dims), call.result(dims, ir.DataType.INT64)]


@register_rule("MaxUnpool")
def _unpool(call: Call) -> Fact:
    if call.has(2):
        return call.result(call.sizes(2))
    windows = _windows(call, call.ints_attr("kernel_shape"))
    sizes = [(w.size - 1) * w.stride + w.reach - w.before - w.after for w in windows]
    return call.result((*call.shape()[:2], *sizes))


@register_rule("Col2Im")
def _col2im(call: Call) -> Fact:
    batch, rows, _ = call.shape(rank=3)
    return call.result((batch, floordiv(rows, product(call.sizes(2))), *call.sizes(1)))


@register_rule("Resize", "Upsample")
def _resize(call: Call) -> Fact:
    dims = list(call.shape())
    axes = [normalized(axis, len(dims)) for axis in call.ints_attr("axes") or range(len(dims))]
    if call.has(3) and call.fact(3).count != 0:
        wanted = call.sizes(3)
        expect(len(wanted) == len(axes) > 0)
        sizes = dict(zip(axes, _resized_to(call, [dims[axis] for axis in axes], wanted)))
        return call.result([sizes.get(axis, dim) for axis, dim in enumerate(dims)])
    # Before opset 11 there is no `roi` input, and before 9 the scales are an attribute.
    given = call.attr("scales") or call.elements(2 if len(call.inputs) > 2 else 1)
    expect(isinstance(given, Sequence))
    expect(len(given) == len(axes) and all(isinstance(x, Element) for x in given))
    scales = dict(zip(axes, given))
    return call.result([_scaled(call, dim, scales.get(axis, 1.0)) for axis, dim in enumerate(dims)])


def _scaled(call: Call, dim: Int, scale: Element) -> Int:
    """ONNX Runtime multiplies in float32 even by 1, which turns 2**24 + 1 into 2**24."""
    if call.context.for_report and isinstance(scale, float) and scale.is_integer() and scale > 0:
        return dim * int(scale)
    return reals.to_int(reals.apply("Mul", 32, reals.from_int(dim, 32), scale))


def _resized_to(call: Call, dims: Sequence[Int], sizes: Sequence[Int]) -> Sequence[Int | None]:
    policy = call.str_attr("keep_aspect_ratio_policy", "stretch")
    if policy == "stretch":
        return sizes
    if any(axis < 0 for axis in call.ints_attr("axes")):
        return [None] * len(dims)  # the spec scales such an axis, and ONNX Runtime does not
    # One scale for all axes: the least or the largest of the ratios, in float32. 0/0 counts as 1.
    old = [reals.from_int(maximum(dim, 1), 32) for dim in dims]
    new = [reals.from_int(select(dim, size, 1), 32) for dim, size in zip(dims, sizes)]
    scale, *others = [reals.apply("Div", 32, after, before) for before, after in zip(old, new)]
    for other in others:
        scale = reals.apply("Min" if policy == "not_larger" else "Max", 32, scale, other)
    scaled = [reals.apply("Mul", 32, reals.from_int(dim, 32), scale) for dim in dims]
    return [reals.to_int(reals.apply("Add", 64, x, 0.5)) for x in scaled]  # to the nearest


@register_rule("STFT")
def _stft(call: Call) -> Fact:
    batch, samples, *_ = call.shape(min_rank=2)
    width = call.size(3) if call.has(3) else call.shape(2, min_rank=1)[0]
    frames = floordiv(call.at_least(samples, width, (0, 1)) - width, call.size(1)) + 1
    bins = width // 2 + 1 if call.flag("onesided", True) else width
    return call.result((batch, frames, bins, 2))


@register_rule("DFT")
def _dft(call: Call) -> Fact:
    dims = list(call.shape())
    default = -2 if call.opset >= 20 else 1
    axes = call.constants("axis", or_scalar=True) if call.is_given("axis") else (default,)
    expect(len(axes) == 1)
    axis = normalized(axes[0], len(dims))
    expect(axis != len(dims) - 1)  # the last holds real and imaginary parts
    onesided = call.flag("onesided")
    to_real = onesided and call.flag("inverse")
    if call.has(1):
        length = call.size(1)
    elif to_real:
        length = 2 * (dims[axis] - 1)
    else:
        length = dims[axis]
    dims[axis] = length // 2 + 1 if onesided and not to_real else length
    return call.result((*dims[:-1], 1 if to_real else 2))


def conv_defaults(weights: Sequence[Int], auto_pad: str | None) -> dict[str, tuple[Int, ...]]:
    """What the attributes of a Conv with weights of these dims are when they are left out."""
    kernel = tuple(weights[2:])
    ones = (1,) * len(kernel)
    defaults = {"kernel_shape": kernel, "strides": ones, "dilations": ones}
    return defaults | {"pads": (0, 0) * len(kernel)} if auto_pad in (None, "NOTSET") else defaults
