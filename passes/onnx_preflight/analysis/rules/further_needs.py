"""What kernels need of their operands' sizes, beyond what their results' shapes follow from.

Only an analysis for a report asks. These hold for operands that are not empty.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from onnx_preflight.analysis.call import Call
from onnx_preflight.analysis.facts import Need
from onnx_preflight.analysis.symbolic import (
    Int,
    Unknown,
    at_least,
    differ,
    equal,
    maximum,
    minimum,
    product,
    total,
)
from onnx_preflight.ops import expect, pad_amounts, pad_mode


def state_further_needs(call: Call) -> None:
    if not call.node.domain and (state := _NEEDS.get(call.node.op_type)):
        with contextlib.suppress(Unknown):
            state(call)


def _same(call: Call, a: tuple[int, int], b: tuple[int, int]) -> None:
    """Two axes, each given with its input, must be equally long."""
    left, right = (call.shape(index, min_rank=axis + 1)[axis] for index, axis in (a, b))
    if not equal(left, right):
        call.require(Need.EQUAL, left, right, a, b)


def _broadcasts_to(call: Call, dims: tuple[Int, ...], index: int) -> None:
    """An input must broadcast to these dims, and leave them as they are."""
    own = call.shape(index)
    for axis in range(-min(len(dims), len(own)), 0):
        if own[axis] != 1 and not equal(dims[axis], own[axis]):
            call.require(
                Need.EQUAL,
                dims[axis],
                own[axis],
                None,
                (index, len(own) + axis),
                only_if=[own[axis] - 1],
            )


def _gemm(call: Call) -> None:
    rows = call.shape(0, rank=2)[int(call.flag("transA"))]
    _broadcasts_to(call, (rows, call.shape(1, rank=2)[1 - int(call.flag("transB"))]), 2)


def _scatter(call: Call) -> None:
    dims, indices = call.shape(), call.shape(1)
    expect(len(dims) == len(indices))
    for axis, size in enumerate(indices):
        _same(call, (1, axis), (2, axis))
        if axis != call.axis(len(dims)) and not at_least(dims[axis], size):
            call.require(Need.AT_LEAST, dims[axis], size, (0, axis), (1, axis))


def _depth_to_space(call: Call) -> None:
    block = call.int_attr("blocksize", least=1)
    call.require(Need.MULTIPLE, call.shape(rank=4)[1], block**2, (0, 1))


def _split(call: Call) -> None:
    dims = call.shape()
    axis = call.axis(len(dims))
    if len(call.shape(1)) == 1:
        call.same(dims[axis], total(call.sizes(1)), (0, axis), (1, None))


def _col2im(call: Call) -> None:
    image, block = call.sizes(1), call.sizes(2)
    rank = len(image)
    pads = call.ints_attr("pads") or (0,) * (2 * rank)
    strides, dilations = (call.ints_attr(name) or (1,) * rank for name in ("strides", "dilations"))
    expect(len(block) == len(strides) == len(dilations) == rank and len(pads) == 2 * rank)
    expect(all(stride > 0 for stride in strides))
    places = (
        (image[i] + pads[i] + pads[i + rank] - dilations[i] * (block[i] - 1) - 1) // strides[i] + 1
        for i in range(rank)
    )
    call.same(call.shape(rank=3)[2], product(places), (0, 2), (1, None))


def _not_zero(call: Call, index: int) -> None:
    """An integer divisor, or the step of a Range."""
    for size in call.sizes(index):
        if not differ(size, 0):
            magnitude = maximum(size, -size)
            call.require(Need.AT_LEAST, magnitude, 1, (index, None), only_if=call.shape())


def _arg_extreme(call: Call) -> None:
    """An empty axis has no largest element."""
    dims = call.shape(min_rank=1)
    axis = call.axis(len(dims))
    if not at_least(dims[axis], 1):
        others = dims[:axis] + dims[axis + 1 :]
        call.require(Need.AT_LEAST, dims[axis], 1, (0, axis), only_if=others)


def _tile(call: Call) -> None:
    for times in call.sizes(1):
        call.at_least(times, 0, (1, None))


def _pad(call: Call) -> None:
    """Negative amounts crop first. What is left must hold the elements that the padding copies."""
    dims, mode = call.shape(), pad_mode(call)
    expect(mode != "constant")
    for axis, (before, after) in pad_amounts(call).items():
        cropped, reach = -minimum(before, 0) - minimum(after, 0), maximum(before, after, 0)
        if cropped != 0 and reach != 0:
            least = cropped + (reach + 1 if mode == "reflect" else 1)
            call.require(Need.AT_LEAST, dims[axis], least, (0, axis), only_if=(reach, *dims))


def _sequence_at(call: Call) -> None:
    if (length := call.fact().length) is not None:
        position = call.size(1)
        call.at_least(length, maximum(position + 1, -position), (0, None))


def _reverse_sequence(call: Call) -> None:
    dims, time_axis = call.shape(min_rank=2), call.int_attr("time_axis", 0)
    expect(time_axis in (0, 1))
    for length in call.sizes(1):
        call.at_least(dims[time_axis], length, (0, time_axis))


_NEEDS: dict[str, Callable[[Call], None]] = {
    **dict.fromkeys(
        ("BatchNormalization", "InstanceNormalization"), lambda call: _same(call, (0, 1), (1, 0))
    ),
    **dict.fromkeys(
        ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"),
        lambda call: _broadcasts_to(call, call.shape(), 1),
    ),
    **dict.fromkeys(("ArgMax", "ArgMin"), _arg_extreme),
    "Col2Im": _col2im,
    "ConvTranspose": lambda call: _same(call, (0, 1), (1, 0)),
    "DepthToSpace": _depth_to_space,
    "Div": lambda call: _not_zero(call, 1),
    "Gemm": _gemm,
    "GridSample": lambda call: _same(call, (0, 0), (1, 0)),
    "Mod": lambda call: _not_zero(call, 1),
    "Pad": _pad,
    "Range": lambda call: _not_zero(call, 2),
    "ReverseSequence": _reverse_sequence,
    "ScatterElements": _scatter,
    "SequenceAt": _sequence_at,
    "SplitToSequence": _split,
    "Tile": _tile,
}
