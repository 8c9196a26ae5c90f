"""Choosing sizes at which a requirement is likely to show how it behaves."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Iterator, Mapping, Sequence

from onnx_preflight.analysis import (
    MAX_DIM,
    Atom,
    Expr,
    Int,
    Requirement,
    Symbol,
    evaluate,
    symbols_of,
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


def solve(x: Int, wanted: int) -> dict[str, int] | None:
    """Sizes at which an expression that grows with its dims is `wanted`, if we find some."""
    symbols = symbols_of([x])
    sizes = range(max((span(s)[-1] for s in symbols), default=0) * 64 + 2)

    def at(size: int) -> dict[str, int]:
        return {s.name: min(max(size, s.lo), s.hi) for s in symbols}

    found = at(bisect.bisect_left(sizes, wanted, key=lambda size: evaluate(x, at(size))))
    return found if evaluate(x, found) == wanted else None


def involved(requirement: Requirement) -> list[Symbol]:
    return symbols_of((requirement.left, requirement.right, *requirement.guards))


def completed(
    sizes: Mapping[str, int], earlier: Sequence[Requirement], dims: Mapping[str, Int]
) -> dict[str, int] | None:
    """Sizes for all dims that extend `sizes` and meet the earlier requirements, if we find some."""
    found = dict(sizes)
    for requirement in earlier:
        free = [s for s in involved(requirement) if s.name not in found]
        for choice in _choices(requirement, free, found):
            if requirement.holds(found | choice):
                found |= choice
                break
        else:
            return None
    for name, dim in dims.items():  # one that no requirement has mentioned yet
        found |= alike([s for s in symbols_of([dim]) if s.name not in found], 1)
        found.setdefault(name, evaluate(dim, found))
    return {name: found[name] for name in dims}


def _choices(
    requirement: Requirement, free: Sequence[Symbol], known: Mapping[str, int]
) -> Iterator[dict[str, int]]:
    sides = (requirement.left, requirement.right)
    yield alike(free, 1)
    for side, other in (sides, sides[::-1]) if free else ():
        if all(s in free for s in symbols_of([side])):
            start = alike(free, 1)
            yield start | (solve(side, evaluate(other, {**known, **start})) or {})
    yield from assignments(free, sides) if free else ()
