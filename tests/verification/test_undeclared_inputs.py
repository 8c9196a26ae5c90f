"""Generated inputs that go against their declarations, where the original accepts them."""

import numpy as np
import pytest

from onnx_preflight.verification import verify
from support import parse

# A model, and an edit that is right for all inputs that are as declared.
BUGS = {
    "one row of the second input": (
        "g (float[B,T] x, float[B,T] p) => (float[?,?] y) { s = Shape(x) y = Expand(p, s) }",
        ("Expand(p, s)", "Identity(p)"),
    ),
    "one row of the first input": (
        "g (float[B,3] q, float[B,3] d) => (int64[2] y) { p = Mul(q, d) y = Shape(p) }",
        ("Shape(p)", "Shape(q)"),
    ),
    "an empty cache of one row": (
        """g (float[B,P,4] past, float[B,T,4] x) => (float[?,?,?] y, int64[1] n)
        { y = Concat<axis=1>(past, x) n = Shape<end=1>(y) }""",
        ("Shape<end=1>(y)", "Shape<end=1>(past)"),
    ),
    "a vector for a scalar": (
        "g (float[N,1] x, float t) => (float[?,?] y) { m = ReduceMax<keepdims=0>(t) y = Div(x, m) }",
        ("ReduceMax<keepdims=0>(t)", "Identity(t)"),
    ),
    "a mask that is shorter than its name": (
        """g (float[P] past, float[T] x, float["P + T"] m) => (float[?] y) <int64[1] z = {0}>
        { k = Concat<axis=0>(past, x) n = Shape(m) y = Slice(k, z, n) }""",
        ("Slice(k, z, n)", "Identity(k)"),
    ),
}


@pytest.mark.parametrize("name", BUGS)
def test_the_difference_is_found(name):
    text, edit = BUGS[name]
    assert verify(parse(text), parse(text.replace(*edit))).verdict == "different"


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("one row of the second input", {"B": 2, "p:0": 1}),
        ("an empty cache of one row", {"B": 1, "P": 0, "x:0": 2}),
    ],
)
def test_they_run_after_a_proof_too(name, wanted):
    report = verify(parse(BUGS[name][0]), parse(BUGS[name][0]))
    assert report.proven and any(wanted.items() <= sizes.items() for sizes in report.sizes)


def test_a_users_sample_may_hold_a_vector_for_a_scalar():
    text, edit = BUGS["a vector for a scalar"]
    sample = {"x": np.ones((2, 1), np.float32), "t": np.array([2, 4], np.float32)}
    assert verify(parse(text), parse(text.replace(*edit)), inputs=sample).verdict == "different"
