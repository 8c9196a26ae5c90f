"""What `hide-sizes` puts into a model for ONNX Runtime's sake does no harm in any other runtime."""

import pytest

import onnx_preflight as pf
from onnx_preflight.targets import HIDDEN_DIM, TARGETS, hidden_zeros
from support import make_feed, parse

# Large temporaries of one shape at both ends. ONNX Runtime cannot read the targets as they stand.
U_SHAPE = """g ({inputs}) => (float[?,1] y)
    <int64[2] twice = {{2, 2}}, int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[2] side = {{1024, 1024}}> {{
    {start}  dims = Shape({big})  s = Abs(dims)  r = Reshape({big}, s)
    a = Abs(r)  b = Relu(r)  c = Neg(r)  d = Sum(a, b, c)
    wide = Tile(d, twice)  wider = Neg(wide)  starts = Mul(s, zero)  cut = Slice(wider, starts, s)
    e = Abs(cut)  f = Relu(cut)  g = Neg(cut)  h = Sum(e, f, g)
    y = ReduceMax(h, one) }}"""
# A static size is hidden by a zero from the size of any input, and an open one by names alone.
CASES = {
    "static": ({"inputs": "float[1024,1024] x", "start": "", "big": "x"}, [1024, 1024]),
    "dynamic input": ({"inputs": "int64[N] x", "start": "k = Cast<to=1>(x)  m = ReduceMax(k)  big = Expand(m, side)", "big": "big"}, [3]),
    "open": ({"inputs": "float[N,1024] x", "start": "", "big": "x"}, [3, 1024]),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("target", TARGETS)
def test_hidden_sizes_do_no_harm(target, case, fault_in):
    parts, shape = CASES[case]
    model = pf.pipeline()(parse(U_SHAPE.format(**parts))).model
    assert HIDDEN_DIM in str(model.graph) and bool(hidden_zeros(model)) == (case != "open")
    assert fault_in(target, model, [make_feed(model, {"x": shape})], likely_right=True) is None
