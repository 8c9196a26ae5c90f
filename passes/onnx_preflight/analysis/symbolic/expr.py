"""Integer expressions: polynomials over symbols and atoms such as `min` and `//`.

Expressions are immutable and interned, so equal ones are the same object. A constant is always a
plain `int`. `lo` and `hi` are bounds from interval arithmetic; `bounds.py` proves tighter ones.
"""

from __future__ import annotations

import enum
import math
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, TypeVar, Union

Int = Union[int, "Expr"]
Monomial = tuple["Expr", ...]  # symbols and atoms that are multiplied
Terms = tuple[tuple[Monomial, int], ...]  # each monomial with its coefficient

_E = TypeVar("_E", bound="Expr")

_MAX_TERMS = 32  # a longer product stays unexpanded
_interned: weakref.WeakValueDictionary[tuple[object, ...], Any] = weakref.WeakValueDictionary()
_interning = threading.Lock()
# Operators that need proofs to simplify. `arithmetic.py`, which has those, enters them here.
OPERATORS: dict[str, Callable[[Int, Int], Int]] = {}


class Expr:
    """An integer that depends on sizes: the sum of `const` and of `terms`."""

    terms: Terms
    const: int = 0
    lo: int
    hi: int
    size: int = 1  # the number of symbols and operators
    widest: int = 0  # the largest coefficient or constant inside, without its sign
    symbols: frozenset[Symbol]
    sampled: tuple[int, ...] | None = None  # kept by `samples`

    def __add__(self, other: Int) -> Int:
        return _add(self, other)

    __radd__ = __add__

    def __sub__(self, other: Int) -> Int:
        return _subtract(self, other)

    def __rsub__(self, other: int) -> Int:
        return -self + other

    def __neg__(self) -> Int:
        return _multiply(self, -1)

    def __mul__(self, other: Int) -> Int:
        return _multiply(self, other)

    __rmul__ = __mul__

    def __floordiv__(self, other: Int) -> Int:
        return OPERATORS["//"](self, other)

    def __rfloordiv__(self, other: int) -> Int:
        return OPERATORS["//"](other, self)

    def __mod__(self, other: Int) -> Int:
        return self - other * (self // other)

    def __rmod__(self, other: int) -> Int:
        return other - self * (other // self)

    def __repr__(self) -> str:
        return self.text

    @cached_property
    def nested(self) -> frozenset[Expr]:
        """The atoms and symbols inside this one."""
        parts = self._parts()
        return frozenset(parts).union(*(part.nested for part in parts))

    def _parts(self) -> list[Expr]:
        return []

    @cached_property
    def text(self) -> str:
        return self._show()

    def _show(self) -> str:
        raise NotImplementedError


class Origin(enum.Enum):
    """Why a symbol is unknown."""

    INPUT = "an input dim"
    LENGTH = "a length that depends on data"
    VALUE = "an element of a tensor"
    CAPPED = "an expression that grew too large"


class Symbol(Expr):
    """An unknown integer from `lo` to `hi`."""

    name: str
    origin: Origin

    def _show(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Op:
    """What an atom does: on numbers, on expressions, and in print."""

    name: str
    compute: Callable[..., Any]
    build: Callable[..., Any]
    template: str | None = None


class Atom(Expr):
    """An operation that a polynomial cannot express. Those in `reals` take and give floats."""

    op: Op
    args: tuple[Any, ...]

    def _parts(self) -> list[Expr]:
        return [arg for arg in self.args if isinstance(arg, Expr)]

    def _show(self) -> str:
        if self.op.template:
            return self.op.template.format(*map(_operand, self.args))
        return f"{self.op.name}({', '.join(map(_inner, self.args))})"


class Sum(Expr):
    """A polynomial that is more than a single symbol or atom."""

    def _parts(self) -> list[Expr]:
        return [factor for monomial, _ in self.terms for factor in monomial]

    def _show(self) -> str:
        (first, coefficient), *others = self.terms
        if not others and coefficient == len(first) == 1 and is_extremum(first[0]):
            assert isinstance(first[0], Atom)  # `max(N - 1, 0)` reads better than `max(N, 1) - 1`
            args = (_inner(arg + self.const) for arg in first[0].args)
            return f"{first[0].op.name}({', '.join(args)})"
        parts = [(c, _product(m, abs(c), c < 0)) for m, c in self.terms]
        parts += [(self.const, str(abs(self.const)))] if self.const else []
        parts.sort(key=lambda part: part[0] < 0)
        text = "".join(f" {'-' if c < 0 else '+'} {part}" for c, part in parts)
        return text[3:] if parts[0][0] > 0 else f"-{text[3:]}"


def symbol(name: str, lo: int, hi: int, origin: Origin) -> Int:
    if lo == hi:
        return lo
    key = (name, lo, hi, origin)
    made: Symbol | None = _interned.get(key)
    if made is None:
        made = Symbol()
        made.name, made.lo, made.hi, made.origin = key
        made.terms, made.symbols = (((made,), 1),), frozenset((made,))
        made = _intern(key, made)
    return made


def atom(op: Op, args: tuple[Any, ...], lo: Any, hi: Any) -> Atom:
    """An application of `op`, taken as it is. `op.build` is the one that simplifies."""
    made: Atom | None = _interned.get((op, args))
    if made is None:
        made = Atom()
        made.op, made.args, made.lo, made.hi, made.terms = op, args, lo, hi, (((made,), 1),)
        parts = [arg for arg in args if isinstance(arg, Expr)]
        _summarize(made, parts, [arg for arg in args if not isinstance(arg, Expr)])
        made = _intern((op, args), made)
    return made


def polynomial(terms: Iterable[tuple[Monomial, int]], const: int = 0) -> Int:
    """The canonical sum of terms. The empty monomial counts as 1."""
    merged: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        merged[monomial] = merged.get(monomial, 0) + coefficient
    const += merged.pop((), 0)
    kept = [term for term in merged.items() if term[1]]
    if len(kept) > 1:
        kept.sort(key=lambda term: (-len(term[0]), [factor.text for factor in term[0]]))
    return _sum_of(tuple(kept), const)


def _sum_of(terms: Terms, const: int) -> Int:
    """The sum of terms that are merged and in order already."""
    if not terms:
        return const
    if const == 0 and len(terms) == terms[0][1] == len(terms[0][0]) == 1:
        return terms[0][0][0]
    key = (terms, const)
    made: Sum | None = _interned.get(key)
    if made is None:
        made = Sum()
        made.terms, made.const = key
        made.lo = made.hi = const
        for monomial, coefficient in terms:
            lo, hi = _product_range(monomial, coefficient)
            made.lo, made.hi = made.lo + lo, made.hi + hi
        factors = [factor for monomial, _ in terms for factor in monomial]
        _summarize(made, factors, [const, *[coefficient for _, coefficient in terms]])
        made = _intern(key, made)
    return made


def _intern(key: tuple[object, ...], new: _E) -> _E:
    """The new expression, unless another thread has made an equal one meanwhile."""
    with _interning:
        first: _E = _interned.setdefault(key, new)
    return first


def all_terms(x: Int) -> Terms:
    """The terms of `x`, with its constant last, as the empty monomial."""
    terms, const = (x.terms, x.const) if isinstance(x, Expr) else ((), x)
    # Not `if const`: None, from a missing attribute, must raise and not count as zero.
    return terms if const == 0 else (*terms, ((), const))


def interval(x: Int) -> tuple[int, int]:
    return (x.lo, x.hi) if isinstance(x, Expr) else (x, x)


def complexity(x: Int) -> int:
    """The number of symbols and operators in `x`."""
    return x.size if isinstance(x, Expr) else 0


def is_extremum(x: Int) -> bool:
    return isinstance(x, Atom) and x.op.name in ("min", "max")


def symbols_of(values: Iterable[object]) -> list[Symbol]:
    """The symbols in some expressions, by name."""
    found = {s for x in values if isinstance(x, Expr) for s in x.symbols}
    return sorted(found, key=lambda s: s.name)


def evaluate(x: Any, sizes: Mapping[str, int]) -> Any:
    """The number that `x` is at these sizes. A symbol without a size raises KeyError."""
    if isinstance(x, Symbol):
        return sizes[x.name]
    if isinstance(x, Atom):
        return x.op.compute(*[evaluate(arg, sizes) for arg in x.args])
    if isinstance(x, Sum):
        total = x.const
        for monomial, term in x.terms:  # generators would take twice as long
            for factor in monomial:
                term *= evaluate(factor, sizes)
            total += term
        return total
    return x


def samples(x: Int) -> tuple[int, ...]:
    """`x` with all symbols at their least, a typical, and their greatest value. () if undefined."""
    if not isinstance(x, Expr):
        return x, x, x
    if x.sampled is None:
        found = _sample(x)
        x.sampled = found if found and x.lo <= min(found) and max(found) <= x.hi else ()
    return x.sampled


def _sample(x: Expr) -> tuple[int, ...]:
    if isinstance(x, Symbol):
        ordinary = 64 + zlib.crc32(x.name.encode(errors="replace")) % 1024
        return x.lo, min(max(x.lo, 0) + ordinary, x.hi), x.hi
    try:
        if isinstance(x, Atom):
            return tuple(x.op.compute(*args) for args in zip(*map(samples, x.args)))
        least = usual = most = x.const
        for monomial, coefficient in x.terms:
            a = b = c = coefficient
            for factor in monomial:
                at_least, at_usual, at_most = samples(factor)
                a, b, c = a * at_least, b * at_usual, c * at_most
            least, usual, most = least + a, usual + b, most + c
        return least, usual, most
    except (ArithmeticError, ValueError):
        return ()


def substitute(x: Any, values: Mapping[Any, Int]) -> Any:
    """`x` with some symbols or atoms replaced, simplified anew."""
    if not isinstance(x, Expr):
        return x
    if x in values:
        return values[x]
    if not any(inner in values for inner in x.nested):
        return x
    if isinstance(x, Atom):
        return x.op.build(*[substitute(arg, values) for arg in x.args])
    return sum(
        (math.prod([substitute(f, values) for f in m], start=c) for m, c in x.terms), x.const
    )


@lru_cache(maxsize=4096)
def _add(a: Expr, b: Int) -> Int:
    if type(b) is int:
        return _sum_of(a.terms, a.const + b)
    return polynomial((*a.terms, *all_terms(b)), a.const)


@lru_cache(maxsize=4096)
def _subtract(a: Expr, b: Int) -> Int:
    if not isinstance(b, Expr):
        return _add(a, -b)
    return polynomial((*a.terms, *[(m, -c) for m, c in b.terms]), a.const - b.const)


@lru_cache(maxsize=4096)
def _multiply(a: Expr, b: Int) -> Int:
    if type(b) is int and b != 0:
        return _sum_of(tuple((m, c * b) for m, c in a.terms), a.const * b)
    left, right = all_terms(a), all_terms(b)
    if isinstance(b, Expr) and len(left) * len(right) > _MAX_TERMS:
        return atom(_PRODUCT, tuple(sorted((a, b), key=str)), *_product_range((a, b), 1))
    return polynomial((tuple(sorted(m + n, key=str)), c * d) for m, c in left for n, d in right)


_PRODUCT = Op("product", lambda a, b: a * b, lambda a, b: a * b, "{}*{}")


def _product_range(factors: Monomial, coefficient: int) -> tuple[int, int]:
    lo = hi = coefficient
    for factor in factors:
        corners = (lo * factor.lo, lo * factor.hi, hi * factor.lo, hi * factor.hi)
        lo, hi = min(corners), max(corners)
    return lo, hi


def _summarize(made: Expr, parts: Sequence[Expr], numbers: Sequence[int]) -> None:
    widest, size = max(map(abs, numbers), default=0), 1
    symbols: frozenset[Symbol] = frozenset()
    for part in parts:
        widest, size = max(widest, part.widest), size + part.size
        if not part.symbols <= symbols:  # most expressions can share the set of a part
            symbols = part.symbols if symbols <= part.symbols else symbols | part.symbols
    made.widest, made.size, made.symbols = widest, size, symbols


def _inner(x: object) -> str:
    """Braces keep a name such as `batch-size` from reading as arithmetic."""
    plain = not isinstance(x, Symbol) or x.name.replace(":", "_").replace(".", "_").isidentifier()
    return str(x) if plain else f"{{{x}}}"


def _operand(x: object) -> str:
    infix = isinstance(x, Sum) or (isinstance(x, Atom) and x.op.template)
    return f"({x})" if infix else _inner(x)


def _product(monomial: Monomial, coefficient: int, negated: bool) -> str:
    lone = monomial[0] if coefficient == len(monomial) == 1 and not negated else None
    if isinstance(lone, Atom) and lone.op.name == "floordiv":
        return str(lone)
    factors = "*".join(_operand(factor) for factor in monomial)
    return factors if coefficient == 1 else f"{coefficient}*{factors}"
