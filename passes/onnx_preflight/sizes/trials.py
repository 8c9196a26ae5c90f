"""Choosing sizes at which a requirement is likely to show how it behaves."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from onnx_preflight.analysis import (
    MAX_DIM,
    Atom,
    Expr,
    Int,
    Symbol,
)

_LONGEST = 2**24  # for a dim with no range
_SMALLEST = 70  # so many sizes in a row show each remainder of a stride up to 64
_ROUND_SIZES = (*(2**power for power in range(25)), 1000)
_MAX_VARIED = 8  # dims of one requirement
RESTING_SIZES = (2, 64)  # not 1, which broadcasts


def searched_range(symbol: Symbol) -> range:
    """The sizes that are searched. An empty input is not among them, unless nothing else is."""
    low = min(max(symbol.lo, 1), symbol.hi)
    return range(low, (symbol.hi if symbol.hi < MAX_DIM else max(_LONGEST, low)) + 1)


def constants_in(expressions: Iterable[Int]) -> set[int]:
    """The constants of some expressions, unsigned: behaviour changes at and around them."""
    found = set()
    for x in expressions:
        if not isinstance(x, Expr):
            found.add(x)
            continue
        for part in (x, *x.nested):
            found.add(part.const)
            found.update(coefficient for _, coefficient in part.terms)
            if isinstance(part, Atom):
                found.update(arg for arg in part.args if isinstance(arg, int))
    return {abs(number) for number in found}


def trial_sizes(symbol: Symbol, expressions: Sequence[Int]) -> list[int]:
    """The smallest sizes of one dim, and those around round numbers, constants and its limit."""
    sizes = searched_range(symbol)
    marks = (*constants_in(expressions), *_ROUND_SIZES, sizes[-1])
    around_marks = {mark + offset for mark in marks for offset in (-1, 0, 1)}
    return sorted({size for size in around_marks if size in sizes}.union(sizes[:_SMALLEST]))


def trial_assignments(
    symbols: Sequence[Symbol], expressions: Sequence[Int]
) -> Iterator[dict[str, int]]:
    """Sizes for some dims: all alike, and then one varied while the others stay put."""
    if not symbols:
        yield {}
    varied = {symbol: trial_sizes(symbol, expressions) for symbol in some_of(symbols)}
    for size in sorted({size for sizes in varied.values() for size in sizes}):
        yield all_near(symbols, size)
    if len(symbols) > 1:
        for others in RESTING_SIZES:
            resting = all_near(symbols, others)
            for symbol, sizes in varied.items():
                yield from (resting | {symbol.name: size} for size in sizes)


def some_of(symbols: Sequence[Symbol]) -> Sequence[Symbol]:
    """Few enough dims to vary each in turn, spread over all."""
    return symbols[:: len(symbols) // (_MAX_VARIED + 1) + 1]


def all_near(symbols: Iterable[Symbol], size: int) -> dict[str, int]:
    """Each dim as near to one size as its span allows."""
    spans = {symbol.name: searched_range(symbol) for symbol in symbols}
    return {name: min(max(size, sizes[0]), sizes[-1]) for name, sizes in spans.items()}
