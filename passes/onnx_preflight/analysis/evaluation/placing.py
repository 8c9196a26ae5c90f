"""Kernels that pick elements by index, or put them in place. The analysis does not run these."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from onnx_preflight.analysis.call import Call
from onnx_preflight.analysis.rules import Array
from onnx_preflight.ops import expect, pad_amounts, pad_mode

_Dims = tuple[int, ...]


def _positions(indices: Array, length: int) -> Array:
    """Indices counted from the front. They must lie within the axis."""
    expect(indices.dtype.kind == "i" and indices.size > 0)
    least = int(indices.min())
    expect(-length <= least and int(indices.max()) < length)
    return indices if least >= 0 else indices.astype(np.int64) % length


def _rows(data: Array, indices: Array) -> tuple[Array, Array]:
    """`data` as the rows that GatherND and ScatterND address, and the row of each index tuple."""
    expect(indices.ndim > 0 and 0 < indices.shape[-1] <= data.ndim and data.size > 0)
    outer = data.shape[: indices.shape[-1]]
    columns = [_positions(indices[..., axis], length) for axis, length in enumerate(outer)]
    return data.reshape(math.prod(outer), -1), np.ravel(np.ravel_multi_index(columns, outer))


def _elements(call: Call, data: Array, indices: Array) -> Array:
    """The flat position in `data` of each index of GatherElements or ScatterElements."""
    axis = call.axis(data.ndim)
    expect(indices.ndim == data.ndim)
    expect(all(indices.shape[i] <= data.shape[i] for i in range(data.ndim) if i != axis))
    columns: list[Array] = list(np.indices(indices.shape, sparse=True))
    columns[axis] = _positions(indices, data.shape[axis])
    return np.ravel(np.ravel_multi_index(columns, data.shape))


def _scattered(call: Call, rows: Array, chosen: Array, updates: Array) -> Array:
    # If a row is written twice, the order is the kernel's choice.
    is_written = np.zeros(len(rows), bool)
    is_written[chosen] = True
    expect(np.count_nonzero(is_written) == len(chosen) and rows.dtype == updates.dtype)
    updates = updates.reshape(len(chosen), -1)
    reduction = call.str_attr("reduction", "none")
    if reduction != "none":
        expect(reduction in ("add", "mul") and rows.dtype in (np.float32, np.float64))
        with np.errstate(all="ignore"):
            updates = (np.add if reduction == "add" else np.multiply)(rows[chosen], updates)
        expect(not np.isnan(updates).any())  # whose bits are left open
    result = rows.copy()
    result[chosen] = updates
    return result


def _gather_nd(call: Call, dims: _Dims, arrays: Sequence[Array]) -> Array:
    expect(len(arrays) == 2 and call.int_attr("batch_dims", 0) == 0)
    rows, chosen = _rows(*arrays)
    return rows.take(chosen, 0)


def _gather_elements(call: Call, dims: _Dims, arrays: Sequence[Array]) -> Array:
    expect(len(arrays) == 2)
    return arrays[0].take(_elements(call, *arrays))


def _scatter_nd(call: Call, dims: _Dims, arrays: Sequence[Array]) -> Array:
    expect(len(arrays) == 3)
    data, indices, updates = arrays
    rows, chosen = _rows(data, indices)
    expect(updates.shape == indices.shape[:-1] + data.shape[indices.shape[-1] :])
    return _scattered(call, rows, chosen, updates)


def _scatter_elements(call: Call, dims: _Dims, arrays: Sequence[Array]) -> Array:
    expect(len(arrays) == 3 and arrays[1].shape == arrays[2].shape)
    data, indices, updates = arrays
    chosen = _elements(call, data, indices)
    return _scattered(call, data.reshape(-1, 1), chosen, updates)


def _pad(call: Call, dims: _Dims, arrays: Sequence[Array]) -> Array:
    expect(call.has(1))  # before opset 11, the fill is a float attribute
    data, amounts = arrays[0], pad_amounts(call)
    expect(pad_mode(call) == "constant" and data.size > 0 and len(amounts) > 0)
    fill = arrays[2] if call.has(2) else np.zeros((), data.dtype)
    expect(fill.size == 1 and fill.dtype == data.dtype)
    place = [slice(None)] * data.ndim
    for axis, (before, after) in amounts.items():
        expect(all(isinstance(amount, int) and amount >= 0 for amount in (before, after)))
        place[axis] = slice(before, before + data.shape[axis])
    result = np.full(dims, fill.reshape(()), data.dtype)
    result[tuple(place)] = data
    return result


def _trilu(call: Call, dims: _Dims, arrays: Sequence[Array]) -> Array:
    data, (diagonal, *others) = arrays[0], call.axes(1) or (0,)
    expect(data.ndim >= 2 and data.size > 0 and not others)
    diagonal = max(-data.shape[-2], min(diagonal, data.shape[-1]))
    return (np.triu if call.flag("upper", True) else np.tril)(data, diagonal)


# Each gives the result's elements in order, and its caller gives them their shape.
PLACING: dict[str, Callable[[Call, _Dims, Sequence[Array]], Array]] = {
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Pad": _pad,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "Trilu": _trilu,
}
