"""Expressions that are too large to reason with, kept as functions that can still be evaluated."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from onnx_preflight.analysis.symbolic.expr import Atom, Expr, Op, atom, evaluate, symbols_of

_MAX_DEPTH = 16  # of such functions inside each other, since `evaluate` recurses
_MAX_ARGUMENTS = 6


@dataclass(frozen=True, eq=False)
class _Function(Op):
    depth: int = 1


@lru_cache(maxsize=1024)
def opaque(x: Expr) -> Atom | None:
    """An atom that equals `x` and has its symbols as arguments. None if that would be too deep."""
    depth, symbols = 1 + opaque_depth(x), symbols_of([x])
    if depth > _MAX_DEPTH or len(symbols) > _MAX_ARGUMENTS:
        return None
    names = [symbol.name for symbol in symbols]

    @lru_cache(maxsize=4096)
    def compute(*sizes: int) -> Any:
        return evaluate(x, dict(zip(names, sizes)))

    def build(*args: Any) -> Any:
        is_symbolic = any(isinstance(arg, Expr) for arg in args)
        return atom(op, args, x.lo, x.hi) if is_symbolic else compute(*args)

    op: Op = _Function("size", compute, build, depth=depth)
    return atom(op, tuple(symbols), x.lo, x.hi)


def opaque_depth(x: Any) -> int:
    """How deep such atoms are nested in `x`. It is 0 if `x` has none, and so can be printed."""
    parts = (x, *x.nested) if isinstance(x, Expr) else ()
    ops = (part.op for part in parts if isinstance(part, Atom))
    return max((op.depth for op in ops if isinstance(op, _Function)), default=0)
