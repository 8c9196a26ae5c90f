"""Slices that become one."""

import pytest

import onnx_preflight as pf
from onnx_preflight.proof import prove
from support import op_types, parse, rewritten

IMAGE = """g (float[N,3,8,8] x) => (float[] y) <int64[1] z = {0}, int64[1] o = {1}, int64[1] h = {2},
    int64[1] w = {3}, int64[1] e = {9223372036854775807}, int64[1] back = {-1}> { %s }"""
ROWS = "r = Slice(x, o, e, h, h)"
HALVES = "a = Slice(r, z, e, w, h)  b = Slice(r, o, e, w, h)"
SLICES = {
    f"{ROWS}  y = Slice(r, o, w, back)": "Slice",
    "r = Slice(x, o, e, w)  s = Slice(r, z, h, o)  y = Slice(s, o, h, z)": "Slice",
    f"{ROWS}  {HALVES}  y = Concat<axis=1>(a, b)": "Slice Slice Concat",
    f"{ROWS}  y = Slice(r, o, w, h)": "Slice Slice",
    f"{ROWS}  y = Slice(r, w, z, w, back)": "Slice Slice",
    f"{ROWS}  a = Slice(r, z, o, w)  y = Add(a, r)": "Slice Slice Add",
    f"{ROWS}  {HALVES}  c = Neg(a)  y = Add(c, b)": "Slice Slice Slice Neg Add",
    "t = Transpose<perm=[0,1,3,2]>(x)  r = Slice(t, o, e, h)  y = Slice(r, o, w, w)": "Transpose Slice Slice",
}  # fmt: skip


@pytest.mark.parametrize("body", SLICES)
def test_slices_left(body):
    after = rewritten(pf.pipeline(), IMAGE % body)
    assert op_types(after) == SLICES[body].split()
    assert prove(parse(IMAGE % body), after).proven
