"""Which forms saturate was measured with ONNX Runtime under `qemu-x86_64 -cpu Haswell`."""

import numpy as np
import onnx_ir as ir
import pytest
from onnxruntime import quantization as q

from support import parse, static_check

UNSIGNED, SIGNED = "q = QuantizeLinear(x, s, u)", "q = QuantizeLinear(x, s, z)"
QDQ = "a = DequantizeLinear(q, s) b = DequantizeLinear(w, s)"


def warned(model):
    found = [each for each in static_check(model).warnings if each.kind == "int8-saturation"]
    return [name for each in found for name in (each.node, *each.also)]


def model_with(body, weight):
    model = parse(f"""g (float[{"1,4,4,4" if weight.ndim == 4 else "B,4"}] x) => (float[] y)
        <float s = {{0.5}}, float[4] each = {{9, 9, 9, 0.5}}, uint8 u = {{0}}, int8 z = {{0}},
        int8[4] zs = {{0, 0, 0, 0}}, float w = {{0}}> {{ {body} }}""")
    value = model.graph.initializers["w"]
    value.const_value = tensor = ir.tensor(weight, name="w")
    value.type, value.shape = ir.TensorType(tensor.dtype), tensor.shape
    return model


@pytest.mark.parametrize(
    ("body", "shape", "saturates"),
    [
        (f"{UNSIGNED} [n] y = MatMulInteger(q, w)", (4, 4), True),
        (f"{SIGNED} [n] y = MatMulInteger(q, w)", (4, 4), False),
        (f"{UNSIGNED} [n] y = com.microsoft.QGemm(q, s, u, w, s, z)", (4, 4), True),
        ("[n] y = com.microsoft.DynamicQuantizeMatMul(x, w, s)", (4, 4), True),
        (f"{UNSIGNED} {QDQ} t = Transpose(b) [n] y = MatMul(a, t)", (4, 4), True),
        (f"{SIGNED} {QDQ} [n] y = Gemm(a, b)", (4, 4), True),
        ("b = DequantizeLinear(w, s) [n] y = MatMul(x, b)", (4, 4), False),
        (f"{UNSIGNED} {QDQ} [n] y = Conv(a, b)", (4, 4, 1, 1), False),
        (f"{UNSIGNED} [n] y = QLinearConv(q, s, u, w, s, z, s, u)", (4, 4, 1, 1), True),
        (f"{UNSIGNED} [n] y = QLinearConv<group=4>(q, s, u, w, s, z, s, u)", (4, 1, 3, 3), False),
    ],
)
@pytest.mark.parametrize("largest", [64, -64, 65, -128])
def test_each_form_at_the_edge_of_the_safe_range(body, shape, saturates, largest):
    model = model_with(body, np.full(shape, largest, np.int8))
    assert warned(model) == ["n"] * (saturates and abs(largest) > 64)


@pytest.mark.parametrize(("axis", "expected"), [(0, []), (1, ["n"]), (-1, ["n"])])
def test_a_float_weight_that_the_graph_quantizes(axis, expected):
    weight = np.ones((4, 4), np.float32)
    weight[:2, 3] = 60  # 120 with the last scale, and 7 with any other
    body = f"""{UNSIGNED} a = DequantizeLinear(q, s) v = QuantizeLinear<axis={axis}>(w, each, zs)
        b = DequantizeLinear<axis={axis}>(v, each, zs) [n] y = MatMul(a, b)"""
    assert warned(model_with(body, weight)) == expected


class OneImage(q.CalibrationDataReader):
    def __init__(self):
        self.feeds = iter([{"x": np.linspace(-1, 1, 64, dtype="f").reshape(1, 4, 4, 4)}])

    def get_next(self):
        return next(self.feeds, None)


@pytest.mark.parametrize("form", ["dynamic", q.QuantFormat.QDQ, q.QuantFormat.QOperator])
@pytest.mark.parametrize("reduce_range", [False, True])
def test_what_onnx_runtimes_quantizers_write(tmp_path, form, reduce_range):
    source, result = tmp_path / "float.onnx", tmp_path / "int8.onnx"
    weight = np.random.default_rng(0).normal(size=(4, 4, 1, 1)).astype("f")
    model = model_with("[conv] c = Conv(x, w) r = Relu(c) [dense] y = MatMul(r, each)", weight)
    model.graph.outputs[0].shape = ir.Shape([1, 4, 4])
    ir.save(model, source)
    options = {"reduce_range": reduce_range, "weight_type": q.QuantType.QInt8}
    if form == "dynamic":
        q.quantize_dynamic(source, result, **options)
    else:
        options |= {"activation_type": q.QuantType.QUInt8, "quant_format": form}
        q.quantize_static(source, result, OneImage(), **options)
    expected = ["dense"] if form == "dynamic" else ["conv", "dense"]
    assert [name.split("_")[0] for name in warned(result)] == ([] if reduce_range else expected)
