"""What ONNX Runtime's own tools do with a model, they still do after the default rewrite."""

import re
from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnxruntime.quantization import (
    CalibrationDataReader,
    quant_pre_process,
    quantize_dynamic,
    quantize_static,
)
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.tools.mobile_helpers import usability_checker
from onnxruntime.transformers.optimizer import optimize_by_fusion

import onnx_preflight as pf
from onnx_preflight.onnxscript_hook import optimize
from support import ROOT, op_types, parse, run


def both(folder, text, *, opset=17, ir_version=8, **options):
    """The paths of a model and of its rewrite."""
    original, result = folder / "original.onnx", folder / "result.onnx"
    ir.save(parse(text, opset=opset, ir_version=ir_version), original)
    pf.rewrite(original, result, prove_only=True, **options)
    return original, result


@pytest.mark.parametrize("opset", [12, 15])
def test_quant_pre_process_takes_a_size_that_is_wanted_at_two_ranks(tmp_path, opset):
    text = """g (float[N] x, float[N,2] w) => (float[?,2] z, float[?,4] h, int64[?] r)
        <int64 zero = {0}, int64 one = {1}, int64[1] s = {1}, int64[1] e = {MAX}, int64[1] a = {0}>
        { nz = NonZero(x)  t = Transpose(nz)  g = GatherND(w, t)  z = Slice(g, s, e, a)
          h = Concat<axis=1>(g, g)  sh = Shape(h)  n = Gather(sh, zero)  k = Cast<to=7>(n)
          r = Range(zero, k, one) }"""
    feed = {"x": np.float32([1, 0, 2]), "w": np.ones((3, 2), np.float32)}
    for path in both(tmp_path, text, opset=opset):
        quant_pre_process(path, tmp_path / "ready.onnx", skip_optimization=True)
        assert run(tmp_path / "ready.onnx", feed)[2].tolist() == [0, 1]


@pytest.mark.parametrize("step", [-1, -2])
def test_quant_pre_process_measures_a_flip(tmp_path, step):
    text = f"""g (float[B,5] x) => (float[B,?] y)
        <int64[1] s = {{-1}}, int64[1] e = {{MIN}}, int64[1] a = {{1}}, int64[1] t = {{{step}}}>
        {{ flipped = Slice(x, s, e, a, t)  y = Neg(flipped) }}"""
    for path in both(tmp_path, text):
        quant_pre_process(path, tmp_path / "ready.onnx", skip_optimization=True)
        (flip, _) = ir.load(tmp_path / "ready.onnx").graph
        assert flip.outputs[0].shape[1] == len(range(5)[::step])


def test_quantize_dynamic_takes_a_table_that_was_16_bit(tmp_path):
    text = """g (int64[T] i) => (float[T,2] y) <float16[2,2] w = {15360, 14336, 16384, 16896}>
        { f = Cast<to=1>(w)  r = Gather(f, i)  y = Neg(r) }"""
    quantize_dynamic(both(tmp_path, text)[1], tmp_path / "int8.onnx")
    (y,) = run(tmp_path / "int8.onnx", {"i": np.int64([1, 0])})
    np.testing.assert_allclose(y, [[-2, -3], [-1, -0.5]], atol=0.02)


BERT = """e = Unsqueeze(t, z)  p = Slice(pos, z, e, one, one)  c = Gather(place, p)
    b = Gather(kind, seg)  ab = Add(a, b)  sum = Add(ab, c)"""
DISTILBERT = """k = Cast<to=7>(t)  r = Range(i0, k, i1)  u = Unsqueeze(r, z)  sh2 = Shape(ids)
    p = Expand(u, sh2)  c = Gather(place, p)  sum = Add(a, c)"""


@pytest.mark.parametrize("positions", [BERT, DISTILBERT], ids=["bert", "distilbert"])
def test_transformer_optimizer_fuses_the_embeddings(tmp_path, positions):
    # The optimizer wants an Attention after the embeddings. `seg` comes first and is measured
    # first, so that the length is at hand in another form.
    text = f"""g (int64[B,T] seg, int64[B,T] ids, int32[B,T] mask)
        => (float[B,T,2] y, int64[1] length)
        <float[3,2] word = {{1, 2, 3, 5, 8, 13}}, float[2,2] kind = {{1, 0, 0, 3}},
         float[4,2] place = {{0, 1, 2, 4, 1, 7, 3, 3}}, int64[1,4] pos = {{0, 1, 2, 3}},
         int64[1] z = {{0}}, int64[1] one = {{1}}, int64 i0 = {{0}}, int64 i1 = {{1}},
         float[2] gain = {{1, 2}}, float[2] bias = {{0, 1}}, float[6] qkv_bias = {{0, 0, 0, 0, 0, 0}},
         float[2,6] qkv = {{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12}}>
        {{ length = Shape<start=1>(seg)  sh = Shape(ids)  t = Gather<axis=0>(sh, i1)
           a = Gather(word, ids)  {positions}  n = LayerNormalization<axis=-1>(sum, gain, bias)
           y = com.microsoft.Attention<num_heads=1>(n, qkv, qkv_bias, mask) }}"""
    for path in both(tmp_path, text):
        fused = optimize_by_fusion(onnx.load(path), "bert").model
        assert Counter(node.op_type for node in fused.graph.node)["EmbedLayerNormalization"] == 1


def test_mobile_usability_checker_finds_one_partition(tmp_path):
    text = """g (float[1,1,H,W] x) => (float[1,1,?,?] y)
        <float[0] roi = {}, float[4] scales = {1, 1, 2, 2}>
        { a = Relu(x)
          b = Resize<mode="nearest", coordinate_transformation_mode="asymmetric",
                     nearest_mode="floor">(a, roi, scales)  y = Sigmoid(b) }"""
    _, result = both(tmp_path, text, opset=13, dims={"H": 2, "W": 2})
    model = onnx.shape_inference.infer_shapes(onnx.load(result))
    assert op_types(ir.from_proto(model)) == ["Relu", "Resize", "Sigmoid"]
    partitions = usability_checker.check_nnapi_partitions(model, require_fixed_input_sizes=True)
    assert (partitions.num_partitions, partitions.num_supported_nodes) == (1, 3)


@pytest.mark.parametrize("per_channel", [False, True])
def test_quantize_dynamic_takes_a_tied_embedding(tmp_path, per_channel):
    table = np.random.default_rng(0).uniform(-1, 1, (40, 16)).round(2)
    rows, columns = (str(array.ravel().tolist())[1:-1] for array in (table, table.T))
    text = f"""g (int64[B,T] ids) => (float[B,T,40] y)
        <float[40,16] table = {{{rows}}}, float[16,40] head = {{{columns}}}>
        {{ found = Gather(table, ids)  y = MatMul(found, head) }}"""
    original, result = both(tmp_path, text, merge_tied=True)
    assert list(ir.load(result).graph.initializers) == ["head"]
    quantize_dynamic(result, tmp_path / "int8.onnx", per_channel=per_channel)
    assert "MatMulInteger" in op_types(ir.load(tmp_path / "int8.onnx"))
    feed = {"ids": np.int64([[3, 39, 0]])}
    np.testing.assert_allclose(run(tmp_path / "int8.onnx", feed), run(original, feed), atol=0.1)


class OneSample(CalibrationDataReader):
    def __init__(self, feed):
        self.feeds = iter([feed])

    def get_next(self):
        return next(self.feeds, None)


def to_4_bits(source, output, feed):
    quantizer = MatMulNBitsQuantizer(
        onnx.load(source), block_size=16, op_types_to_quantize=("MatMul", "Gather")
    )
    quantizer.process()
    onnx.save(quantizer.model.model, output)


QUANTIZERS = {
    "dynamic": lambda source, output, feed: quantize_dynamic(source, output, per_channel=True),
    "static": lambda a, b, feed: quantize_static(a, b, OneSample(feed), per_channel=True),
    "4 bits": to_4_bits,
}
# `a` and `b` are equal, and `t` is their transpose.
REPEATED_TABLES = {
    "tied": "r = Gather(a, ids)  y = MatMul(r, t)",
    "table and matrix": "r = Gather(a, ids)  y = MatMul(r, b)",
    "behind an Identity": "c = Identity(a)  r = Gather(a, ids)  y = MatMul(r, c)",
    "behind a Transpose": "c = Transpose(a)  r = Gather(a, ids)  y = MatMul(r, c)",
    "two tables": "n = Neg(ids)  i = Abs(n)  r = Gather(a, ids)  s = Gather(b, i)  y = Add(r, s)",
    "two axes": "r = Gather(a, ids)  s = Gather<axis=1>(b, ids)  u = Transpose<perm=[1,2,0]>(s)  y = Add(r, u)",
    "two matrices": "r = Gather(t, ids)  h = MatMul(r, a)  y = MatMul(h, b)",
}


@pytest.mark.parametrize("form", REPEATED_TABLES)
@pytest.mark.parametrize("mode", QUANTIZERS)
def test_repeated_tables_quantize_as_they_did(tmp_path, mode, form):
    table = np.random.default_rng(0).uniform(-0.3, 0.3, (32, 32)).round(2)
    rows, columns = (str(array.ravel().tolist())[1:-1] for array in (table, table.T))
    stored = {"a": rows, "b": rows, "t": columns}
    body = REPEATED_TABLES[form]
    used = [
        f"float[32,32] {n} = {{{v}}}" for n, v in stored.items() if re.search(rf"\b{n}\b", body)
    ]
    text = f"g (int64[B,T] ids) => (float[B,T,32] y) <{', '.join(used)}> {{ {body} }}"
    feed, errors = {"ids": np.int64([[3, 31, 0]])}, []
    paths = both(tmp_path, text, opset=21, ir_version=10)
    for path in paths:
        QUANTIZERS[mode](path, tmp_path / "small.onnx", feed)
        errors.append(np.abs(run(tmp_path / "small.onnx", feed)[0] - run(paths[0], feed)[0]).max())
    assert errors[1] <= errors[0] + 0.05, errors


@pytest.mark.parametrize("change", [pf.pipeline(), optimize], ids=["rewrite", "hook"])
def test_transformer_optimizer_fuses_sdpa(change):
    model = pf.load(ROOT / "tests" / "graphs" / "portable" / "bert_sdpa.onnx")
    change(model)
    fused = Counter(
        n.op_type for n in optimize_by_fusion(ir.to_proto(model), "bert").model.graph.node
    )
    assert (fused["Attention"], fused["EmbedLayerNormalization"]) == (2, 1)


# Each has two nodes with the same weights: `w` and `r` for the first, `v` and `s` for the second.
TWINS = {
    "LSTM": ("5,1,16", "1,64,16", "a = LSTM<hidden_size=16>(x, w, r)  b = LSTM<hidden_size=16>(n, v, s)"),
    "Gemm": ("5,16", "16,16", "p = Gemm<transB=1>(x, w)  a = MatMul(p, r)  q = Gemm<transB=1>(n, v)  b = MatMul(q, s)"),
}  # fmt: skip


@pytest.mark.parametrize(
    ("op", "form"),  # the quantizer fails on the other two as they come
    [("LSTM", "equal"), ("LSTM", "constant"), ("Gemm", "equal"), ("Gemm", "identity")],
)
def test_quantize_dynamic_takes_weights_that_two_nodes_use(tmp_path, op, form):
    x_dims, dims, body = TWINS[op]
    rng = np.random.default_rng(0)
    arrays = rng.uniform(-0.3, 0.3, (2, *map(int, dims.split(",")))).round(2)
    w, r = (f"{{{str(array.ravel().tolist())[1:-1]}}}" for array in arrays)
    kind = f"float[{dims}]"
    stored, copies = f"<{kind} w = {w}, {kind} r = {r}>", "v = Identity(w)  s = Identity(r)"
    if form == "equal":
        stored, copies = f"{stored[:-1]}, {kind} v = {w}, {kind} s = {r}>", ""
    elif form == "constant":
        stored, copies = "", f"w = Constant<value={kind} {w}>()  r = Constant<value={kind} {r}>()"
        body = body.replace(", v", ", w").replace(", s", ", r")
    text = f"g (float[{x_dims}] x) => (float[] y) {stored} {{ {copies} n = Abs(x) {body} y = Add(a, b) }}"
    original, result = both(tmp_path, text)
    feed = {"x": rng.uniform(-1, 1, [*map(int, x_dims.split(","))]).astype(np.float32)}
    errors = []
    for path in (original, result):
        quantize_dynamic(path, tmp_path / "int8.onnx")
        errors.append(np.abs(run(tmp_path / "int8.onnx", feed)[0] - run(original, feed)[0]).max())
    assert errors[1] <= errors[0] + 0.03, errors


# Ways in which the weights of two LSTMs become one initializer. `{0}` is `w`, and then `r`.
BECOME_SHARED = {
    "folded": ("float", "{0}1 = Neg({0})  {0}2 = Identity({0}1)"),
    "folded twice": ("float", "{0}1 = Neg({0})  {0}2 = Neg({0}_again)"),
    "repeated": ("float", "{0}1 = Neg({0})  {0}2 = Neg({0})"),
    "no-op": ("float", "{0}1 = Cast<to=1>({0})  {0}2 = Cast<to=1>({0})"),
    "undone": (
        "float",
        "{0}t = Transpose({0})  {0}1 = Transpose({0}t)  {0}2 = Transpose({0}t)",
    ),
    "precast": ("float16", "{0}1 = Cast<to=1>({0})  {0}2 = Cast<to=1>({0})"),
}


@pytest.mark.parametrize("width", [1, 8])
@pytest.mark.parametrize("form", BECOME_SHARED)
def test_quantize_dynamic_takes_lstm_weights_that_become_shared(tmp_path, form, width):
    dtype, making = BECOME_SHARED[form]
    rng, stored = np.random.default_rng(0), []
    for name in "wr":
        array = rng.uniform(-0.5, 0.5, 4 * width * width).round(2)
        numbers = (array.astype("e").view("H") if dtype == "float16" else array).tolist()
        tensor = f"{dtype}[1,{4 * width},{width}] %s = {{{str(numbers)[1:-1]}}}"
        stored += [tensor % name, tensor % f"{name}_again"]
    text = f"""g (float[5,1,{width}] x) => (float[] y) <{", ".join(stored)}>
        {{ {making.format("w")}  {making.format("r")}  n = Abs(x)
           a = LSTM<hidden_size={width}>(x, w1, r1)  b = LSTM<hidden_size={width}>(n, w2, r2)
           y = Add(a, b) }}"""
    original, result = both(tmp_path, text)
    feed = {"x": rng.uniform(-1, 1, (5, 1, width)).astype(np.float32)}
    for per_channel in (False, True):
        quantize_dynamic(result, tmp_path / "int8.onnx", per_channel=per_channel)
        np.testing.assert_allclose(
            run(tmp_path / "int8.onnx", feed), run(original, feed), atol=0.03
        )
    assert not pf.pipeline()(ir.load(result)).modified
