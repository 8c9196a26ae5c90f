"""A difference in a branch that only a long input takes is found with no hints."""

import pytest

import onnx_preflight as pf
from support import parse

CONDITIONS = {
    "a written bound": ("int64 k = {1000000}", "c = Greater(n, k)"),
    "a computed bound": ("int64 s = {30}, int64 r = {16000}", "k = Mul(s, r)  c = Greater(n, k)"),
    "frames": ("int64 h = {160}, int64 k = {3000}", "f = Div(n, h)  c = Greater(f, k)"),
    "seconds as a float": (
        "float r = {16000}, float k = {30}",
        "m = Cast<to=1>(n)  t = Div(m, r)  c = Greater(t, k)",
    ),
    "a square": ("int64 k = {10000000000}", "q = Mul(n, n)  c = Greater(q, k)"),
    "a narrow window": (
        "int64 a = {90000}, int64 b = {90005}",
        "p = Greater(n, a)  q = Less(n, b)  c = And(p, q)",
    ),
    "a test far from the If": (
        "int64 k = {300000}",
        "p = Less(n, k)  q = Not(p)  i = Cast<to=7>(q)  j = Identity(i)  c = Cast<to=9>(j)",
    ),
}


def model(constants, condition, long_op):
    return parse(f"""
        g (float[N] x) => (float[N] y) <{constants}> {{
            n = Size(x)  {condition}
            y = If(c) <then_branch = t () => (float[N] u) {{ u = {long_op}(x) }},
                       else_branch = e () => (float[N] v) {{ v = Relu(x) }}>
        }}""")


@pytest.mark.parametrize(("constants", "condition"), CONDITIONS.values(), ids=CONDITIONS)
def test_the_long_branch_is_run(constants, condition):
    a, b = (model(constants, condition, op) for op in ("Neg", "Abs"))
    assert pf.verify(a, b).verdict == "different"
