import onnx
import onnx_ir as ir
import pytest

import onnx_preflight as pf
from onnx_preflight import RepairShapesPass
from shape_work import fused_ops
from support import ROOT, load_case, parse, rewritten, static_check


def annotation(model, name):
    shape = ir.convenience.create_value_mapping(model.graph)[name].shape
    return shape and [getattr(dim, "value", dim) for dim in shape]


def repaired(stated, body="t = Slice(x, one, e)", output="?,4", expressions=True):
    model = parse(
        f"""g (float[N,4] x) => (float[{output}] y) <int64[1] one = {{1}}, int64[1] e = {{MAX}}{stated}>
        {{ {body} y = Neg(t) }}"""
    )
    repair = RepairShapesPass(expressions=expressions)
    assert repair(model).modified and not repair(model).modified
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


def test_by_default_only_numbers_and_input_names_are_written():
    model = repaired(", float[N,4] t", "u = Abs(x)  t = Slice(u, one, e)", expressions=False)
    assert [annotation(model, name) for name in "uty"] == [["N", 4], [None, 4], [None, 4]]


def test_saving_annotates_no_initializer(tmp_path):
    pf.save(repaired(""), tmp_path / "model.onnx")
    assert [info.name for info in onnx.load(tmp_path / "model.onnx").graph.value_info] == ["t"]


@pytest.mark.parametrize(
    ("stated", "result", "kept"),
    [
        ("N", "Add(t, x)", "N"),  # the Add fails above 4096
        ("N", "Neg(t)", None),
        ("4096", "Neg(t)", None),
        ('"min(N, 4096)"', "Neg(t)", "min(N, 4096)"),
        ('"min(N, 512)"', "Neg(t)", None),
    ],
)
def test_a_stored_dim_stays_if_it_is_proven(stated, result, kept):
    model = parse(
        f"""g (float[N] x) => (float[?] y) <int64[1] s = {{0}}, int64[1] e = {{4096}}, float[{stated}] t>
        {{ t = Slice(x, s, e)  y = {result} }}"""
    )
    assert bool(static_check(model, ignore=["size-conflict"]).findings) == (kept is None)
    RepairShapesPass()(model)
    assert annotation(model, "t") == [kept]


def test_a_name_of_the_users_stands_for_one_size():
    model = repaired(", float[F,4] t, float[F,4] u", "u = Abs(x)  t = Slice(u, one, e)")
    assert (annotation(model, "u"), annotation(model, "t")) == (["F", 4], ["max(N - 1, 0)", 4])


@pytest.mark.parametrize("name", ["N", "N + 7", "time"])
def test_an_outputs_name_is_never_changed(name):
    model = repaired("", output=f'"{name}",4')
    assert annotation(model, "y") == [name, 4]
    assert "poisoned-shape" not in [finding.kind for finding in static_check(model).findings]


@pytest.mark.parametrize("graph", ["expr_named_input_dim", "kv_total_length_name"])
def test_a_decoders_names_are_no_fault(graph):
    model, _ = load_case(ROOT / "tests" / "graphs" / "exact" / f"{graph}.onnxtxt")
    names = annotation(model, "present")
    assert not static_check(model).findings
    pf.pipeline()(model)
    assert annotation(model, "present") == names


@pytest.mark.parametrize(
    ("ports", "short"),
    [
        ("(float[N] x, float[N] z) => (float y)", ""),
        ("(float[N] x, float[M] w) => (float y, float[N] z)", "z = Neg(w)"),
    ],
)
def test_a_name_with_two_sizes_makes_no_values_share_a_buffer(ports, short):
    text = f"""g {ports} {{ {short}  a = Abs(z)  t = ReduceSum<keepdims=0>(a)  s = Shape(x)
        c = Expand(t, s)  y = ReduceSum<keepdims=0>(c) }}"""
    feed = {"x": [50], "w" if short else "z": [2]}
    after = rewritten(RepairShapesPass(), text, feeds=[feed])
    assert annotation(after, "c") == [None] and annotation(after, "a") not in ([None], ["N"])


def test_the_users_names_stay():
    model = repaired(", float[frames,?] t", output="time,channels")
    assert (annotation(model, "t"), annotation(model, "y")) == (["frames", 4], ["time", "channels"])


@pytest.mark.parametrize(
    ("stated", "kept"),
    [("7,M", [7, "M"]), ("7,N", [7, None]), ("9223372036854775807,3", [None, 3])],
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


def test_a_position_table_sets_off_no_layer_norm_fusion(tmp_path):
    # The runtime sees neither B nor T in h, but the table's proven 1 alone would show it B.
    model = parse(
        """g (float[B,T,2] x) => (float[?,?,2] y) <float[2] w = {1,2}, int64[1] s = {0},
        int64[1] a = {1}, float[1,3,2] table = {1,2,3,4,5,6}>
        { n = Shape<start=1, end=2>(x)  p = Slice(table, s, n, a)  h = Add(x, p)  t = Tanh(h)
          r = Add(t, h)  y = LayerNormalization(r, w, w) }"""
    )
    for _ in range(3):
        pf.save(model, tmp_path / "model.onnx")
        found = fused_ops(tmp_path / "model.onnx", tmp_path)
        assert found["com.microsoft.SkipLayerNormalization"] == 0
        pf.pipeline()(model)
    assert annotation(model, "h") == ["B", None, 2]


def test_no_number_is_added_for_a_broadcast_dynamic_dim():
    text = """g (float[N] x) => (float[?] y) <float[3] z = {1, 2, 3}, float[6,1] w = {1, 2, 3, 4, 5, 6}>
        { t = Add(x, z)  u = Concat<axis=0>(t, t)  v = MatMul(u, w)  y = Neg(v) }"""
    after = rewritten(RepairShapesPass(), text, sizes=[1, 3])
    assert [annotation(after, name) for name in "tuv"] == [[None], [None], [1]]
