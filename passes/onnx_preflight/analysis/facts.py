"""What the analysis knows about a value, and what a node needs in order to run."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_preflight.analysis.symbolic import (
    Expr,
    Int,
    Symbol,
    differ,
    evaluate,
    substitute,
    symbols_of,
)

# No dim is longer than this, and no tensor's non-zero dims multiply to more.
MAX_DIM = 2**40
# Integer tensors up to this size have their elements tracked.
MAX_ELEMENTS = 256
# A Slice bound or an annotated dim this large means "no limit", not a size.
SENTINEL = 10**9 - 1

# One element of a small tensor. In a float tensor, an expression is one that `reals` made.
Element = int | float | Expr

INTEGER_RANGES: dict[ir.DataType | None, tuple[int, int]] = {
    ir.DataType[name.upper()]: (int(np.iinfo(name).min), int(np.iinfo(name).max))
    for name in ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
}
INTEGER_RANGES[ir.DataType.BOOL] = (0, 1)
FLOAT_BITS: dict[ir.DataType | None, int] = {ir.DataType.FLOAT: 32, ir.DataType.DOUBLE: 64}
# Every integer up to this size has a float of its own.
_EXACT_INTEGERS: dict[ir.DataType | None, int] = {
    ir.DataType.BFLOAT16: 2**8,
    ir.DataType.FLOAT16: 2**11,
    ir.DataType.FLOAT: 2**24,
    ir.DataType.DOUBLE: 2**53,
}


def holds_exactly(wide: ir.DataType | None, narrow: ir.DataType | None) -> bool:
    """Whether every value of the type `narrow` is one of the type `wide`."""
    if narrow in _EXACT_INTEGERS:
        return wide in FLOAT_BITS and _EXACT_INTEGERS[narrow] <= _EXACT_INTEGERS[wide]
    if narrow not in INTEGER_RANGES:
        return False
    low, high = INTEGER_RANGES[narrow]
    if wide in INTEGER_RANGES:
        return INTEGER_RANGES[wide][0] <= low and high <= INTEGER_RANGES[wide][1]
    return max(-low, high) <= _EXACT_INTEGERS.get(wide, 0)


def is_sentinel(x: object) -> bool:
    return isinstance(x, int) and abs(x) >= SENTINEL


def show_integer(x: Int) -> str:
    """A number, by its name if it is near the limit of a type."""
    for bits in (64, 32):
        for name, limit in (("MAX", 2 ** (bits - 1) - 1), ("MIN", -(2 ** (bits - 1)))):
            if isinstance(x, int) and abs(x - limit) < 100:
                return f"INT{bits}_{name}{x - limit:+}".removesuffix("+0")
    return f"{x:,}" if isinstance(x, int) else str(x)


class Span(NamedTuple):
    """The range of an integer tensor's elements. It says nothing where the tensor is empty.

    Attributes:
        attained: Whether `least` and `most` are elements themselves, and not only bounds.
        wrapped: The elements may have overflowed their type. `least` and `most` then bound the
            exact results, and not what the tensor holds.
        step: The difference from each element to the next, if they rise evenly.
        columns: The span of each `x[..., i]`, if the tensor was stacked on its last axis.
        by_caller: Only in an analysis for a report. If `attained`, the ends occur for some values
            of the inputs, such as a mask of ones. Otherwise these are an input's own elements.
        padding: How many elements of each row the caller does not choose, and their value.
    """

    least: Int
    most: Int
    attained: bool = False
    wrapped: bool = False
    step: int | None = None
    columns: tuple[Span, ...] = ()
    by_caller: bool = False
    padding: tuple[Int, int] | None = None

    def mapped(self, change: Callable[[Any], Any]) -> Span | None:
        least, most = change(self.least), change(self.most)
        columns = tuple(filter(None, (column.mapped(change) for column in self.columns)))
        padding = self.padding and (change(self.padding[0]), self.padding[1])
        if None in (least, most, *(padding or ())) or len(columns) < len(self.columns):
            return None
        return self._replace(least=least, most=most, columns=columns, padding=padding)


class Fact(NamedTuple):
    """What holds for a value in every run that succeeds. None means unknown.

    Attributes:
        dims: Each an int or an expression. A rule may leave one None, to get a fresh symbol.
        elements: The contents of a small tensor, flattened.
        container: "sequence" or "optional" if the value is not a tensor.
        item: What holds for every member of a container.
        items: The members themselves, where their number is known.
        length: The number of members.
        span: The range of an integer tensor whose elements are unknown. `span_of` covers both.
    """

    dtype: ir.DataType | None = None
    dims: tuple[Any, ...] | None = None
    elements: tuple[Any, ...] | None = None
    container: str | None = None
    item: Fact | None = None
    items: tuple[Fact, ...] | None = None
    length: Int | None = None
    span: Span | None = None

    @property
    def count(self) -> int | None:  # type: ignore[override]
        """The number of elements, if it is the same in every run."""
        if self.dims is None:
            return None
        for dim in self.dims:
            if type(dim) is not int:
                return None
        return math.prod(self.dims)

    @property
    def constant(self) -> tuple[Any, ...] | None:
        """The elements, if they are the same in every run."""
        for x in self.elements or ():
            if isinstance(x, Expr):
                return None
        return self.elements

    def mapped(self, change: Callable[[Any], Any]) -> Fact:
        """This fact with `change` applied to each dim and element. A None loses all elements."""
        dims = self.dims and tuple(map(change, self.dims))
        elements = self.elements and tuple(map(change, self.elements))
        return Fact(
            self.dtype,
            dims,
            None if elements and None in elements else elements,
            self.container,
            self.item and self.item.mapped(change),
            self.items and tuple(item.mapped(change) for item in self.items),
            self.length and change(self.length),
            self.span and self.span.mapped(change),
        )


UNKNOWN = Fact()


def join(a: Fact, b: Fact, either: Callable[[Any, Any], Any] = lambda x, y: None) -> Fact:
    """What holds for a value that is `a` or `b`. `either` merges two integers that differ."""

    def merged(xs: Any, ys: Any, merge: Callable[[Any, Any], Any]) -> Any:
        if xs is None or ys is None or len(xs) != len(ys):
            return None
        return tuple(
            x if x == y else None if x is None or y is None else merge(x, y) for x, y in zip(xs, ys)
        )

    if a.container != b.container:
        return UNKNOWN
    dtype = a.dtype if a.dtype == b.dtype else None
    dims = merged(a.dims, b.dims, either)
    elements = None
    if dtype is not None and a.dims == b.dims and (dtype in INTEGER_RANGES or a == b):
        elements = merged(a.elements, b.elements, either)
    (length,) = merged((a.length,), (b.length,), either)
    item = a.item and b.item and join(a.item, b.item, either)
    items = merged(a.items, b.items, lambda x, y: join(x, y, either))
    if a.items == () or b.items == ():  # an empty sequence agrees with any member
        item = b.item if a.items == () else a.item
    return Fact(
        dtype,
        dims,
        None if elements and None in elements else elements,
        a.container,
        item,
        items,
        length,
        a.span if a.span == b.span and a.dims == b.dims and dtype is not None else None,
    )


class Need(enum.Enum):
    """How two sizes must relate."""

    EQUAL = "equal"
    BROADCAST = "equal, or one of them 1"
    AT_LEAST = "at least"
    MULTIPLE = "a multiple of"


class Certainty(enum.Enum):
    """In which runs a node needs a relation. Only an analysis for a report has the last two."""

    ALWAYS = "in every run"
    SOME_VALUES = "for some values of the inputs, such as a mask of ones"
    AT_MOST = "if its indices reach a bound, which is not known"


def may_be_zero(guards: Iterable[Int]) -> tuple[Int, ...]:
    return tuple(guard for guard in guards if not differ(guard, 0))


class SizeSource(NamedTuple):
    """The value that a size comes from, and the axis if it is one of its dims."""

    value: ir.Value
    axis: int | None


@dataclass(frozen=True, eq=False)
class Requirement:
    """A relation between sizes that a node needs, and that does not always hold.

    Attributes:
        operands: For `left` and `right`, the value and axis that they are a dim of, if any.
        guards: The node runs, and needs this, only where none of these is zero.
    """

    node: ir.Node
    need: Need
    left: Int
    right: Int
    operands: tuple[SizeSource | None, ...] = (None, None)
    guards: tuple[Int, ...] = ()
    certainty: Certainty = Certainty.ALWAYS

    @cached_property
    def symbols(self) -> list[Symbol]:
        """The symbols that decide whether it is met, those of its guards included."""
        return symbols_of((self.left, self.right, *self.guards))

    def substituted(self, values: Mapping[Any, Int]) -> Requirement:
        left, right, *guards = (
            substitute(x, values) for x in (self.left, self.right, *self.guards)
        )
        return replace(self, left=left, right=right, guards=may_be_zero(guards))

    def holds(self, sizes: Mapping[str, int]) -> bool:
        """Whether it is met at these sizes. A symbol without a size raises KeyError."""
        return self.met_by(evaluate(self.left, sizes), evaluate(self.right, sizes)) or not all(
            evaluate(guard, sizes) for guard in self.guards
        )

    @property
    def constant_verdict(self) -> bool | None:
        """Whether its two sides meet it, if both are constant."""
        if isinstance(self.left, int) and isinstance(self.right, int):
            return self.met_by(self.left, self.right)
        return None

    def met_by(self, a: int, b: int) -> bool:
        if self.need is Need.AT_LEAST:
            return a >= b
        if self.need is Need.MULTIPLE:
            return b != 0 and a % b == 0
        return a == b or (self.need is Need.BROADCAST and 1 in (a, b))
