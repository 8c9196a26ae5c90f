"""What a Slice selects on each axis, as ONNX Runtime reads it."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import onnx_ir as ir

from onnx_preflight.analysis.call import Call
from onnx_preflight.analysis.facts import MAX_DIM, MAX_ELEMENTS, Fact, is_sentinel
from onnx_preflight.analysis.symbolic import (
    Int,
    Origin,
    Unknown,
    at_least,
    ceildiv,
    equal,
    less,
    maximum,
    minimum,
    select,
    symbol,
    upper,
)
from onnx_preflight.dims import INT32_MAX, INT64_MAX
from onnx_preflight.ops import slice_axes


class SliceBound(NamedTuple):
    """One axis of a Slice. `axis` stays negative where the input's rank is unknown."""

    axis: int
    start: Int
    end: Int
    step: Int

    @property
    def forward(self) -> bool:
        return at_least(self.step, 1)

    @property
    def backward(self) -> bool:
        return at_least(-1, self.step)

    @property
    def ambiguous(self) -> bool:
        """The spec reads such a Slice as empty, and ONNX Runtime as "back to the start"."""
        return self.backward and self.end in (INT32_MAX, INT64_MAX)

    @property
    def sentinels(self) -> list[int]:
        return [x for x in (self.start, self.end) if isinstance(x, int) and is_sentinel(x)]

    def is_open_reversal(self, dim: Int) -> bool:
        """Whether it runs back along a dynamic axis to an end such as INT64_MIN."""
        has_far_end = isinstance(self.end, int) and self.end < 0 and is_sentinel(self.end)
        return self.backward and has_far_end and not isinstance(dim, int)

    def first(self, dim: Int) -> Int:
        """The index of the first element taken, if any is."""
        start = maximum(_from_front(self.start, dim), 0)
        return start if self.forward else minimum(start, dim - 1)

    @lru_cache(maxsize=2**15)  # noqa: B019  # the costliest rule, and each analysis asks again
    def length(self, dim: Int) -> Int | None:
        """How many elements are taken from an axis of `dim`, or None if that depends on data."""
        if self.forward:
            # ONNX Runtime reads INT32_MAX as "to the end", even on a longer axis.
            end = dim if self.end == INT32_MAX else minimum(_from_front(self.end, dim), dim)
            # This is `end - max(start, 0)`, in a form whose parts cancel more often.
            span = minimum(end, end - _from_front(self.start, dim))
            return maximum(_steps(span, self.step), 0)
        # An end that comes from data may turn out to be one of the ambiguous two.
        from_data = not isinstance(self.end, int) and upper(self.end) >= INT64_MAX
        if not self.backward or self.ambiguous or from_data:
            return None
        first = self.first(dim)
        span = minimum(first + 1, first - _from_front(self.end, dim))
        return maximum(_steps(span, -self.step), 0)

    def takes_all(self, dim: Int) -> bool:
        """Whether the axis comes out unchanged."""
        if (at_least(self.start, 1) or at_least(self.step, 2)) and not at_least(1, dim):
            return False
        length = self.length(dim) if self.forward else None
        return length is not None and equal(length, dim)


def slice_bounds(call: Call) -> list[SliceBound]:
    """A Slice's axes. A start, end or step that depends on data is a new symbol."""
    return [SliceBound(*row) for row in slice_axes(_with_named_indices(call))]


def axis_length(call: Call, axis: int) -> Int:
    """The sliced tensor's dim; if its rank is unknown, a symbol that could be any length."""
    dims = call.fact().dims
    return symbol("dim", 0, MAX_DIM, Origin.LENGTH) if dims is None else dims[axis]


def _with_named_indices(call: Call) -> Call:
    """The call with symbols in its unknown operands, whose length the other operands tell."""
    unknown = [i for i in (1, 2, 4) if call.has(i) and call.fact(i).elements is None]
    if not unknown:
        return call
    count = next((n for i in range(1, 5) if (n := call.fact(i).count) is not None), None)
    if count is None or count > MAX_ELEMENTS:
        raise Unknown
    inputs, fresh = list(call.inputs), call.context.fresh
    for index in unknown:
        symbols = (fresh("index", -INT64_MAX - 1, INT64_MAX, Origin.VALUE) for _ in range(count))
        inputs[index] = Fact(ir.DataType.INT64, (count,), tuple(symbols))
    return Call(call.node, inputs, call.frame, call.context)


def _from_front(index: Int, dim: Int) -> Int:
    """An index counted from the front. One far outside any tensor is brought to its edge."""
    if isinstance(index, int) and abs(index) > MAX_DIM:
        return dim if index > 0 else -1
    if at_least(index, 0):
        return index
    return select(less(index, 0), index + dim, index)


def _steps(span: Int, step: Int) -> Int:
    return minimum(span, 1) if at_least(step, MAX_DIM) else ceildiv(span, step)
