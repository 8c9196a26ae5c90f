"""The sizes that a model accepts, in words."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence

from onnx_preflight.analysis import Need, Requirement, Symbol, evaluate, substitute, symbols_of
from onnx_preflight.checks import trial_sizes

_PHRASES = {
    Need.EQUAL: "{} must equal {}",
    Need.BROADCAST: "{} must equal {}, unless one of them is 1",
    Need.AT_LEAST: "{} must be at least {}",
    Need.MULTIPLE: "{} must be a multiple of {}",
}
_USUAL_STEPS = frozenset({*range(2, 65), 128, 256, 512, 1024, 2048, 4096})


def literally(requirement: Requirement) -> str:
    return _PHRASES[requirement.need].format(requirement.left, requirement.right)


def about_dims(requirement: Requirement) -> str | None:
    """The requirement as a statement about bare dims, where it is one."""
    if requirement.need is Need.AT_LEAST:
        return _least_size(requirement)
    if requirement.need in (Need.EQUAL, Need.BROADCAST):
        return _equal_dims(requirement)
    return None


def working_sizes(
    symbol: Symbol, works: Callable[[int], bool], failing: Requirement, every: Sequence[Requirement]
) -> str | None:
    """A limit or a step that describes the sizes of one dim that work, as far as samples show.

    Args:
        failing: The requirement to get past, whose constants may be the step.
        every: All requirements on this dim, whose constants may be near the limit.
    """
    span = trial_sizes.span(symbol)
    tried = trial_sizes.candidates(symbol, [side for r in every for side in (r.left, r.right)])
    good = [size for size in tried if works(size)]
    if 0 < len(good) < len(tried) and good == tried[: len(good)]:
        first_failing = bisect.bisect_left(span, True, key=lambda size: not works(size))
        return f"{symbol} works up to {span[first_failing - 1]:,}"
    for step in sorted(_USUAL_STEPS | trial_sizes.constants_in((failing.left, failing.right))):
        if step > 1 and (multiples := _some_multiples(step, span)) and all(map(works, multiples)):
            return f"for {symbol}, multiples of {step:,} work"
    return None


def _some_multiples(step: int, span: range) -> list[int]:
    """The first 64 within the span, and a distant one."""
    multiples = range(span.start + -span.start % step, span.stop, step)
    return [*multiples[:64], *multiples[1001:1002]]


def _least_size(requirement: Requirement) -> str | None:
    """`N // 160 >= 3` is "N must be at least 480"."""
    symbols = symbols_of((requirement.left, requirement.right))
    if len(symbols) != 1:
        return None
    (symbol,) = symbols
    sizes = range(symbol.lo, trial_sizes.span(symbol).stop)
    slack = requirement.left - requirement.right
    index = bisect.bisect_left(sizes, True, key=lambda n: evaluate(slack, {symbol.name: n}) >= 0)
    return f"{symbol} must be at least {sizes[index]:,}" if 0 < index < len(sizes) else None


def _equal_dims(requirement: Requirement) -> str | None:
    """`N // 2 == K // 2`, the same expression of two dims, is "N must equal K"."""
    left, right = symbols_of([requirement.left]), symbols_of([requirement.right])
    if len(left) != 1 or len(right) != 1 or left == right or isinstance(requirement.left, Symbol):
        return None
    if substitute(requirement.right, {right[0]: left[0]}) != requirement.left:
        return None
    return f"{left[0]} must equal {right[0]}"
