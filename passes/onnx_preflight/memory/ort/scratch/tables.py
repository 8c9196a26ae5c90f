"""Kernels that build tables of indices or coefficients in C++ containers, outside the arena."""

from __future__ import annotations

import math

from onnx_preflight.memory.ort.scratch.rules import FLOAT, INDEX, NOTHING, Kernel, Scratch, rule

# Bytes for each position along an axis of the result.
_RESIZE_TABLES = {"nearest": 8, "linear": 28, "cubic": 170}


@rule("TopK")
def _top_k(kernel: Kernel) -> Scratch:
    """A few elements are kept in a heap. For more, the indices of a whole row are partitioned."""
    axis = kernel.step.int_attr("axis", -1)
    length, k = kernel.shape(0)[axis], kernel.result_shape[axis]
    uses_heap = k < 4 or k < length**0.725
    return Scratch(malloc=INDEX * (k if uses_heap else length))


@rule("Unique")
def _unique(kernel: Kernel) -> Scratch:
    """At worst all items differ, and each gets a node in a map and a list of its positions."""
    if kernel.step.node.domain:  # the contrib op, which has no lists
        return Scratch(malloc=64 * kernel.count(0))
    if "axis" not in kernel.step.node.attributes:
        return Scratch(malloc=128 * kernel.count(0))
    slices = kernel.shape(0)[kernel.step.int_attr("axis")]
    return Scratch(malloc=144 * slices + kernel.bytes(0))


@rule("NonZero")
def _coordinates(kernel: Kernel) -> Scratch:
    return Scratch(malloc=kernel.result_bytes)


@rule("NonMaxSuppression")
def _candidates(kernel: Kernel) -> Scratch:
    return Scratch(malloc=16 * kernel.shape(0)[1])


@rule("GatherND", "ScatterND")
def _offsets_of_slices(kernel: Kernel) -> Scratch:
    return Scratch(malloc=INDEX * math.prod(kernel.shape(1)[:-1]))


@rule("ScatterElements", "Scatter", "OneHot")
def _indices_made_positive(kernel: Kernel) -> Scratch:
    return Scratch(malloc=INDEX * kernel.count(0 if kernel.op == "OneHot" else 1))


@rule("Expand")
def _offsets_of_runs(kernel: Kernel) -> Scratch:
    """One for each run of the input that stays contiguous."""
    if not kernel.has_shapes:
        return Scratch(malloc=2 * kernel.bytes(0))
    source, result = list(kernel.shape(0)), list(kernel.result_shape)
    while source and source[-1] == result.pop():
        source.pop()
    return Scratch(malloc=INDEX * math.prod(source))


@rule("ArgMax", "ArgMin", "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp")
@rule("ReduceProd", "ReduceSumSquare")
def _offsets_of_rows(kernel: Kernel) -> Scratch:
    """One for each row of the result, if the last axis is kept. Sums and extremes need none."""
    if not kernel.has_shapes or kernel.shape(0)[-1:] != kernel.result_shape[-1:]:
        return NOTHING
    return Scratch(malloc=INDEX * math.prod(kernel.result_shape[:-1]))


@rule("MatMul", "FusedMatMul", "MatMulInteger")
def _batch_of_products(kernel: Kernel) -> Scratch:
    """The offsets and arguments of each matrix. A batch times one matrix is a single product."""
    if not kernel.has_shapes or len(kernel.shape(1)) <= 2:
        return NOTHING
    return Scratch(malloc=88 * math.prod(kernel.result_shape[:-2]))


@rule("Resize", "Upsample")
def _resize(kernel: Kernel) -> Scratch:
    """The tables for each axis matter where that axis is most of the tensor, as in audio."""
    mode = kernel.step.text_attr("mode", "nearest")
    tables = _RESIZE_TABLES.get(mode, INDEX) * sum(kernel.result_shape)
    if kernel.step.int_attr("antialias"):  # it resizes one axis at a time
        return Scratch([(kernel.bytes(0) + kernel.result_bytes) // 2], malloc=tables)
    if mode == "cubic":  # it caches the rows of one plane, interpolated across
        tables += 44 * kernel.shape(0)[-2] * kernel.result_shape[-1]
    return Scratch(malloc=tables)


@rule("GridSample")
def _neighbours(kernel: Kernel) -> Scratch:
    """Four neighbours and their weights, for each point of one image."""
    return Scratch(malloc=56 * math.prod(kernel.shape(1)[1:-1]))


@rule("AffineGrid")
def _base_grid(kernel: Kernel) -> Scratch:
    return Scratch(malloc=4 * FLOAT * math.prod(kernel.result_shape[1:]))


@rule("DFT")
def _dft(kernel: Kernel) -> Scratch:
    """A length that is no power of two is transformed at the next one above its double."""
    axis_input = kernel.step.input(2)
    if axis_input is None:
        axes = [kernel.step.int_attr("axis", 1 if kernel.opset < 20 else -2)]
    else:
        known = axis_input.fact.constant
        axes = list(known or range(1, len(kernel.shape(0)) - 1))
    length = max(max(kernel.shape(0)[axis], kernel.result_shape[axis]) for axis in axes)
    if length.bit_count() <= 1:
        return Scratch(malloc=2 * FLOAT * length)
    padded = 2 * FLOAT << (2 * length - 1).bit_length()
    return Scratch([padded] * 4, malloc=padded)


@rule("Det", "Inverse")
def _factorization(kernel: Kernel) -> Scratch:
    matrix = kernel.bytes(0) // max(math.prod(kernel.shape(0)[:-2]), 1)
    return Scratch(malloc=matrix * (2 if kernel.op == "Det" else 3))
