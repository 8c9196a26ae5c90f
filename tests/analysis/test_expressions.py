"""Simplifying never changes a value, and bounds always contain it."""

import itertools
import operator
import os
import random

import pytest

from onnx_preflight.analysis.symbolic import (
    Origin,
    at_least,
    evaluate,
    lower,
    substitute,
    symbol,
    upper,
)
from onnx_preflight.analysis.symbolic import arithmetic as ar

N, K = symbol("N", 0, 9, Origin.INPUT), symbol("K", 1, 4, Origin.INPUT)
V = symbol("V", -3, 3, Origin.VALUE)
POINTS = [dict(zip("NKV", p)) for p in itertools.product(range(10), range(1, 5), (-3, -1, 0, 2, 3))]
OPERATIONS = [
    *((op, op) for op in (operator.add, operator.sub, operator.sub, operator.mul)),
    (ar.minimum, min),
    (ar.maximum, max),
    (ar.floordiv, operator.floordiv),
    (ar.truncdiv, lambda a, b: int(a / b)),
    (ar.ceildiv, lambda a, b: -(-a // b)),
    (ar.less, lambda a, b: int(a < b)),
    (lambda a, b: ar.total([a, b]), operator.add),
    (lambda a, b: ar.select(a, a, b), lambda a, b: a or b),
    (lambda a, b: ar.select(a - b, 2, a), lambda a, b: 2 if a != b else a),
    (lambda a, b: ar.absolute(a), lambda a, b: abs(a)),
    (lambda a, b: ar.wrap(a, -8, 7), lambda a, b: (a + 8) % 16 - 8),
]


@pytest.mark.parametrize("seed", range(10 * int(os.environ.get("PREFLIGHT_SCALE", "1"))))
def test_random_expressions(seed):
    rng = random.Random(seed)
    for _ in range(12):
        pool = [
            (x, [evaluate(x, p) for p in POINTS])
            for x in (N, N, K, V, *rng.sample(range(-3, 7), 4))
        ]
        for _ in range(10):
            (build, plain), (a, xs), (b, ys) = (
                rng.choice(OPERATIONS),
                rng.choice(pool[-3:] + pool[:2]),
                rng.choice(pool),
            )
            try:
                truth = list(map(plain, xs, ys))
            except ZeroDivisionError:
                continue
            made = build(a, b)
            assert [evaluate(made, p) for p in POINTS] == truth, (a, b, made)
            assert lower(made) <= min(truth) and max(truth) <= upper(made), made
            assert not at_least(a, b) or all(map(operator.ge, xs, ys)), (a, b)
            assert substitute(made, {N: 0, K: 1, V: -3}) == truth[0]
            pool.append((made, truth))


LONG = symbol("N", 0, 2**40, Origin.INPUT)


@pytest.mark.parametrize(
    ("made", "text"),
    [
        (((LONG + 1) // 2 + 1) // 2, "(N + 3)//4"),
        ((LONG + 1) * (LONG - 1) + 1, "N*N"),
        (ar.maximum(ar.maximum(LONG - 1, 0) - 1, 0), "max(N - 2, 0)"),
        (ar.total([ar.minimum(LONG, 1), ar.maximum(LONG - 1, 0)]), "N"),
        (ar.broadcast(LONG, ar.minimum(LONG, 512)), "N"),
        (ar.broadcast(LONG, K), "broadcast(K, N)"),
        (ar.floordiv(6 * LONG * K + 3 * K, 3 * K), "2*N + 1"),
        (symbol("batch-size", 0, 9, Origin.INPUT) - 1, "{batch-size} - 1"),
    ],
)
def test_canonical_forms(made, text):
    assert str(made) == text
