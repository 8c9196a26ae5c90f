"""Each simulated step of the optimizer, on a graph whose measured peak depends on it."""

import sys

import numpy as np
import onnx_ir as ir
import pytest

import onnx_preflight as pf
from support import parse

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the estimate models Linux")


def assert_estimate_is_close(text, dims, file=None, **weights):
    """`weights` turns inputs of the graph into initializers."""
    model = parse(text, opset=21)
    for value in [value for value in model.graph.inputs if value.name in weights]:
        model.graph.inputs.remove(value)
        value.const_value = ir.tensor(weights[value.name], name=value.name)
        model.graph.register_initializer(value)
    if file:
        ir.save(model, file)
    plan = pf.plan(file or model, dims=dims, measure=True)
    assert plan.measure_error is None
    assert plan.ort_peak_bytes == pytest.approx(plan.measured_bytes, rel=0.12)


def test_float16_math_runs_in_float32():
    assert_estimate_is_close(
        "g (float16[N] x) => (float16[N] y) { a = Sin(x)  b = Cos(a)  y = Add(a, b) }",
        {"N": 8_000_000},
    )


def test_a_convolution_copies_its_input_and_result_between_layouts():
    assert_estimate_is_close(
        "g (float[B,32,256,256] x, float[32,32,1,1] w) => (float[B,32,256,256] y) { y = Conv(x, w) }",
        {"B": 6},
        w=np.ones((32, 32, 1, 1), np.float32),
    )


def test_residual_sums_and_activations_run_inside_their_convolution():
    assert_estimate_is_close(
        """g (float[B,3,256,256] x, float[32,3,1,1] v, float[32,32,1,1] w) => (float[B,32,1,1] y)
        { a = Conv(x, v)  b = Conv(a, w)  c = Relu(b)  d = Conv(c, w)  e = Add(d, a)  f = Relu(e)
          y = GlobalAveragePool(f) }""",
        {"B": 6},
        v=np.ones((32, 3, 1, 1), np.float32),
        w=np.ones((32, 32, 1, 1), np.float32),
    )


def test_the_floats_between_dequantize_and_quantize_never_exist():
    assert_estimate_is_close(
        """g (uint8[N] x) => (uint8[N] y) <float scale = {0.1}, uint8 zero = {128}>
        { a = DequantizeLinear(x, scale, zero)  b = Sigmoid(a)  y = QuantizeLinear(b, scale, zero) }""",
        {"N": 30_000_000},
    )


@pytest.mark.parametrize("product", ["MatMul({}, {})", "Gemm<transB=1>({}, {})"])
def test_four_bit_weights_stay_narrow_only_in_a_product_that_is_fused(product, tmp_path):
    layers = range(4)
    inputs = ", ".join(f"int4[2048,2048] w{i}, float[64,2048] s{i}" for i in layers)
    body = " ".join(
        f"d{i} = DequantizeLinear<axis=0, block_size=32>(w{i}, s{i}) "
        f"x{i + 1} = {product.format(f'x{i}', f'd{i}')}"
        for i in layers
    )
    random = np.random.default_rng(0)
    nibbles = ir.DataType.INT4.numpy()
    assert_estimate_is_close(
        f"g (float[8,2048] x0, {inputs}) => (float[8,2048] x4) {{ {body} }}",
        {},
        tmp_path / "m.onnx",
        **{f"w{i}": random.integers(-8, 8, (2048, 2048), np.int8).astype(nibbles) for i in layers},
        **{f"s{i}": random.random((64, 2048), np.float32) for i in layers},
    )


def test_a_float16_op_between_widened_ones_is_widened_too():
    assert_estimate_is_close(
        """g (float16[N,1024] x) => (float16[1,1] y) { a = Sin(x)  b = Cos(a)  c = Transpose(b)
            d = Sin(c)  e = Flatten(d)  f = Cos(e)  y = ReduceSum(f) }""",
        {"N": 8000},
    )


def test_an_inferred_number_overrules_a_stated_name():
    """Converters and quantizers leave such names. Here they would hide that `a` is kept for `d`."""
    text = """g (float[2048,1024] x) => (float[1,1] y) <int64[2] twice = {2, 2},
        int64[2] starts = {0, 0}, int64[2] ends = {2048, 1024}%s> {
        a = Sin(x)  b = Tile(a, twice)  c = Sin(b)  d = Slice(c, starts, ends)  y = ReduceSum(d) }"""
    named = text % ", float[unk__1,1024] a, float[unk__2,1024] d"
    assert pf.plan(parse(named)).ort.run_bytes == pf.plan(parse(text % "")).ort.run_bytes
