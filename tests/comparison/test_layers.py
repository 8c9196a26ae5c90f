"""The layer at fault comes first, however B was made and whatever its names are."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import onnx_preflight as pf
from lossy_copies import convert
from support import needs_new_runtime, parse, renamed

MLP = """g (float[N,32] x) => (float[N,32] y) {
    [first] a = MatMul(x, w0)  [bias] b = Add(a, bias)  [relu] c = Relu(b)
    [query] q = MatMul(c, w1)  [key] k = MatMul(c, w2)  [gate] s = Sigmoid(k)  [mix] m = Mul(q, s)
    [last] y = MatMul(m, w3) }"""
CNN = """g (float[N,4,8,8] x) => (float[N,4,8,8] y) {
    [first] a = Conv<pads=[1,1,1,1]>(x, w0, b0)  [relu0] b = Relu(a)
    [key] c = Conv<pads=[1,1,1,1]>(b, w1, b1)  [relu1] d = Relu(c)
    [last] y = Conv<pads=[1,1,1,1]>(d, w2, b2) }"""
SHAPES = {
    MLP: {"bias": [32], **{f"w{n}": [32, 32] for n in range(4)}},
    CNN: {**{f"w{n}": [4, 4, 3, 3] for n in range(3)}, **{f"b{n}": [4] for n in range(3)}},
}


def build(text, **factors):
    """The model with random weights, some of them multiplied."""
    proto = ir.to_proto(parse(text))
    rng = np.random.default_rng(0)
    for name, shape in SHAPES[text].items():
        data = rng.normal(0, 0.2, shape) * factors.get(name, 1)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(data), name))
    return proto


def samples(text, scale=1):
    shape = (64, 32) if text == MLP else (2, 4, 8, 8)
    return [{"x": np.float32(np.random.default_rng(1).normal(0, scale, shape))}]


@pytest.fixture
def converted(tmp_path):
    def make(model, kind, feeds=(), **options):
        if kind == "4 bits":
            quantizer = MatMulNBitsQuantizer(model, block_size=16)
            quantizer.process()
            return quantizer.model.model
        if kind == "operators":
            kind, options = "static", {"quant_format": quantization.QuantFormat.QOperator}
        if kind == "static":
            options["nodes_to_quantize"] = None
        elif kind == "dynamic":  # 7 bits, which saturate on no processor
            options |= {"op_types_to_quantize": ["MatMul", "Conv"], "reduce_range": True}
        onnx.save(model, tmp_path / "a.onnx")
        options.setdefault("per_channel", False)
        return onnx.load(convert(tmp_path / "a.onnx", tmp_path / "b.onnx", kind, feeds, **options))

    return make


def multiply(proto, name, factor):
    (tensor,) = (each for each in proto.graph.initializer if each.name == name)
    data = onnx.numpy_helper.to_array(tensor)
    tensor.CopyFrom(onnx.numpy_helper.from_array(np.asarray(data * factor, data.dtype), name))


@pytest.mark.parametrize("rename", [False, True], ids=["named", "renamed"])
@pytest.mark.parametrize(
    ("text", "kind", "tensor"),
    [
        (MLP, "fp16", "w2"),
        (MLP, "dynamic", "w2_scale"),
        (MLP, "static", "w2_scale"),
        (MLP, "4 bits", "w2_scales"),
        pytest.param(
            CNN, "dynamic", "w1_scale", marks=needs_new_runtime("has no int8 ConvInteger")
        ),
        (CNN, "static", "w1_scale"),
        (CNN, "operators", "w1_scale"),
    ],
    ids=lambda value: {MLP: "mlp", CNN: "cnn"}.get(value, value),
)
def test_a_scale_that_is_wrong_by_200_comes_first(converted, text, kind, tensor, rename):
    b = converted(build(text), kind, samples(text))
    multiply(b, tensor, 200)
    b = renamed(ir.from_proto(b)) if rename else b
    report = pf.compare(build(text), b, inputs=samples(text), min_cosine=0.98)
    first, *others = report.layers
    assert not report.ok and (first.node, first.cause) == ("key", "scale")
    assert {"first", "last"} <= {layer.node for layer in others}
    assert max(layer.error for layer in others) < 0.15  # none inherits the fault
    assert "key" in report.keep_fp32 and "first" not in report.keep_fp32


@pytest.mark.parametrize("factor", [200, 1 / 200])
def test_one_wrong_scale_among_those_of_all_channels_comes_first(converted, factor):
    b = converted(build(MLP), "static", samples(MLP), per_channel=True)
    multiply(b, "w2_scale", np.r_[1, 1, factor, np.ones(29)])
    multiply(b, "w1_scale", 1.6)  # more error in all, but no channel is lost
    first, second, *_ = pf.compare(build(MLP), b, inputs=samples(MLP)).layers
    assert (first.node, second.node) == ("key", "query") and "channel 2 of axis 1" in first.why


def test_the_default_limit_lets_no_wrong_scale_through(converted):
    b = converted(build(MLP), "dynamic")
    multiply(b, "w2_scale", 1 / 200)
    report = pf.compare(build(MLP), b, inputs=samples(MLP))
    assert report.outputs[0].cosine > report.min_cosine
    assert not report.ok and report.keep_fp32 == ["key"]
    assert pf.compare(build(MLP), b, inputs=samples(MLP), min_cosine=report.min_cosine).ok


def test_a_factor_that_moved_to_the_next_layer_is_no_fault(converted):
    b = converted(build(MLP, w1=50, w3=1 / 50), "4 bits")
    report = pf.compare(build(MLP), b, inputs=samples(MLP))
    assert report.ok and report.outputs[0].cosine < 0.999


def test_a_fused_layer_is_named_after_its_main_node():
    b = build(CNN, w1=200)
    del b.graph.node[:]
    fused = 'com.microsoft.FusedConv<pads=[1,1,1,1], activation="Relu">'
    text = f"g (float[N,4,8,8] x) => (float[N,4,8,8] y) {{ u = {fused}(x, w0, b0) v = {fused}(u, w1, b1) y = Conv<pads=[1,1,1,1]>(v, w2, b2) }}"
    model = ir.to_proto(parse(text))
    model.graph.initializer.extend(b.graph.initializer)
    first, *others = pf.compare(build(CNN), model, inputs=samples(CNN)).layers
    assert (first.node, first.nodes) == ("key", ("key", "relu1"))
    assert [layer.error < 1e-5 for layer in others] == [True, True]


def test_a_step_too_coarse_for_most_channels(converted):
    outlier = np.r_[2000, np.ones(31)]
    a = build(MLP, w0=outlier, bias=0, w1=1 / outlier[:, None], w2=1 / outlier[:, None])
    report = pf.compare(a, converted(a, "dynamic"), inputs=samples(MLP))
    assert {(x.node, x.cause) for x in report.layers[:3]} == {
        (n, "step") for n in ("first", "query", "key")
    }
    assert report.keep_fp32 == ["first", "query", "key"]
    assert pf.compare(a, converted(a, "dynamic", keep=report.keep_fp32), inputs=samples(MLP)).ok


def test_a_calibration_on_faint_data_saturates(converted):
    b = converted(build(MLP), "static", samples(MLP, 0.05))
    report = pf.compare(build(MLP), b, inputs=samples(MLP))
    assert not report.ok and report.layers[0].cause == "saturation"


def test_an_underflow_is_blamed_and_not_the_division_after_it(converted):
    a = parse("""g (float[N,8] x) => (float[N,8] y) {
        [square] p = Mul(x, x)  [root] s = Sqrt(p)  [divide] d = Div(x, s)  [after] y = Tanh(d) }""")
    feed = {"x": np.float32(np.random.default_rng(0).uniform(1e-4, 1.5e-4, (4, 8)))}
    report = pf.compare(a, converted(ir.to_proto(a), "fp16"), inputs=feed)
    assert (report.layers[0].node, report.layers[0].cause) == ("square", "underflow")
    assert report.keep_fp32 == ["square", "root"]


def test_a_constant_that_does_not_fit_is_kept_with_its_reader(converted):
    a = parse("""g (float[N] x) => (float[N] y) {
        [million] k = Constant<value = float {1e6}>()  [divide] d = Div(x, k)  [after] y = Abs(d) }""")
    report = pf.compare(a, converted(ir.to_proto(a), "fp16"), inputs={"x": np.float32([900, 2000])})
    assert report.layers[0].why.startswith("its constant k overflows: it reaches 1e+06")
    assert report.keep_fp32 == ["million", "divide"]


def test_a_fault_inside_a_branch():
    text = """g (float[N] x, bool c) => (float[N] y) <float k = {%s}> {
        [before] h = Tanh(x)
        r = If(c) <then_branch = t () => (float[N] u) { [inner] m = Mul(h, k)  u = Sqrt(m) },
                   else_branch = e () => (float[N] v) { v = Neg(h) }>
        y = Abs(r) }"""
    feed = {"x": np.float32([1, 2, 3]), "c": np.array(True)}
    report = pf.compare(parse(text % 1), parse(text % 200), inputs=feed)
    assert [layer.node for layer in report.layers if layer.error] == report.keep_fp32 == ["inner"]
