import onnx_ir as ir
import pytest

import onnx_preflight as pf
from onnx_preflight import RepairShapesPass
from shape_work import fused_ops
from support import parse, rewritten


def annotation(model, name):
    shape = ir.convenience.create_value_mapping(model.graph)[name].shape
    return shape and [getattr(dim, "value", dim) for dim in shape]


def repaired(stated, body="t = Slice(x, one, e)", output="?,4"):
    model = parse(
        f"""g (float[N,4] x) => (float[{output}] y) <int64[1] one = {{1}}, int64[1] e = {{MAX}}{stated}>
        {{ {body} y = Neg(t) }}"""
    )
    assert RepairShapesPass()(model).modified and not RepairShapesPass()(model).modified
    return model


@pytest.mark.parametrize(
    "stated",
    [
        "",
        ", float[9223372036854775806,4] t",
        ", float[2147483646,4] t",
        ", float[-5,4] t",
        ", float[7,4] t",
        ", float[N,4] t",
        ', float["N + 9223372036854775806",4] t',
        ', float["?",3] t',
        ", int64[4] t",
    ],
)
def test_an_untrue_annotation_is_replaced(stated):
    model = repaired(stated)
    assert annotation(model, "t") == ["max(N - 1, 0)", 4]
    assert model.graph[0].outputs[0].dtype == ir.DataType.FLOAT


def test_the_users_names_stay():
    model = repaired(", float[frames,?] t", output="time,channels")
    assert (annotation(model, "t"), annotation(model, "y")) == (["frames", 4], ["time", "channels"])


@pytest.mark.parametrize(
    ("stated", "kept"), [("7,M", [7, "M"]), ("9223372036854775807,3", [None, 3])]
)
def test_after_an_unknown_op_only_the_impossible_goes(stated, kept):
    model = parse(
        f"g (float[N] x) => (float[?,?] y) <float[{stated}] t> {{ t = lab.Mystery(x) y = Neg(t) }}"
    )
    RepairShapesPass()(model)
    assert annotation(model, "t") == kept


def test_one_name_never_stands_for_two_sizes():
    after = rewritten(
        RepairShapesPass(),
        'g (float[N] x, float["2*N"] z) => (float[?] a, float[?] b) { a = Concat<axis=0>(x, x) b = Neg(z) }',
    )
    assert annotation(after, "a") != annotation(after, "b")


def test_a_stored_shape_is_never_taken_for_a_fact():
    model = parse("g (float[N] x) => (int64[1] y) <float[3] t> { t = Neg(x) y = Shape(t) }")
    assert str(pf.analyze(model)["y"].elements) == "(N,)"


@pytest.mark.parametrize(("first", "fused"), [("Neg(x)", 1), ("Mul(x, head)", 0)])
def test_layer_norms_are_fused_as_before(first, fused, tmp_path):
    model = parse(
        f"""g (float[B,T,4] x) => (float[?,?,4] y)
        <float[4] w = {{1,2,3,4}}, int64[1] s = {{0}}, int64[1] e = {{9}}, int64[1] a = {{1}}>
        {{ head = Slice(x, s, e, a)  h = {first}  t = Tanh(h)  r = Add(t, h)
           y = LayerNormalization(r, w, w) }}"""
    )
    for _ in range(2):
        pf.save(model, tmp_path / "model.onnx")
        found = fused_ops(tmp_path / "model.onnx", tmp_path)
        assert found["com.microsoft.SkipLayerNormalization"] == fused
        pf.pipeline()(model)
