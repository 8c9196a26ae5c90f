import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest

from onnx_preflight.presets import pipeline
from onnx_preflight.rewrites.weights.lazy_weights import LazyWeightsPass
from onnx_preflight.rewrites.weights.precast_weights import PrecastWeightsPass
from onnx_preflight.storage import save
from onnx_preflight.targets import unannotated_values
from support import op_types, rewritten
from weight_support import external, halves, linear, proto

W = halves(4, 4)
HEAD = "g (float[N,4] x) => (float[N,?] y)"
RECURRENT = "r = Cast<to=1>(v) y = {}<hidden_size=3>(x, f, r)"
# The input's shape, the result's, the nodes after `f = Cast(w)`, and the weights' shapes.
LAYERS = {
    "MatMul": ("N,4", "?,?", "y = MatMul(x, f)", [(4, 5)]),
    "MatMul left": ("4,N", "?,?", "y = MatMul(f, x)", [(5, 4)]),
    "Gemm": ("N,4", "?,?", "b = Cast<to=1>(v) y = Gemm<transB=1>(x, f, b)", [(5, 4), (5,)]),
    "Conv": ("N,2,4,4", "?,?,?,?", "y = Conv(x, f)", [(3, 2, 3, 3)]),
    "ConvTranspose": ("N,2,4", "?,?,?", "y = ConvTranspose(x, f)", [(2, 3, 3)]),
    "LSTM": ("N,1,4", "?,?,?,?", RECURRENT.format("LSTM"), [(1, 12, 4), (1, 12, 3)]),
    "GRU": ("N,1,4", "?,?,?,?", RECURRENT.format("GRU"), [(1, 9, 4), (1, 9, 3)]),
    "RNN": ("N,1,4", "?,?,?,?", RECURRENT.format("RNN"), [(1, 3, 4), (1, 3, 3)]),
    "Transpose": ("N,4", "?,?", "t = Transpose(f) y = MatMul(x, t)", [(5, 4)]),
    "norm": ("N,4", "?,?", "n = ReduceL2(f) d = Div(f, n) y = MatMul(x, d)", [(4, 5)]),
}


def lazy(text, feeds=None, **weights):
    model = rewritten(LazyWeightsPass(), ir.from_proto(proto(text, **weights)), feeds=feeds)
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    return model


def unfolded(model, tmp_path):
    """The 16-bit matrices that are left once a default session has optimized the model."""
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "ort.onnx"), 3
    ort.InferenceSession(ir.to_proto(model).SerializeToString(), options)
    tensors = onnx.load(tmp_path / "ort.onnx").graph.initializer
    return [t.name for t in tensors if t.data_type in (t.FLOAT16, t.BFLOAT16) and len(t.dims) > 1]


def layer(name, size, **header):
    shape, result, nodes, shapes = LAYERS[name]
    text = f"g (float[{shape}] x) => (float[{result}] y) {{ f = Cast<to=1>(w) {nodes} }}"
    weights = {key: halves(*dims) for key, dims in zip("wv", shapes)}
    model = proto(
        text.replace("N,", f"{size},", 1).replace(",N]", f",{size}]"), **header, **weights
    )
    return ir.from_proto(model), [key for key, array in weights.items() if array.ndim > 1]


@pytest.mark.parametrize("opset", [7, 21])
@pytest.mark.parametrize("size", ["N", "2"])
@pytest.mark.parametrize("name", LAYERS)
def test_the_runtime_cannot_fold_the_cast(tmp_path, name, size, opset):
    model, matrices = layer(name, size, opset=opset)
    assert unfolded(model, tmp_path) == []
    sizes = (1, 3) if name in ("LSTM", "GRU", "RNN") else (0, 1, 3)
    after = rewritten(LazyWeightsPass(), model, sizes=sizes)
    onnx.checker.check_model(ir.to_proto(after), full_check=True)
    assert sorted(unfolded(after, tmp_path)) == sorted(matrices)


@pytest.mark.parametrize("size", ["N", "2"])
@pytest.mark.parametrize("name", LAYERS)
def test_the_pipeline_leaves_its_lazy_output_unchanged(name, size):
    model = pipeline(weights="lazy")(layer(name, size)[0]).model
    before = ir.to_proto(model)
    assert not pipeline(weights="lazy")(model).modified
    assert ir.to_proto(model) == before and "ReduceSum" in op_types(model)


@pytest.mark.parametrize("value", [0, np.nan, np.inf, -3e38])
def test_any_activation(value):
    feeds = [{"x": np.full((rows, 4), value, np.float32)} for rows in (0, 1, 3)]
    after = lazy(f"{HEAD} {{ f = Cast<to=1>(w) y = MatMul(x, f) }}", feeds, w=W)
    assert "ReduceSum" in op_types(after)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_shared_weight_is_cast_for_each_use_and_stored_once(tmp_path, dtype):
    body = "t = Transpose(w) f = CastLike(t, x) h = MatMul(x, f) y = MatMul(h, f)"
    after = lazy(f"{HEAD} {{ {body} }}", w=W.astype(dtype))
    assert op_types(after).count("Reshape") == 2 and unfolded(after, tmp_path) == ["w"]


def test_tied_embedding(tmp_path):
    text = (
        "g (int64[N] i) => (float[N,4] y) { f = Cast<to=1>(w) e = Gather(f, i) y = MatMul(e, f) }"
    )
    after = lazy(text, [{"i": [0]}, {"i": [3]}], w=W)
    assert op_types(after)[:2] == ["Gather", "Cast"] and unfolded(after, tmp_path) == ["w"]


def test_activation_that_is_not_a_float(tmp_path):
    text = "g (bool[4,4] m) => (float[4,4] y) { f = Cast<to=1>(w) n = Neg(f) y = Where(m, f, n) }"
    assert unfolded(lazy(text, w=W), tmp_path) == ["w"]


def test_cast_moves_into_the_branch_or_body_that_uses_it():
    after = lazy(
        """g (float[N,4] x, bool c) => (float[?,4] y) <int64 n = {2}> { f = Cast<to=1>(w)
            y = If(c) <then_branch = a () => (float[?,4] p) { p = MatMul(x, f) },
              else_branch = b () => (float[?,4] q) { q = Loop(n, , x) <body =
                l (int64 i, bool go, float[?,4] s) => (bool on, float[?,4] t)
                { on = Identity(go) t = MatMul(s, f) }> }> }""",
        [{"x": [2, 4], "c": {"v": c}} for c in (True, False)],
        w=W,
    )
    assert [node.op_type for node in after.graph] == ["If"]


def test_function_and_ir_version_3(tmp_path):
    text = f"""{HEAD} {{ y = lab.F(x, w) }} <domain: "lab", opset_import: ["": 18]>
        F (a, b) => (r) {{ f = Cast<to=1>(b) r = MatMul(a, f) }}"""
    assert unfolded(lazy(text, w=W), tmp_path) == ["w"]
    text = (
        "g (float[N,4] x, float16[4,4] w) => (float[N,4] y) { f = Cast<to=1>(w) y = MatMul(x, f) }"
    )
    assert unfolded(lazy(text, w=W, opset=7, ir_version=3), tmp_path) == ["w"]


@pytest.mark.parametrize(
    ("text", "weight", "reason"),
    [
        (f"{HEAD} {{ f = Cast<to=1>(w) y = Add(x, f) }}", halves(4), "too small"),
        ("g () => (float[4,4] y) { f = Cast<to=1>(w) y = Neg(f) }", W, "no activation"),
        (
            "g (seq(float) s) => (seq(float) y) { f = Cast<to=1>(w) y = SequenceInsert(s, f) }",
            W,
            "no activation",
        ),
    ],
)
def test_weights_that_stay(text, weight, reason):
    rewrite = LazyWeightsPass()
    assert not rewrite(ir.from_proto(proto(text, w=weight))).modified
    assert [reason in remark.message for remark in rewrite.remarks] == [True]


def test_weights_stay_16_bit_in_external_data(tmp_path):
    path, data = save(LazyWeightsPass()(ir.from_proto(linear())).model, tmp_path / "out.onnx")
    assert list(external(path)) == ["w"] and data.stat().st_size == 64 * 64 * 2


@pytest.mark.parametrize("rewrite", [LazyWeightsPass(), pipeline(weights="lazy")])
def test_no_dims_are_stated_for_a_delayed_weight(rewrite):
    model = rewrite(layer("norm", 2)[0]).model
    assert model.graph[-1].inputs[1] in unannotated_values(model)
    assert not any(v.shape is not None and v.shape.is_static() for v in unannotated_values(model))


def test_precast_undoes_it():
    model = LazyWeightsPass()(ir.from_proto(linear())).model
    assert op_types(rewritten(PrecastWeightsPass(), model)) == ["MatMul"]
