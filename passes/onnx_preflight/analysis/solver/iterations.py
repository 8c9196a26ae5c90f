"""What a Loop needs in its first and its last iteration. Only an analysis for a report asks.

The body is walked once, so `Gather(table, i)` needs `i + 1` rows for a symbol `i`. If the Loop runs
T times, that is a need for T rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

from onnx_preflight.analysis.facts import Fact, Requirement
from onnx_preflight.analysis.symbolic import (
    Atom,
    Expr,
    Int,
    Symbol,
    ceildiv,
    maximum,
    substitute,
    symbols_of,
)

# By a counter's name: its first value, and what each iteration adds.
Counters = Mapping[str, tuple[Int, Int]]


def counters(
    initial: Sequence[Fact],
    entering: Sequence[Fact],
    leaving: Sequence[Fact],
    is_invariant: Callable[[Int], bool],
) -> dict[str, tuple[Int, Int]]:
    """The state variables that are one integer and grow steadily."""
    found = {}
    for facts in zip(initial, entering, leaving):
        if all(len(fact.elements or ()) == 1 for fact in facts):
            first, before, after = ((fact.elements or ())[0] for fact in facts)
            if isinstance(before, Symbol) and is_invariant(after - before):
                found[before.name] = first, after - before
    return found


def trips_while(condition: Int, known: Counters, is_invariant: Callable[[Int], bool]) -> Int | None:
    """How often a Loop runs that has started, and whose body returns `counter < limit`."""
    # `a < b` is `1 if max(b - a, 0) else 0`.
    if not isinstance(condition, Atom) or condition.op.name != "if" or condition.args[1:] != (1, 0):
        return None
    test = condition.args[0]
    largest = test - test.const
    if not isinstance(largest, Atom) or largest.op.name != "max" or len(largest.args) != 2:
        return None
    room, floor = (side + test.const for side in largest.args)
    first, second, third = (_in_iteration(room, known, index) for index in range(3))
    fall = first - second
    is_steady = isinstance(fall, int) and fall > 0 and second - third == fall
    if floor != 0 or not is_steady or not is_invariant(first):
        return None
    return maximum(ceildiv(first, fall), 0) + 1


def at_both_ends(
    requirements: Sequence[Requirement], known: Counters, trips: Int
) -> Iterator[Requirement]:
    for requirement in requirements:
        if not any(symbol.name in known for symbol in requirement.symbols):
            yield requirement
            continue
        for index in (0, trips - 1):
            found = requirement.substituted(_values(requirement.symbols, known, index))
            if not found.constant_verdict and 0 not in found.guards:
                yield found


def _in_iteration(x: Int, known: Counters, index: int) -> Int:
    result: Int = substitute(x, _values(symbols_of([x]), known, index))
    return result


def _values(symbols: Sequence[Symbol], known: Counters, index: Int) -> dict[Expr, Int]:
    return {s: known[s.name][0] + index * known[s.name][1] for s in symbols if s.name in known}
