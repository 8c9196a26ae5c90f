"""The symbols of one analysis, and what a successful run implies about them."""

from __future__ import annotations

import bisect
import copy
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple, TypeVar

from onnx_preflight.analysis.call import Context
from onnx_preflight.analysis.facts import MAX_DIM, Element, Fact, Need, Requirement
from onnx_preflight.analysis.symbolic import (
    Atom,
    Expr,
    Int,
    Origin,
    Symbol,
    Unknown,
    at_least,
    differ,
    evaluate,
    lower,
    maximum,
    opaque,
    polynomial,
    product,
    samples,
    substitute,
    symbol,
    symbols_of,
    upper,
)
from onnx_preflight.dims import INT32_MAX, DimRange

MAX_EXPRESSION = 96  # symbols and operators in one expression
_MAX_MAGNITUDE = 2**320
_RECENT_SHAPES = 64
_Key = TypeVar("_Key")
_Held = TypeVar("_Held")
_Relation = tuple[Need, Int, Int, tuple[Int, ...]]  # the last are its guards


class Savepoint(NamedTuple):
    """How much was known at some time, in entries of each table."""

    symbols: int
    replacements: int
    lengths: int


class Knowledge(Context):
    """Hands out symbols, and narrows or replaces them as requirements come in.

    A scope is a subgraph that may run never or many times. What it implies about outer symbols
    need not hold outside, so a symbol is only narrowed in the scope that made it.
    """

    def __init__(self, ranges: Mapping[str, DimRange], *, for_report: bool = False) -> None:
        self._ranges, self.for_report = ranges, for_report
        self._order: dict[str, int] = {}  # every name given out, by age
        self._repeats: Counter[str] = Counter()
        self._scope_start = 0
        self._known: dict[Expr, Int] = {}  # each replaced symbol, with what stands for it
        self._named: dict[Int, Int] = {}  # expressions that were given a symbol as a length
        self._shapes: dict[tuple[Int, ...], None] = {}  # of tensors that exist, by age
        self._widths: dict[Int | None, int] = {}  # for an input dim, the static dims' product
        self._shortcuts: dict[Expr, Int] = {}  # where a chain of replacements last ended
        self._refreshed: dict[Fact, Fact] = {}
        self._guarded: dict[_Relation, Requirement] = {}  # not learned yet, as a guard may be 0
        self._has_excluded_zero = False  # since `_guarded` was last searched

    def fork(self) -> Knowledge:
        """A copy that learns and hands out symbols without changing this one."""
        twin = copy.copy(self)
        twin._order, twin._repeats = self._order.copy(), self._repeats.copy()
        twin._known, twin._named = self._known.copy(), self._named.copy()
        twin._shapes, twin._refreshed = self._shapes.copy(), {}
        twin._shortcuts, twin._guarded = self._shortcuts.copy(), self._guarded.copy()
        return twin

    def input_dim(self, name: str, lo: int, hi: int) -> Int:
        self._order[name] = len(self._order)
        return symbol(name, min(lo, hi), hi, Origin.INPUT)

    def fresh(self, name: str, lo: int, hi: int, origin: Origin) -> Int:
        stem = name
        while name in self._order:
            self._repeats[stem] += 1
            name = f"{stem}#{self._repeats[stem] + 1}"
        self._order[name] = len(self._order)
        wanted = self._ranges.get(name)
        if wanted is not None and origin is not Origin.VALUE:
            lo = min(max(lo, wanted.low), hi)
            hi = min(hi, MAX_DIM if wanted.high is None else wanted.high)
        return symbol(name, min(lo, hi), hi, origin)

    def length(self, dim: Int | None, name: str) -> Int:
        """`dim` as a length: one named symbol if it is unknown, is data, or is too large."""
        if isinstance(dim, int) and 0 <= dim <= 2**63:
            return dim
        if not isinstance(dim, Expr):
            return self.fresh(name, 0, MAX_DIM, Origin.LENGTH)
        from_values = any(s.origin is Origin.VALUE for s in dim.symbols)
        if not from_values and not too_large(dim):
            return dim
        if not from_values and isinstance(small := self.shrunk(dim), Expr):
            return small
        key = maximum(dim, 0) if from_values else dim
        if key not in self._named:
            lo, hi = (min(max(bound, 0), MAX_DIM) for bound in (lower(dim), upper(dim)))
            by_inputs = all(s.origin in (Origin.INPUT, Origin.CAPPED) for s in dim.symbols)
            self._named[key] = self.fresh(
                name, lo, hi, Origin.CAPPED if by_inputs else Origin.LENGTH
            )
        return self.current(self._named[key])

    def shrunk(self, x: Element) -> Element | None:
        """`x` unless it is too large. A report then keeps it as a function of the input dims."""
        if not isinstance(x, Expr) or not too_large(x):
            return x
        by_inputs = self.for_report and all(s.origin is Origin.INPUT for s in x.symbols)
        if not by_inputs or max(-x.lo, x.hi, x.widest) > _MAX_MAGNITUDE:
            return None
        small = _where_not_empty(x)
        if isinstance(small, Expr) and too_large(small):
            return opaque(small)
        return small

    def current(self, x: Int) -> Int:
        """`x` with its symbols narrowed or replaced, as the requirements so far allow."""
        while isinstance(x, Expr) and not self._known.keys().isdisjoint(x.symbols):
            if x in self._known:
                x = self._latest(x)
            else:
                x = substitute(x, {s: self._latest(s) for s in x.symbols if s in self._known})
        return x

    def _latest(self, x: Int) -> Int:
        """The end of a chain of replacements. `x[:, 0]`, `x[:, 1]` and so on each add a link."""
        chain = []
        while isinstance(x, Expr) and x in self._known:
            chain.append(x)
            x = self._shortcuts.get(x, self._known[x])
        self._shortcuts.update(dict.fromkeys(chain, x))
        return x

    def refresh(self, fact: Fact) -> Fact:
        """`fact` with its symbols narrowed or replaced. Its new shape is noted for `fits`."""
        if not self._known:
            return fact
        found = self._refreshed.get(fact)
        if found is None:
            found = self.read(fact)
            self.saw_shape(found.dims or ())
        return found

    def read(self, fact: Fact) -> Fact:
        """Like `refresh`, but it notes no shape, so a reader cannot affect a later `fork`."""
        if not self._known:
            return fact
        found = self._refreshed.get(fact)
        if found is None:
            found = self._refreshed[fact] = fact.mapped(self.current)
        return found

    @contextmanager
    def scope(self) -> Iterator[None]:
        outer, shapes, named = self._scope_start, len(self._shapes), len(self._named)
        outer_guarded = self._guarded
        self._scope_start, self._guarded = len(self._order), {}
        try:
            yield
        finally:
            self._scope_start, self._guarded = outer, outer_guarded
            _truncate(self._shapes, shapes)
            _truncate(self._named, named)  # those symbols may have been narrowed in here

    def without_symbols_since(self, fact: Fact, since: int) -> Fact:
        """`fact` without what depends on symbols made after `mark().symbols` was `since`."""

        def outer(x: Int) -> Int | None:
            local = isinstance(x, Expr) and any(self._order[s.name] >= since for s in x.symbols)
            return None if local else x

        return self.refresh(fact).mapped(outer)

    def mark(self) -> Savepoint:
        return Savepoint(len(self._order), len(self._known), len(self._named))

    def rewind(self, mark: Savepoint) -> None:
        """Forget an attempt, so that the next one gets the same names."""
        _truncate(self._order, mark.symbols)
        if len(self._known) > mark.replacements:
            self._shortcuts.clear()
        _truncate(self._known, mark.replacements)
        _truncate(self._named, mark.lengths)
        self._refreshed.clear()

    def saw_shape(self, dims: tuple[Int | None, ...]) -> None:
        symbolic = tuple(dim for dim in dims if isinstance(dim, Expr))
        if 2 <= len(symbolic) <= 5:
            self._shapes[symbolic] = None

    def saw_input(self, dims: tuple[Int | None, ...]) -> None:
        width = math.prod(dim for dim in dims if isinstance(dim, int) and dim)
        for dim in dims:
            self._widths[dim] = max(width, self._widths.get(dim, 1))

    def fits(self, x: Int, lo: int, hi: int) -> bool:
        """Whether `x` stays in a range. Products of one tensor's dims are at most MAX_DIM.

        B and N may each reach 2**40, so intervals cannot show that B*N fits in int64. But if a
        tensor of shape [B, N] exists, it does. Likewise B fits in int32 if an input is [B, 2048].

        For a report, what fits in 32 or 64 bits at ordinary sizes is taken to fit at all sizes.
        """
        if super().fits(x, lo, hi):
            return True
        if (
            self.for_report
            and hi >= INT32_MAX
            and all(lo <= usual <= hi for usual in samples(x)[1:2])
        ):
            return bool(samples(x))
        if isinstance(x, Expr) and x in self._widths:
            return lo <= 0 and MAX_DIM // self._widths[x] <= hi
        if not isinstance(x, Expr) or len(x.terms[0][0]) < 2:
            return False
        recent = itertools.islice(reversed(self._shapes), _RECENT_SHAPES)
        counts = frozenset().union(*map(_partial_counts, recent))

        def reach(part: Int) -> int:
            weight, bare = _primitive(part)
            return weight * MAX_DIM if bare in counts else max(-lower(part), upper(part))

        by_terms = sum(reach(polynomial([term])) for term in x.terms) + abs(x.const)
        return min(reach(x), by_terms) <= hi and (lo < 0 or at_least(x, 0))

    def learn(self, requirement: Requirement, only_if: tuple[Int, ...] = ()) -> None:
        """Take a requirement as met, once no size in `only_if` can be zero.

        A Reshape of [B*T, 8] to [B, T, 8] shows nothing about T until a later node refuses B = 0.
        """
        if only_if:
            relation = requirement.need, requirement.left, requirement.right, only_if
            self._guarded[relation] = requirement
            return
        self._learn(requirement)
        while self._has_excluded_zero:
            self._has_excluded_zero = False
            for relation in list(self._guarded):
                if all(differ(self.current(size), 0) for size in relation[-1]):
                    self._learn(self._guarded.pop(relation))

    def _learn(self, requirement: Requirement) -> None:
        a, b = self.current(requirement.left), self.current(requirement.right)
        if requirement.need is Need.AT_LEAST:
            self._learn_nonnegative(a - b)
        elif requirement.need is Need.EQUAL and not self._equate(a, b):
            self._learn_nonnegative(a - b)
            self._learn_nonnegative(self.current(b - a))
            for side, other in ((a, b), (b, a)):
                if at_least(other, 1):
                    self._learn_nonnegative(self.current(side) - 1)
        elif requirement.need is Need.BROADCAST and (only := self._sole_symbol(a - b)):
            # N against 4 allows 1 and 4, which is no range. All we take is that N is not 0.
            if all(s is only for s in symbols_of((a, b))):
                least = {only.name: only.lo}
                if not requirement.met_by(evaluate(a, least), evaluate(b, least)):
                    self._narrow(only, only.lo + 1, only.hi)

    def _equate(self, a: Int, b: Int) -> bool:
        """Replace a symbol, if that makes two sizes equal. `P + T` and `Q + T` make Q into P."""
        if self._unify(a, b) or self._unify(b, a):
            return True
        gap = a - b
        if not isinstance(gap, Expr) or gap.const or len(gap.symbols) != 2:
            return False
        p, q = gap.symbols
        is_difference = len(gap.terms) == 2 and (p - q) * gap.terms[0][1] in (gap, -gap)
        return is_difference and (self._unify(p, q) or self._unify(q, p))

    def _unify(self, a: Int, b: Int) -> bool:
        """Replace the symbol `a` by `b`. `b` must be of older symbols, which rules out cycles."""
        if not isinstance(a, Symbol) or self._order[a.name] < self._scope_start:
            return False
        if not self._can_replace(a, b):
            return False
        self._set(a, b)
        self._learn_nonnegative(b - a.lo)
        return True

    def _can_replace(self, a: Symbol, b: Int) -> bool:
        others = b.symbols if isinstance(b, Expr) else ()
        if any(
            self._order[s.name] >= self._order[a.name] or s.origin is Origin.VALUE for s in others
        ):
            return False
        return upper(b) >= a.lo and lower(b) <= a.hi

    def _learn_nonnegative(self, x: Int) -> None:
        if not isinstance(x, Expr) or at_least(x, 0):
            return
        factors, weight = x.terms[0]
        is_positive = len(x.terms) == 1 and x.const < 0 < weight
        if is_positive and (parts := _nonzero_parts(factors)):
            for part in parts:
                if at_least(part, 0):
                    self._learn_nonnegative(self.current(part) - 1)
        elif only := self._sole_symbol(x):
            lo = _first_allowed(x, only, only.lo, only.hi)
            hi = _first_allowed(x, only, only.hi, only.lo)
            if lo <= hi and (lo, hi) != (only.lo, only.hi):
                self._narrow(only, lo, hi)

    def _sole_symbol(self, x: Int) -> Symbol | None:
        if not isinstance(x, Expr) or len(x.symbols) != 1:
            return None
        (only,) = x.symbols
        return only if self._order[only.name] >= self._scope_start else None

    def _narrow(self, old: Symbol, lo: int, hi: int) -> None:
        self._set(old, symbol(old.name, lo, hi, old.origin))

    def _set(self, old: Symbol, new: Int) -> None:
        if old in self._known:
            self._shortcuts.clear()
        self._known[old] = new
        self._has_excluded_zero |= old.lo <= 0 and at_least(new, 1)
        self._refreshed.clear()


def _nonzero_parts(factors: Sequence[Expr]) -> Sequence[Int]:
    """The parts that cannot be zero if the product of these factors is not."""
    first, *others = factors
    if others:
        return factors
    if isinstance(first, Atom) and first.op.name == "broadcast":  # a 0 broadcasts only to 0
        return first.args
    if isinstance(first, Atom) and first.op.name == "floordiv" and len(first.symbols) > 1:
        return first.args
    return ()


def _where_not_empty(x: Expr) -> Element:
    """`x` as it is for inputs that are not empty. The cases for those are often most of it."""
    filled: dict[Expr, Int] = {s: symbol(s.name, 1, s.hi, s.origin) for s in x.symbols if s.lo == 0}
    back = {new: old for old, new in filled.items() if isinstance(new, Expr)}
    try:
        found: Element = substitute(substitute(x, filled), back)
    except Unknown:
        return x
    return found


def too_large(x: Expr) -> bool:
    return x.size > MAX_EXPRESSION or max(-x.lo, x.hi, x.widest) > _MAX_MAGNITUDE


def _first_allowed(x: Expr, only: Symbol, start: int, stop: int) -> int:
    """The first size from `start` toward `stop` at which `x >= 0` is not proven false."""

    def allowed(size: int) -> bool:
        return bool(evaluate(x, {only.name: size}) >= 0)

    if allowed(start):
        return start
    sign = 1 if stop > start else -1
    bad, step = start, 1  # double the step until a size is allowed, and then bisect
    while not allowed(good := start + sign * min(step, abs(stop - start))):
        if good == stop:
            return start
        bad, step = good, step * 2
    between = range(bad + sign, good, sign)
    bad += sign * bisect.bisect_left(between, True, key=allowed)
    good = bad + sign
    # The search assumed that `x` is monotone; only a proof may exclude the sizes that it skipped.
    skipped = symbol(only.name, min(start, bad), max(start, bad), only.origin)
    return good if at_least(-1, substitute(x, {only: skipped})) else start


def _primitive(x: Int) -> tuple[int, Int]:
    """`abs(x)` as a number times a polynomial without a common factor."""
    if not isinstance(x, Expr):
        return abs(x), 1
    weight = math.gcd(x.const, *(c for _, c in x.terms))
    return weight, x // (weight if x.terms[0][1] > 0 else -weight)


@lru_cache(maxsize=1024)
def _partial_counts(dims: tuple[Int, ...]) -> frozenset[Int]:
    groups = (g for n in range(2, len(dims) + 1) for g in itertools.combinations(dims, n))
    return frozenset(_primitive(product(group))[1] for group in groups)


def _truncate(table: dict[_Key, _Held], size: int) -> None:
    while len(table) > size:
        table.popitem()
