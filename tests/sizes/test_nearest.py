import itertools

import pytest

from onnx_preflight.analysis import Need, Requirement, analyze
from onnx_preflight.sizes import Direction, find_sizes
from support import parse

UP, DOWN = Direction.UP, Direction.DOWN
ANY = range(1, 2**40)
DIMS = analyze(parse("g (float[N,P,T,S] x) => (float[N,P,T,S] y) { y = Neg(x) }")).input_dims
N, P, T, S = DIMS.values()


def needs(need, left, right, guards=()):
    return Requirement(None, need, left, right, guards=guards)


MASK = needs(Need.EQUAL, S, P + T)
POSITIONS = needs(Need.AT_LEAST, 448, P + T)
BLOCKS = needs(Need.BROADCAST, N, N // 32 * 32)


@pytest.mark.parametrize(
    ("requirements", "wanted", "prefer", "found"),
    [
        ([BLOCKS], 64, UP, 64),
        ([BLOCKS], 1010, UP, 1024),
        ([BLOCKS], 1010, DOWN, 992),
        ([BLOCKS, needs(Need.AT_LEAST, 500, N)], 100_000, UP, 480),
        ([needs(Need.MULTIPLE, N, 3), needs(Need.MULTIPLE, N, 4)], 106, DOWN, 96),
        ([needs(Need.MULTIPLE, N, 48_000)], 7, UP, 48_000),
        ([needs(Need.AT_LEAST, N // 160, 3000)], 7, DOWN, 480_000),
        ([needs(Need.BROADCAST, N, 100)], 5000, DOWN, 100),
        ([needs(Need.EQUAL, 2 * N, 7)], 5, UP, None),
        ([needs(Need.EQUAL, 2 * N, 7, guards=(N // 3,))], 5, UP, 2),
    ],
)
def test_one_dim(requirements, wanted, prefer, found):
    assert find_sizes(requirements, {"N": wanted}, {"N": ANY}, prefer) == (found and {"N": found})


@pytest.mark.parametrize("mask", [9, 450, 500, 1005])
def test_the_mask_follows_a_cache_that_is_cut_to_its_limit(mask):
    wanted = {"P": 1000, "T": 5, "S": mask}
    found = find_sizes([MASK, POSITIONS], wanted, {"P": ANY, "S": ANY})
    assert found == {"P": 443, "T": 5, "S": 448}


def test_dims_move_together_when_neither_is_enough():
    wanted = {"P": 1000, "T": 1000, "S": 2000}
    found = find_sizes([MASK, POSITIONS], wanted, dict.fromkeys(wanted, ANY), DOWN)
    assert found == {"P": 224, "T": 224, "S": 448}


def test_a_requirement_on_a_dim_without_a_size_is_taken_as_met():
    assert find_sizes([MASK], {"P": 3, "T": 4}, {"P": ANY}) == {"P": 3, "T": 4}


def test_the_search_agrees_with_enumeration():
    requirements = [MASK, needs(Need.MULTIPLE, P, 3), needs(Need.AT_LEAST, 9, P + T)]
    free = {"P": range(2, 10), "S": range(1, 12)}
    for past, new, mask in itertools.product(range(12), range(1, 9), range(0, 12, 3)):
        every = ({"P": p, "T": new, "S": s} for p, s in itertools.product(*free.values()))
        valid = [sizes for sizes in every if all(r.holds(sizes) for r in requirements)]
        found = find_sizes(requirements, {"P": past, "T": new, "S": mask}, free)
        assert found in valid if valid else found is None
