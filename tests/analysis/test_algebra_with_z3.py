"""Z3 proves, for all sizes up to 2**40, that simplifying keeps values and that bounds are true.

Each expression is built twice: by our algebra, which simplifies, and in Z3 from the definitions.
"""

import functools
import itertools
import math
import operator
import os
import random

import pytest
import z3

from onnx_preflight.analysis import MAX_DIM, SliceBound
from onnx_preflight.analysis import symbolic as sym

RANGES = {
    "N": (0, MAX_DIM),
    "M": (0, MAX_DIM),
    "K": (1, 512),
    "V": (-(2**63), 2**63 - 1),
    "F": (0, 1),
}
SYMBOLS = [sym.symbol(name, *ends, sym.Origin.INPUT) for name, ends in RANGES.items()]
N, M, K, V, F = SYMBOLS


def floor(a, b):
    return z3.If(b > 0, a / b, -a / -b)  # Z3 rounds down where the divisor is positive


def smaller(a, b):
    return z3.If(a < b, a, b)


def larger(a, b):
    return z3.If(a > b, a, b)


def stretched(a, b):
    return z3.If(a == 1, b, a)


ATOMS = {
    "min": lambda *xs: functools.reduce(smaller, xs),
    "max": lambda *xs: functools.reduce(larger, xs),
    "broadcast": lambda *xs: functools.reduce(stretched, xs),
    "floordiv": floor,
    "if": lambda c, a, b: z3.If(c != 0, a, b),
    "int32": lambda x: (x + 2**31) % 2**32 - 2**31,
    "product": operator.mul,
}
# Ours, and its definition.
BINARY = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (lambda a, b: sym.total([a, b]), operator.add),
    (sym.minimum, smaller),
    (sym.maximum, larger),
    (sym.less, lambda a, b: z3.If(a < b, 1, 0)),
    (lambda a, b: sym.select(a, a, b), lambda a, b: z3.If(a != 0, a, b)),
    (lambda a, b: sym.select(a - b, b + 1, a), lambda a, b: z3.If(a != b, b + 1, a)),
    (lambda a, b: sym.select(sym.less(a, b), a, b), smaller),
    (lambda a, b: sym.absolute(a), lambda a, b: larger(a, -a)),
    (lambda a, b: sym.wrap(a, -(2**31), 2**31 - 1), lambda a, b: ATOMS["int32"](a)),
]
DIVISIONS = [
    (sym.floordiv, floor),
    (sym.ceildiv, lambda a, b: -floor(-a, b)),
    (sym.truncdiv, lambda a, b: z3.If((a < 0) == (b < 0), floor(a, b), -floor(-a, b))),
    (operator.mod, lambda a, b: a - b * floor(a, b)),
]
BY_A_NUMBER = [*DIVISIONS, (operator.mul, operator.mul)]


@functools.cache
def term(x):
    if isinstance(x, int):
        return z3.IntVal(x)
    if isinstance(x, sym.Symbol):
        return z3.Int(x.name)
    if isinstance(x, sym.Atom):
        return ATOMS[x.op.name](*map(term, x.args))
    return x.const + sum(math.prod(map(term, factors), start=c) for factors, c in x.terms)


def prove(claim, *given, about=None):
    solver = z3.SimpleSolver()
    solver.set("timeout", 20_000)
    solver.add(*IN_RANGE, *given, z3.Not(claim))
    verdict = solver.check()
    assert verdict == z3.unsat, (about, solver.model() if verdict == z3.sat else verdict)


IN_RANGE = [z3.And(lo <= z3.Int(name), z3.Int(name) <= hi) for name, (lo, hi) in RANGES.items()]


def prove_exact(made, truth, *given):
    lo, hi = sym.lower(made), sym.upper(made)
    prove(z3.And(term(made) == truth, lo <= truth, truth <= hi), *given, about=(made, lo, hi))


@pytest.mark.parametrize("seed", range(3 * int(os.environ.get("PREFLIGHT_SCALE", "1"))))
def test_random_expressions(seed):
    rng = random.Random(seed)
    for _ in range(12):
        pool = [*rng.sample(range(-3, 7), 3), rng.choice(SYMBOLS), N]
        for _ in range(6):
            a = rng.choice(pool[-3:])
            if rng.random() < 0.35:
                (build, defined), b = rng.choice(BY_A_NUMBER), rng.choice([-3, -1, 2, 2, 3, 4, 6])
            else:
                (build, defined), b = rng.choice(BINARY), rng.choice(pool)
            made = build(a, b)
            prove_exact(made, defined(term(a), term(b)))
            for other in pool:
                for big, small in ((made, other), (other, made)):
                    if isinstance(big - small, sym.Expr) and sym.at_least(big, small):
                        prove(term(big) >= term(small), about=(big, small))
            pool.append(made)


@pytest.mark.parametrize(("build", "defined"), DIVISIONS)
def test_division_by_a_size(build, defined):
    for a, b in itertools.product([N, V, N * K, 2 * K, 7], [K, -K]):
        prove_exact(build(a, b), defined(term(a), term(b)))


def test_exact_quotients():
    for q, b in itertools.product([N, 2 * N + 1, N - M, 3], [K, 2 * K, N + K, N * K - 1]):
        prove(term(sym.exact_quotient(q * b, b)) * term(b) == term(q) * term(b))
        assert sym.exact_quotient(q * b + 1, b) is None


def test_broadcasts():
    dims = [
        0,
        1,
        4,
        N,
        M,
        K,
        N + 1,
        2 * N,
        N // 2,
        (N + 1) // 2,
        sym.minimum(N, 512),
        sym.maximum(N, 1),
    ]
    for a, b in itertools.product(dims, repeat=2):
        x, y = term(a), term(b)
        prove_exact(sym.broadcast(a, b), stretched(x, y), z3.Or(x == y, x == 1, y == 1))


@pytest.mark.parametrize("step", [1, 2, 3, -1, -2])
def test_the_length_of_a_slice_is_that_of_the_spec(step):
    bounds, n = [-(2**63), -3, -1, 0, 2, M, -K, N - 2, 2**63 - 2], term(N)

    def clamped(index, lo, hi):
        return smaller(larger(z3.If(index < 0, index + n, index), lo), hi)

    for start, end in itertools.product(bounds, repeat=2):
        last = n if step > 0 else n - 1
        first, stop = clamped(term(start), 0, last), clamped(term(end), -(step < 0), last)
        length = larger(-floor(first - stop, term(step)), 0)
        bound = SliceBound(0, start, end, step)
        prove_exact(bound.length(N), length)
        prove(term(bound.first(N)) == first, length > 0, about=bound)
        if bound.takes_all(N):
            prove(length == n, about=bound)


def test_a_false_claim_is_refuted():
    with pytest.raises(AssertionError):
        prove_exact(sym.minimum(N, 48_000), term(N))
