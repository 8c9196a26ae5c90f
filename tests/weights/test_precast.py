import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest

from onnx_preflight.graph import all_nodes
from onnx_preflight.rewrites.weights.precast_weights import PrecastWeightsPass
from onnx_preflight.storage.tensors import tensor_slots
from support import CASES, load_case, op_types, rewritten
from weight_support import halves, proto

W = halves(4, 4)
HEAD = "g (float[N,4] x) => (float[N,?] y)"


def precast(text, feeds=None, **weights):
    model = rewritten(PrecastWeightsPass(), ir.from_proto(proto(text, **weights)), feeds=feeds)
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    return model


def floats(model):
    tensors = (slot.tensor for slot in tensor_slots(model))
    return sorted(t.dtype.short_name() for t in tensors if t.dtype.is_floating_point())


def reasons(text, **weights):
    rewrite = PrecastWeightsPass()
    assert not rewrite(ir.from_proto(proto(text, **weights))).modified
    return " ".join(remark.message for remark in rewrite.remarks)


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_corpus(path):
    model, feeds = load_case(path)
    rewritten(PrecastWeightsPass(), model, feeds=feeds)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("cast", ["Cast<to=1>(w)", "CastLike(w, r)"])
def test_weight_takes_the_name_of_the_cast(dtype, cast):
    after = precast(f"{HEAD} {{ r = Relu(x) f = {cast} y = MatMul(r, f) }}", w=W.astype(dtype))
    assert op_types(after) == ["Relu", "MatMul"]
    assert list(after.graph.initializers) == ["f"] and floats(after) == ["f32"]


def test_shared_weight_is_stored_once():
    body = "a = Cast<to=1>(w) b = CastLike(w, x) h = MatMul(x, a) y = MatMul(h, b)"
    assert floats(precast(f"{HEAD} {{ {body} }}", w=W)) == ["f32"]


def test_other_users_and_outputs_keep_their_values():
    after = precast("g () => (float[4,4] f, float16[4,4] w) { f = Cast<to=1>(w) }", w=W)
    assert floats(after) == ["f16", "f32"]


@pytest.mark.parametrize(
    ("moves", "left"),
    [
        ("m = Transpose(w)", []),
        ("a = Reshape(w, cube) b = Transpose<perm=[2,0,1]>(a) m = Flatten<axis=-1>(b)", []),
        ("a = Unsqueeze(w, axis) b = Identity(a) m = Squeeze(b)", []),
        ("k = Constant<value_ints=[0,-1]>() m = Reshape(w, k)", []),
        ("a = Transpose(w) m = Transpose(a)", ["Transpose", "Transpose"]),
        ("k = Abs(square) m = Reshape(w, k)", ["Abs", "Reshape"]),
    ],
)
def test_moves_before_the_cast(moves, left):
    ints = {"cube": np.int64([2, 4, 2]), "axis": np.int64([-1]), "square": np.int64([4, 4])}
    after = precast(f"{HEAD} {{ {moves} f = Cast<to=1>(m) y = MatMul(x, f) }}", w=W, **ints)
    assert op_types(after) == [*left, "MatMul"] and floats(after) == ["f32"]


def test_weight_that_is_also_used_transposed_is_stored_once():
    body = "t = Transpose(w) a = Cast<to=1>(t) b = Cast<to=1>(w) h = MatMul(x, a) y = MatMul(h, b)"
    after = precast(f"{HEAD} {{ {body} }}", w=W)
    assert op_types(after) == ["Transpose", "MatMul", "MatMul"] and floats(after) == ["f32"]


@pytest.mark.parametrize(
    ("use", "ops", "stored"),
    [
        ("y = Gather<axis=1>(f, i)", ["Gather"], "f32"),
        ("e = Gather(f, i) y = MatMul(e, f)", ["Gather", "MatMul"], "f32"),
    ],
)
def test_embedding_table(use, ops, stored):
    text = f"g (int64[N] i) => (float[?,?] y) {{ f = Cast<to=1>(w) {use} }}"
    after = precast(text, feeds=[{"i": [0]}, {"i": {"v": [3, -1, 0]}}], w=W)
    assert op_types(after) == ops and floats(after) == [stored]


@pytest.mark.parametrize(
    ("body", "ops", "stored"),
    [
        ("r = Gather<axis=1>(w, i) y = Cast<to=1>(r)", ["Gather"], "f32"),
        ("t = Transpose(w) r = Gather(t, i) y = Cast<to=1>(r)", ["Gather"], "f32"),
        (
            "r = Gather(w, i) e = Cast<to=1>(r) f = Cast<to=1>(w) y = MatMul(e, f)",
            ["Gather", "MatMul"],
            "f32",
        ),
        # The table is needed in 16 bits anyway, so it is not stored twice.
        (
            "r = Gather(w, i) e = Cast<to=1>(r) h = MatMul(r, w) f = Cast<to=1>(h) y = Add(e, f)",
            ["Gather", "Cast", "MatMul", "Cast", "Add"],
            "f16",
        ),
    ],
)
def test_table_whose_rows_are_cast(body, ops, stored):
    text = f"g (int64[N] i) => (float[?,?] y) {{ {body} }}"
    after = precast(text, feeds=[{"i": [0]}, {"i": {"v": [3, -1, 0]}}], w=W)
    assert op_types(after) == ops and floats(after) == [stored]


def test_branches_that_share_an_outer_weight_and_a_name():
    after = precast(
        """g (float[N,4] x, bool c) => (float[?,4] y) { y = If(c) <
            then_branch = a () => (float[?,4] p) { f = Cast<to=1>(w) p = MatMul(x, f) },
            else_branch = b () => (float[4,4] f) { f = Cast<to=1>(w) }> }""",
        feeds=[{"x": [2, 4], "c": {"v": c}} for c in (True, False)],
        w=W,
    )
    assert floats(after) == ["f32"] and "Cast" not in op_types(after)


@pytest.mark.parametrize("argument", ["w", "h"])
def test_functions(argument):
    after = precast(
        f"""{HEAD} {{ h = Constant<value = float16[4] {{1, 2, 3, 15360}}>()
            t = lab.F(x, {argument}) y = lab.F(t, w) }}
        <domain: "lab", opset_import: ["": 18]> F (a, b) => (r) {{
            k = Constant<value = float16[1] {{14336}}>() kf = Cast<to=1>(k) bf = Cast<to=1>(b)
            r = Sum(a, kf, bf) }}""",
        w=halves(4),
    )
    assert "Cast" not in [node.op_type for node in all_nodes(after)]


def test_function_argument_that_is_not_always_a_weight():
    text = f"""{HEAD} {{ h = Cast<to=10>(x) t = lab.F(x, h) y = lab.F(t, w) }}
        <domain: "lab", opset_import: ["": 18]> F (a, b) => (r) {{
            f = Cast<to=1>(b) r = Add(a, f) }}"""
    assert "inline" in reasons(text, w=W)


def test_ir_version_3():
    text = """g (float[N,4] x, float16[4,4] w) => (float[N,4] y) {
        k = Constant<value = float16[1] {14336}>() kf = Cast<to=1>(k)
        f = Cast<to=1>(w) h = MatMul(x, f) y = Add(h, kf) }"""
    after = precast(text, w=W, opset=7, ir_version=3)
    assert [v.name for v in after.graph.inputs] == ["x", "f"] and floats(after) == ["f32", "f32"]


def test_weights_that_stay():
    body = "{ f = Cast<to=1>(w) y = MatMul(x, f) }"
    assert "override" in reasons(f"g (float[N,4] x, float16[4,4] w) => (float y) {body}", w=W)
    assert "DOUBLE" in reasons("g () => (double[4,4] y) { y = Cast<to=11>(w) }", w=W)
    lie = "g (float x) => (float[4,4] y) <float t> { t = lab.Op(x) y = CastLike(w, t) }"
    assert "not known" in reasons(lie, w=W)


def test_weight_with_no_data_yet():
    model, rewrite = (
        ir.from_proto(proto("g () => (float y) { y = Cast<to=1>(w) }", w=W)),
        PrecastWeightsPass(),
    )
    model.graph.initializers["w"].const_value = None
    assert not rewrite(model).modified and "no data" in rewrite.remarks[0].message


def test_no_weight_is_read_and_notes_are_kept():
    model = ir.from_proto(proto(f"{HEAD} {{ f = Cast<to=1>(w) y = MatMul(x, f) }}", w=W))
    weight = model.graph.initializers["w"]
    weight.const_value = ir.LazyTensor(pytest.fail, weight.dtype, weight.shape, doc_string="tensor")
    weight.doc_string, model.graph[0].metadata_props["scope"] = "value", "layer"
    wide = PrecastWeightsPass()(model).model.graph.initializers["f"]
    assert (wide.const_value.doc_string, wide.doc_string) == ("tensor", "value")
    assert wide.metadata_props == {"scope": "layer"}
