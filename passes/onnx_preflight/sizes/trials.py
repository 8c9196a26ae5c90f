"""The sizes worth trying: small ones, and those around round numbers and a model's constants."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence

from onnx_preflight.analysis import MAX_DIM, Analysis, Atom, Expr, Int, Symbol, lower, upper

_LARGEST_UNBOUNDED = 2**24  # where the search ends for a dim with no upper bound
_CONSECUTIVE = 70  # the smallest sizes are all tried, to see every remainder of a stride up to 64
_ROUND_SIZES = (*(2**power for power in range(25)), 1000)
_MAX_VARIED = 8  # dims of one requirement
BACKGROUND_SIZES = (2, 64)  # for the other dims while one varies; not 1, which broadcasts


def searched_range(symbol: Symbol) -> range:
    """The sizes that are searched. 0 is left out, unless it is the only one allowed."""
    low = min(max(symbol.lo, 1), symbol.hi)
    return range(low, (symbol.hi if symbol.hi < MAX_DIM else max(_LARGEST_UNBOUNDED, low)) + 1)


def input_ranges(facts: Analysis, least: int) -> dict[str, range]:
    """The sizes that each input dim can take, from `least` up where it can get that large."""
    return {
        name: range(min(max(lower(dim), least), upper(dim)), upper(dim) + 1)
        for name, dim in facts.input_dims.items()
    }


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
    centres = (*constants_in(expressions), *_ROUND_SIZES, sizes[-1])
    around = {centre + offset for centre in centres for offset in (-1, 0, 1)}
    return sorted({size for size in around if size in sizes}.union(sizes[:_CONSECUTIVE]))


def trial_assignments(
    symbols: Sequence[Symbol], expressions: Sequence[Int]
) -> Iterator[dict[str, int]]:
    """Sizes for some dims: first all equal, and then one varied while the others are fixed."""
    if not symbols:
        yield {}
    varied = {symbol: trial_sizes(symbol, expressions) for symbol in dims_to_vary(symbols)}
    for size in sorted({size for sizes in varied.values() for size in sizes}):
        yield all_near(symbols, size)
    if len(symbols) > 1:
        for others in BACKGROUND_SIZES:
            background = all_near(symbols, others)
            for symbol, sizes in varied.items():
                yield from (background | {symbol.name: size} for size in sizes)


def scattered(ranges: Mapping[str, range], count: int) -> Iterator[dict[str, int]]:
    """The two ends of the ranges, and then other sizes in no order: all, or about `count`.

    They are drawn so that small sizes are as likely as large ones.
    """
    yield from ({name: sizes[end] for name, sizes in ranges.items()} for end in (0, -1))
    draws = random.Random(0)
    if math.prod(map(len, ranges.values())) <= count:
        every = list(itertools.product(*ranges.values()))
        yield from (dict(zip(ranges, sizes)) for sizes in draws.sample(every, len(every)))
        return
    for _ in range(count):
        yield {n: sizes[int((len(sizes) + 1) ** draws.random()) - 1] for n, sizes in ranges.items()}


def dims_to_vary(symbols: Sequence[Symbol]) -> Sequence[Symbol]:
    """At most `_MAX_VARIED` of the dims, evenly spaced."""
    return symbols[:: len(symbols) // (_MAX_VARIED + 1) + 1]


def all_near(symbols: Iterable[Symbol], size: int) -> dict[str, int]:
    """Each dim as near to one size as its range allows."""
    ranges = {symbol.name: searched_range(symbol) for symbol in symbols}
    return {name: min(max(size, sizes[0]), sizes[-1]) for name, sizes in ranges.items()}
