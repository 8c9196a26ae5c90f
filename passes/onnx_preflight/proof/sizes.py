"""One expression for each size, so that equal sizes make equal keys."""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Iterable

from onnx_preflight.analysis import (
    INTEGER_RANGES,
    Expr,
    Fact,
    Int,
    Symbol,
    equal,
    evaluate,
    substitute,
    symbols_of,
)

_MOST_CANDIDATES = 8  # expressions that agree at the sample sizes, and so may be equal


class CanonicalSizes:
    """The sizes of A, which B's are expressed in too."""

    def __init__(self) -> None:
        self._canonical: dict[Expr, Int] = {}
        self._by_samples: dict[tuple[int, ...], list[Expr]] = defaultdict(list)
        self._aliases: dict[Expr, Int] = {}
        self._seen: set[Symbol] = set()

    def canonical(self, size: Int) -> Int:
        """The first expression met that is provably equal to this one."""
        if not isinstance(size, Expr):
            return size
        if size not in self._canonical:
            self._canonical[size] = self._first_equal(size)
        return self._canonical[size]

    def all_canonical(self, sizes: Iterable[Int]) -> tuple[Int, ...]:
        return tuple(map(self.canonical, sizes))

    def merged(self, fact: Fact) -> Fact:
        """A fact of A's analysis, with the symbols that `identify` merged."""
        if not self._aliases:
            return fact
        return fact.mapped(lambda size: substitute(size, self._aliases))

    def identify(self, fact: Fact, known: Fact) -> None:
        """Note that two facts describe one value, and merge the symbols that are new in `fact`.

        The analysis gives the lengths of two equal NonZero nodes a symbol each. Only a symbol that
        no earlier value has is merged: about an older one, a node in a branch proves nothing.
        """
        if fact.dims is not None and known.dims is not None and len(fact.dims) == len(known.dims):
            for new, old in zip(integers_in(fact), integers_in(known)):
                is_new = isinstance(new, Symbol) and new not in self._seen
                if is_new and self._seen.issuperset(symbols_of([old])):
                    assert isinstance(new, Symbol)
                    self._aliases[new] = old

    def note(self, fact: Fact) -> None:
        """Mark the symbols of a value as no longer new."""
        self._seen |= symbols_in(fact)

    def has_new_symbols(self, fact: Fact) -> bool:
        return not self._seen.issuperset(symbols_in(fact))

    def _first_equal(self, size: Expr) -> Int:
        try:
            samples = tuple(_sample(size, draw) for draw in range(2))
        except (ArithmeticError, ValueError):
            return size
        candidates = self._by_samples[samples]
        if samples[0] == samples[1] and equal(size, samples[0]):
            return samples[0]
        for candidate in candidates[:_MOST_CANDIDATES]:
            if equal(size, candidate):
                return candidate
        candidates.append(size)
        return size


def integers_in(fact: Fact) -> tuple[Int, ...]:
    """A tensor's dims, and then its elements if they are known integers."""
    elements = fact.elements if fact.dtype in INTEGER_RANGES else None
    return (*(fact.dims or ()), *(elements or ()))


def symbols_in(fact: Fact) -> set[Symbol]:
    """The symbols anywhere in a fact, those of a container's members too."""
    sizes = (*(fact.dims or ()), *(fact.elements or ()), fact.length)
    found = {symbol for size in sizes if isinstance(size, Expr) for symbol in size.symbols}
    for member in (*(fact.items or ()), fact.item):
        if member is not None:
            found |= symbols_in(member)
    return found


def _sample(size: Expr, draw: int) -> int:
    def pick(symbol: Symbol) -> int:
        offset = zlib.crc32(f"{draw}{symbol.name!r}".encode()) % 997
        return min(max(symbol.lo, 0) + offset, symbol.hi)

    return int(evaluate(size, {symbol.name: pick(symbol) for symbol in size.symbols}))
