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


def span(symbol: Symbol) -> range:
    """The sizes that are searched. An empty input is not among them, unless nothing else is."""
    low = min(max(symbol.lo, 1), symbol.hi)
    return range(low, (symbol.hi if symbol.hi < MAX_DIM else max(_LONGEST, low)) + 1)


def numbers_in(expressions: Iterable[Int]) -> list[int]:
    """The constants of some expressions: behaviour changes at and around them."""
    found = set()
    for x in expressions:
        for part in (x, *x.nested) if isinstance(x, Expr) else ():
            found |= {part.const, *(c for _, c in part.terms)}
            found |= (
                {a for a in part.args if isinstance(a, int)} if isinstance(part, Atom) else set()
            )
        found |= {x} if isinstance(x, int) else set()
    return sorted({abs(number) for number in found})


def candidates(symbol: Symbol, expressions: Sequence[Int]) -> list[int]:
    sizes = span(symbol)
    marks = (*numbers_in(expressions), *(2**power for power in range(25)), 1000, sizes[-1])
    near = {mark + offset for mark in marks for offset in (-1, 0, 1)} | set(sizes[:70])
    return sorted(size for size in near if size in sizes)


def assignments(symbols: Sequence[Symbol], expressions: Sequence[Int]) -> Iterator[dict[str, int]]:
    """Sizes for some dims: all alike, and then one varied while the others stay put."""
    varied = {s: candidates(s, expressions) for s in symbols}
    for size in sorted({size for sizes in varied.values() for size in sizes}) or [0]:
        yield alike(symbols, size)
    for rest in (2, 64) if len(symbols) > 1 else ():
        for symbol, sizes in varied.items():
            yield from (alike(symbols, rest) | {symbol.name: size} for size in sizes)


def alike(symbols: Iterable[Symbol], size: int) -> dict[str, int]:
    return {s.name: min(max(size, span(s)[0]), span(s)[-1]) for s in symbols}
