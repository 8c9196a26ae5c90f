"""When a node bears out what the names of input dims claim.

Two axes with one name are claimed to be equal, and an axis named `P + T` to be that sum. No runtime
checks this. A claim is believed only where sizes above 1 that break it could not run.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from functools import lru_cache

from onnx_preflight.analysis.facts import Need, Requirement
from onnx_preflight.analysis.symbolic import (
    Atom,
    Expr,
    Int,
    Origin,
    Symbol,
    at_least,
    differ,
    equal,
    exact_quotient,
    substitute,
    symbol,
    symbols_of,
)


@lru_cache(maxsize=4096)  # each analysis of a decoder asks the same about its caches
def forces_equal(need: Need, left: Int, right: Int, dim: Symbol, claimed: Int) -> bool:
    """Whether `left` and `right` only meet the need where `dim == claimed`, for sizes above 1.

    They do if their difference is a multiple of `dim - claimed`, as with `P + T` and `Q + T`.
    `P//2` and `Q//2` do not: they agree at 4 and 5. Nor does a broadcast of `P - 1` and `Q - 1`,
    which runs at 2 and 5.
    """
    raised = _raised(symbols_of((dim, claimed)), 2)
    left, right, gap = (substitute(x, raised) for x in (left, right, dim - claimed))
    if gap == 0:
        return False
    if need is Need.EQUAL and _is_multiple(left - right, gap):
        return True
    # Whatever went into one side of a broadcast must agree with all that went into the other.
    return any(
        at_least(a, 2) and at_least(b, 2) and _is_multiple(a - b, gap)
        for a, b in itertools.product(_broadcast_parts(left), _broadcast_parts(right))
    )


def is_about_empty_inputs(guards: tuple[Int, ...]) -> bool:
    """Whether these guards are zero only where an input is empty."""
    raised = _raised([s for s in symbols_of(guards) if s.origin is Origin.INPUT], 1)
    return all(differ(substitute(guard, raised), 0) for guard in guards)


def renamed(x: Int, names: Mapping[str, str]) -> Int:
    """`x` with other names for some of its symbols."""
    result: Int = substitute(x, _renaming(symbols_of([x]), names))
    return result


def renamed_requirement(requirement: Requirement, names: Mapping[str, str]) -> Requirement | None:
    """The requirement with other names for some symbols. None if it then always holds."""
    sizes = (requirement.left, requirement.right, *requirement.guards)
    renaming = _renaming(symbols_of(sizes), names)
    if not renaming:
        return requirement
    left, right, *guards = (substitute(x, renaming) for x in sizes)
    if equal(left, right) or (requirement.need is Need.AT_LEAST and at_least(left, right)):
        return None
    node, need, operands = requirement.node, requirement.need, requirement.operands
    return Requirement(node, need, left, right, operands, tuple(guards))


def _renaming(symbols: list[Symbol], names: Mapping[str, str]) -> dict[Expr, Int]:
    """Symbols that get one name become one symbol, with a range that covers them all."""
    if not any(s.name in names for s in symbols):
        return {}
    groups: dict[str, list[Symbol]] = {}
    for old in symbols:
        groups.setdefault(names.get(old.name, old.name), []).append(old)
    return {
        old: symbol(name, min(s.lo for s in group), max(s.hi for s in group), old.origin)
        for name, group in groups.items()
        for old in group
    }


def _raised(symbols: list[Symbol], least: int) -> dict[Expr, Int]:
    return {s: symbol(s.name, least, s.hi, s.origin) for s in symbols if s.lo < least < s.hi}


def _is_multiple(x: Int, of: Int) -> bool:
    factor = exact_quotient(x, of)
    return factor is not None and differ(factor, 0)


def _broadcast_parts(x: Int) -> tuple[Int, ...]:
    return x.args if isinstance(x, Atom) and x.op.name == "broadcast" else (x,)
