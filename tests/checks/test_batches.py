"""A warning is due exactly where ONNX Runtime gives a batch other results than its single rows."""

import numpy as np
import pytest

import onnx_preflight as pf
from support import parse, run, static_check

GRAPH = """g (float[N,4,6] x) => (float[N,?] y) <int64[2] one_row = {1, -1},
    int64[3] one_text = {1, -1, 6}, int64[3] channels = {1, 4, -1}, int64[2] tokens = {-1, 6},
    int64[2] back = {-1, 24}, int64[1] zero = {0}, int64[1] one = {1},
    float[1,1,3] taps = {1, 2, 3}> { %s y = Reshape(z, back) }"""


def warned(model, **options):
    found = static_check(model, **options).warnings
    return [each.node for each in found if each.kind == "mixed-batch"]


@pytest.mark.parametrize(
    "body",
    [
        "r = Reshape(x, one_row) [n] z = Softmax(r)",
        "r = Flatten<axis=0>(x) e = Exp(r) [n] z = LpNormalization(e)",
        "r = Reshape(x, one_text) [n] m = ReduceMean(r, one) z = Sub(r, m)",
        "[n] r = Reshape(x, channels) z = Softmax<axis=1>(r)",
        "[n] z = Softmax<axis=0>(x)",
        "axis = Constant<value_int=0>() [n] z = CumSum(x, axis)",
        "r = Reshape(x, one_row) u = Unsqueeze(r, one) [n] z = Conv<pads=[1,1]>(u, taps)",
        """r = Reshape(x, one_text) t = Transpose<perm=[0,2,1]>(r) s = MatMul(r, t)
           [n] z = MatMul(s, r)""",
        "r = Reshape(x, one_row) z = Relu(r)",
        "r = Reshape(x, one_text) z = Softmax(r)",
        "r = Reshape(x, tokens) z = Softmax(r)",
        "t = Transpose<perm=[1,0,2]>(x) s = Softmax<axis=0>(t) z = Transpose<perm=[1,0,2]>(s)",
        "m = ReduceMax(x, zero) s = Shape(m) z = Expand(x, s)",
    ],
)
def test_the_warning_agrees_with_a_run(body):
    model, x = parse(GRAPH % body), np.random.default_rng(0).normal(size=(3, 4, 6)).astype("f")
    alone = np.concatenate([run(model, {"x": row[None]})[0] for row in x])
    is_mixed = not np.allclose(run(model, {"x": x})[0], alone, atol=1e-5)
    assert warned(model) == warned(model, dims=["N=3"]) == ["n"] * is_mixed
    assert is_mixed == ("[n]" in body) and warned(model, dims=["N=1"]) == []


@pytest.mark.parametrize(("name", "expected"), [("batch_size", ["n"]), ("frames", [])])
def test_a_first_axis_that_is_time_may_be_mixed(name, expected):
    text = "g (float[D,4] x) => (float[D,4] y) { [n] y = Softmax<axis=0>(x) }"
    assert warned(parse(text.replace("D", name))) == expected


def test_a_statistic_of_the_whole_tensor_is_taken_as_meant():
    assert warned(parse(GRAPH % "m = ReduceMax(x) z = Sub(x, m)")) == []


def test_the_sum_that_delays_a_lazy_weight_mixes_nothing():
    weights = ", ".join(["15360"] * 128 * 128)
    model = parse(f"""g (float[batch,128] x) => (float[batch,128] y)
        <float16[128,128] w = {{{weights}}}> {{ r = Relu(x) f = Cast<to=1>(w) y = MatMul(r, f) }}""")
    assert pf.LazyWeightsPass()(model).modified and warned(model) == []
