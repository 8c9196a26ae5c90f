"""The sizes at which one expression passes another, or a constant."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from onnx_preflight.analysis import Atom, Expr, Symbol, evaluate, symbols_of
from onnx_preflight.sizes.bisection import first_where
from onnx_preflight.sizes.trials import all_near, dims_to_vary

_LONGEST = 2**28


def sizes_across(pairs: Iterable[tuple[Any, Any]], least: int = 1) -> list[tuple[Symbol, int]]:
    """For each pair: a dim's last size before they cross, if `least` or more, the next, and double.

    The double is for a constant that is a divisor, such as the length of a chunk.
    """
    found = filter(None, (_crossing(*pair) for pair in pairs))
    far = ((dim, last) for dim, last in found if last >= least)
    return list(dict.fromkeys((dim, n) for dim, last in far for n in (last, last + 1, 2 * last)))


def inner_pairs(expressions: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    """What some expressions compare within themselves: `min(N, 512)` holds N against 512."""
    for x in expressions:
        parts = (x, *x.nested) if isinstance(x, Expr) else ()
        for part in parts:
            if isinstance(part, Atom):
                yield from itertools.pairwise(part.args)
        if parts:
            yield x, 0


@lru_cache(maxsize=4096)
def _crossing(a: Any, b: Any) -> tuple[Symbol, int] | None:
    """One dim that makes them cross is enough. The others stay at 1."""
    dims = symbols_of([a, b])
    for dim in reversed(dims_to_vary(dims)):
        if (last := _last_before_crossing(a, b, dim, all_near(dims, 1))) is not None:
            return dim, last
    return None


def _last_before_crossing(a: Any, b: Any, dim: Symbol, resting: dict[str, int]) -> int | None:
    def order(size: int) -> Any:
        sizes = resting | {dim.name: size}
        return evaluate(a, sizes) - evaluate(b, sizes)

    try:
        at_end = order(_LONGEST)
        if at_end == 0 or order(1) * at_end > 0:
            return None
        # Most constants are small, and each step of the search evaluates both expressions.
        end = next(n for n in (2**4, 2**12, _LONGEST) if order(n) * at_end > 0)
        return (first_where(range(1, end), lambda n: order(n) * at_end > 0) or end) - 1
    except ArithmeticError:
        return None
