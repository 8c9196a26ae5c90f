"""Ops that slide a window or resample: convolution, pooling, Resize, STFT and DFT."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from onnx_preflight.analysis import reals
from onnx_preflight.analysis.arithmetic import ceildiv, floordiv, less, minimum, product, truncdiv
from onnx_preflight.analysis.bounds import at_least
from onnx_preflight.analysis.call import Call, Unknown, normalized, register_rule
from onnx_preflight.analysis.expr import Int
from onnx_preflight.analysis.facts import Fact
from onnx_preflight.analysis.rules.elementwise import MICROSOFT


class _Axis(NamedTuple):
    """One spatial axis of a sliding window. `reach` is the kernel's extent with dilation."""

    axis: int
    size: Int
    reach: Int
    stride: int
    before: int
    after: int
    same: bool


def _axes(call: Call, kernel: Sequence[Int]) -> Iterator[_Axis]:
    sizes, mode = call.shape()[2:], call.attr("auto_pad", "NOTSET")
    rank = len(sizes)
    pads = (call.attr("pads") if mode in ("NOTSET", "") else None) or [0] * 2 * rank
    strides, dilations = (call.attr(name) or [1] * rank for name in ("strides", "dilations"))
    for i, (size, width) in enumerate(zip(sizes, kernel, strict=True)):
        reach = (width - 1) * dilations[i] + 1
        yield _Axis(i + 2, size, reach, strides[i], pads[i], pads[i + rank], "SAME" in mode)


@register_rule("Conv", "ConvInteger", "DeformConv", "QLinearConv")
@register_rule("FusedConv", domain=MICROSOFT)
def _conv(call: Call) -> Fact:
    op = call.node.op_type
    weights = 3 if op == "QLinearConv" else 1
    (batch, channels, *_), (filters, depth, *kernel) = call.shape(), call.shape(weights)
    call.same(channels, depth * call.attr("group", 1), (0, 1), (weights, 1))
    dims = [batch, filters]
    for w in _axes(call, kernel):
        shortest = 1 if w.same else w.reach - w.before - w.after
        size = call.at_least(w.size, shortest, (0, w.axis))
        dims.append((size - shortest) // w.stride + 1)
    dtype = ir.DataType.INT32 if op == "ConvInteger" else call.dtype(7 if weights == 3 else 0)
    return Fact(dtype, tuple(dims))


@register_rule("ConvTranspose")
def _conv_transpose(call: Call) -> Fact:
    _, filters, *kernel = call.shape(1)
    dims = [call.shape()[0], filters * call.attr("group", 1)]
    if wanted := call.attr("output_shape"):
        return call.result((*dims, *wanted[-len(kernel) :]))
    for w, extra in zip(_axes(call, kernel), call.attr("output_padding") or [0] * len(kernel)):
        full = (w.size - 1) * w.stride + extra + w.reach
        size = minimum(full, w.size * w.stride) if w.same else full - w.before - w.after
        dims.append(call.at_least(size, 1))
    return call.result(dims)


@register_rule("AveragePool", "LpPool", "MaxPool")
def _pool(call: Call) -> list[Fact]:
    dims = list(call.shape()[:2])
    kernel, ceil = call.attr("kernel_shape"), call.attr("ceil_mode", 0)
    for w, width in zip(_axes(call, kernel), kernel):
        room = w.size + w.before + w.after - w.reach
        if w.same:  # ONNX Runtime pads as if there were no dilation
            room = (ceildiv(w.size, w.stride) - 1) * w.stride + width - w.reach
        # Division is toward zero, so an input shorter than the window can still give one.
        size = (ceildiv if ceil else truncdiv)(room, w.stride) + 1
        disputed = w.reach != width if w.same else not at_least(room, 0)
        if ceil and not w.same and not at_least(w.reach - w.after, w.stride):
            dropped = less(w.size + w.before, (size - 1) * w.stride + 1)  # it starts in the padding
            size, disputed = size - dropped, disputed or (dropped != 0 and call.opset < 22)
        if disputed and isinstance(size, int):
            call.engine.contest(call.node)
        dims.append(call.at_least(size, 0))
    return [call.result(dims), call.result(dims, ir.DataType.INT64)]


@register_rule("MaxUnpool")
def _unpool(call: Call) -> Fact:
    if call.has(2):
        return call.result(call.elements(2))
    axes = _axes(call, call.attr("kernel_shape"))
    sizes = [(w.size - 1) * w.stride + w.reach - w.before - w.after for w in axes]
    return call.result((*call.shape()[:2], *sizes))


@register_rule("Col2Im")
def _col2im(call: Call) -> Fact:
    batch, rows, _ = call.shape()
    return call.result((batch, floordiv(rows, product(call.elements(2))), *call.elements(1)))


@register_rule("Resize", "Upsample")
def _resize(call: Call) -> Fact:
    dims = list(call.shape())
    axes = [normalized(axis, len(dims)) for axis in call.attr("axes") or range(len(dims))]
    if call.has(3) and call.fact(3).count != 0:
        sizes = _resized_to(call, [dims[axis] for axis in axes], call.elements(3))
    else:
        scales = call.elements(2 if len(call.inputs) > 2 else 1, "scales")
        sizes = [_scaled(dims[axis], scale) for axis, scale in zip(axes, scales, strict=True)]
    for axis, size in zip(axes, sizes, strict=True):
        dims[axis] = size
    return call.result(dims)


def _scaled(dim: Int, scale: Any) -> Int:
    if scale == 1:
        return dim
    return reals.to_int(reals.apply("Mul", 32, reals.from_int(dim, 32), scale))


def _resized_to(call: Call, dims: Sequence[Int], sizes: Sequence[Int]) -> Sequence[Int]:
    policy = call.attr("keep_aspect_ratio_policy", "stretch")
    if policy == "stretch":
        return sizes
    old, new = (
        [reals.from_int(x, 32) for x in xs] for xs in ([call.at_least(d, 1) for d in dims], sizes)
    )
    scale, *others = [reals.apply("Div", 32, b, a) for a, b in zip(old, new)]
    for other in others:
        scale = reals.apply("Min" if policy == "not_larger" else "Max", 32, scale, other)
    scaled = [reals.apply("Mul", 32, dim, scale) for dim in old]
    return [reals.to_int(reals.apply("Add", 64, x, 0.5)) for x in scaled]


@register_rule("STFT")
def _stft(call: Call) -> Fact:
    batch, samples, *_ = call.shape()
    width = call.elements(3)[0] if call.has(3) else call.shape(2)[0]
    frames = floordiv(call.at_least(samples, width, (0, 1)) - width, call.elements(1)[0]) + 1
    return call.result((batch, frames, width // 2 + 1 if call.attr("onesided", 1) else width, 2))


@register_rule("DFT")
def _dft(call: Call) -> Fact:
    dims = list(call.shape())
    (axis,) = call.ints(2, "axis") or (-2 if call.opset >= 20 else 1,)
    axis = normalized(axis, len(dims))
    onesided, to_real = (
        call.attr("onesided", 0),
        call.attr("onesided", 0) and call.attr("inverse", 0),
    )
    length = call.elements(1)[0] if call.has(1) else 2 * (dims[axis] - 1) if to_real else dims[axis]
    if axis == len(dims) - 1:
        raise Unknown
    dims[axis] = length // 2 + 1 if onesided and not to_real else length
    return call.result((*dims[:-1], 1 if to_real else 2))
