"""Each of onnxscript's rules and folds that the hook allows: where it applies, and at its edges."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from onnx_preflight.onnxscript_hook import optimize
from support import op_types, parse, run

NUMBERS = """<float z = {0}, float nz = {-0.0}, float one = {1}, float two = {2}, float three = {3},
    float less = {-1}, float tiny = {1e-9}, float near = {1.000001}, float[1,1,1,1] boxed = {1},
    float[2,2,1] w = {1, 2, 3, 4}, float[2] b = {1, 2}, float[2] b0 = {0, 0}, float[2] b1 = {0, 1e-9},
    float[2] gain = {2, 3}, float[2] shift = {1, -1}, float[2] mean = {4, 5}, float[2] var = {1, 9},
    float[2,2] m = {1, 2, 3, 5}, int64[6] pads = {0, 0, 1, 0, 0, 2}, int64[6] crop = {0, 0, -1, 0, 0, 0},
    int64[2,1] rows = {0, 1}, int64[2,1] swapped = {1, 0}, int64 i0 = {0}, int64 i1 = {1},
    int64 i2 = {2}, int64[2] parts = {1, 3}, uint8 u = {9}, uint8[2,2,1] uw = {1, 2, 3, 4},
    int32[2] ib = {0, 0}, float eight = {8}>"""
NORM = "y = BatchNormalization{}(t, gain, shift, mean, var)"
MATRIX = "r = ReduceMax<axes=[2], keepdims=0>(x)"
FILL = "n = Cast<to=9>(x) at = NonZero(n) s = Shape(at) c = ConstantOfShape{}(s) i = Cast<to=7>(c) y = Cast<to=1>(i)"
# A body on x, and the ops that are left of it. None is for the same ops as before.
ANY_VALUES = [
    ("y = Mul(x, one)", "Identity"), ("y = Mul(one, x)", "Identity"), ("y = Mul(x, near)", None),
    ("y = Mul(x, boxed)", None), ("y = Div(x, one)", "Identity"), ("y = Div(x, near)", None),
    ("y = Div(one, x)", None), ("y = Sub(x, z)", "Identity"), ("y = Sub(x, tiny)", None),
    ("y = Sub(x, nz)", None), ("y = Sub(z, x)", None), ("y = Add(nz, x)", "Identity"),
    ("y = Add(x, z)", None), ("t = Add(x, tiny) y = Log(t)", None),
    ("t = Relu(x) y = Relu(t)", "Relu"),
    ("t = Clip(x, z, two) y = Clip(t, one, three)", "Clip"),
    ("t = Clip(x, z, one) y = Clip(t, two, three)", None),
    ("t = Clip(x, z, one) v = Clip(t, less, three) y = Clip(v, two, three)", "Clip Clip"),
    ("t = Clip(x, two, one) y = Clip(t, z, three)", None),
    ("t = Relu(x) y = Clip(t, less, two)", "Clip"), ("t = Clip(x, less, two) y = Relu(t)", "Clip"),
    ('t = Clip(x, "", less) y = Relu(t)', None), ('t = Relu(x) y = Clip(t, "", less)', None),
    ("t = Min(x, two) y = Min(t, one)", "Min"), ("t = Max(x, two) y = Max(t, one)", "Max"),
    ("t = Min(x, two) y = Max(t, one)", "Clip"), ("t = Max(x, one) y = Min(t, two)", "Clip"),
    ("t = Max(x, two) y = Min(t, one)", None), ("t = Max(x, boxed) y = Min(t, two)", None),
    ("t = Min(x, two) y = Max(t, z)", None), ("t = Max(x, nz) y = Min(t, two)", None),
    ("t = Clip(x, nz, two) y = Clip(t, z, one)", None),
    ("t = Min(x) y = Max(t, one)", None),
    ("t = Min(x, two) p = Max(t, one) v = Min(x, three) q = Max(v, z) y = Add(p, q)", None),
    (FILL.format(""), "Cast NonZero Shape ConstantOfShape"),
    (FILL.format("<value=float[1] {1}>"), "Cast NonZero Shape ConstantOfShape"),
    (FILL.format("<value=float[1] {2.5}>"), None),
    ("t = Neg(x) y = ScatterND(x, rows, t)", "Neg"), ("t = Neg(x) y = ScatterND(x, swapped, t)", None),
    ('t = Abs(x) y = ScatterND<reduction="add">(x, rows, t)', None),
    ("q = SplitToSequence<axis=2>(x, i2) y = SequenceAt(q, i1)", "Split"),
    ("q = SplitToSequence<axis=2>(x, parts) y = SequenceAt(q, i1)", "Split"),
    ("q = SplitToSequence<axis=2, keepdims=0>(x, i1) y = SequenceAt(q, i1)", None),
    ("q = SequenceConstruct(x, x) y = ConcatFromSequence<axis=1>(q)", "Concat"),
    ("q = SequenceConstruct(x, x) y = ConcatFromSequence<axis=1, new_axis=1>(q)", None),
    ("k = CastLike(i2, x) y = Mul(x, k)", "Mul"),
    *((f"k = {op}(b) y = Conv(x, w, k)", "Conv") for op in ["Cos", "Erf", "Exp", "Log", "Reciprocal", "Sin", "Tanh"]),
    ("k = Pow(b, var) y = Conv(x, w, k)", "Conv"), ("k = MatMul(b, m) y = Conv(x, w, k)", "Conv"),
    ("l = Log(eight) d = Log(two) k = Div(l, d) f = Floor(k) y = Mul(x, f)", "Mul"),
    ("c = Constant<value_float=17.3>() e = Exp(c) k = Sin(e) y = Mul(x, k)", "Mul"),
    ("c = Constant<value_float=9.0>() t = Tanh(c) d = Sub(one, t) k = Log(d) y = Mul(x, k)", "Mul"),
    ("k = DequantizeLinear(uw, two, u) y = Conv(x, k)", None),
]  # fmt: skip
ROUNDED = [
    ("t = Pad(x, pads) y = Conv(t, w)", "Conv"), ("t = Pad(x, pads, tiny) y = Conv(t, w)", None),
    ("t = Pad(x, crop) y = Conv(t, w)", None), ('t = Pad<mode="edge">(x, pads) y = Conv(t, w)', None),
    ('t = Pad(x, pads) y = Conv<auto_pad="SAME_UPPER">(t, w)', None),
    ("q = QuantizeLinear(x, one, u) t = Pad(q, pads) c = ConvInteger(t, uw, u) y = Cast<to=1>(c)", None),
    ("t = Conv(x, w, b)" + NORM.format(""), "Conv"), ("t = Conv(x, w)" + NORM.format(""), "Conv"),
    ("t = ConvTranspose(x, w, b)" + NORM.format(""), "ConvTranspose"),
    ("t = Conv(x, w, shift)" + NORM.format(""), None),
    ("v = Conv(x, w) t = Conv(v, w)" + NORM.format(""), None),
    ("t = Conv(x, w) y, p, q = BatchNormalization<training_mode=1>(t, gain, shift, mean, var)", None),
    (f"{MATRIX} t = Gemm<transB=1, alpha=2.0>(r, m, b)" + NORM.format(""), "ReduceMax Gemm"),
    (f"{MATRIX} t = Gemm<beta=0.5>(r, m, b)" + NORM.format(""), None),
]  # fmt: skip
FINITE = np.arange(-7, 9, dtype="f").reshape(2, 2, 4) / 2
SPECIAL = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 1e-9, 3e38, -1] * 2).reshape(2, 2, 4)


def both(body, opset=18):
    text = f"g (float[2,2,4] x) => (float[] y) {NUMBERS} {{ {body} }}"
    return parse(text, opset=opset), optimize(parse(text, opset=opset))


@pytest.mark.parametrize(("body", "left"), ANY_VALUES)
def test_exact_rules(body, left):
    before, after = both(body)
    assert op_types(after) == (left.split() if left else op_types(before))
    for x in (FINITE, SPECIAL):
        (got,), (wanted,) = run(after, {"x": x}), run(before, {"x": x})
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        np.testing.assert_array_equal(got, wanted)
        assert (np.signbit(got) == np.signbit(wanted))[wanted == 0].all()


@pytest.mark.parametrize(("body", "left"), ROUNDED)
def test_rules_that_round(body, left):
    before, after = both(body, opset=17)
    assert op_types(after) == (left.split() if left else op_types(before))
    np.testing.assert_allclose(*(run(m, {"x": FINITE}) for m in (after, before)), 1e-5, 1e-5)


@pytest.mark.parametrize(
    ("body", "opset", "has_bias"),
    [
        ("y = Conv(x, w, b0)", 17, False),
        ("y = Conv(x, w, b1)", 17, True),
        ("y = ConvTranspose(x, w, b0)", 17, False),
        (f"{MATRIX} y = Gemm(r, m, b0)", 17, False),
        (f"{MATRIX} y = Gemm(r, m, b0)", 10, True),
        ("q = QuantizeLinear(x, one, u) c = QLinearConv(q, one, u, uw, one, u, two, u, ib) y = Cast<to=1>(c)", 17, False),
    ],
)  # fmt: skip
def test_a_bias_of_zeros_goes(body, opset, has_bias):
    before, after = both(body, opset)
    assert bool({"b0", "b1", "ib"} & set(after.graph.initializers)) == has_bias
    np.testing.assert_array_equal(run(after, {"x": FINITE}), run(before, {"x": FINITE}))


@pytest.mark.parametrize("body", ["y = Conv(x, w, k)", "t = Exp(k) y = Conv(x, w, t)"])
def test_a_default_is_no_constant(body):
    text = f"""g (float[2,2,4] x, float[2] k) => (float[2,2,4] y)
        <float[2] k = {{0, 0}}, float[2,2,1] w = {{1, 2, 3, 4}}> {{ {body} }}"""
    feed = {"x": FINITE, "k": np.float32([1, 2])}
    np.testing.assert_array_equal(run(optimize(parse(text)), feed), run(parse(text), feed))


def test_a_pad_that_may_fill_an_empty_axis_stays():
    text = f"g (float[1,2,N] x) => (float[1,2,?] y) {NUMBERS} {{ t = Pad(x, pads) y = Conv(t, w) }}"
    assert run(optimize(parse(text)), {"x": np.ones((1, 2, 0), "f")})[0].shape == (1, 2, 3)


def test_a_large_weight_is_transposed_unless_the_caller_objects():
    model = parse("g (float[N,600] x, float[500,600] w) => (float[N,500] y) { t = Transpose(w) y = MatMul(x, t) }")  # fmt: skip
    weight = model.graph.inputs.pop()
    weight.const_value = ir.tensor(np.arange(300_000, dtype="f").reshape(500, 600), name="w")
    model.graph.register_initializer(weight)
    proto, feed = ir.to_proto(model), {"x": np.eye(2, 600, dtype="f")}
    after = optimize(proto)
    onnx.checker.check_model(after)
    assert [node.op_type for node in after.graph.node] == ["MatMul"]
    np.testing.assert_array_equal(run(after, feed), run(proto, feed))
    assert len(optimize(proto, should_fold=lambda node: False).graph.node) == 2
