"""Each rule for a `com.microsoft` op against its CPU kernel, and what the quantizer really emits."""

import re

import numpy as np
import onnx_ir as ir
import pytest
from onnxruntime import quantization
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

import onnx_preflight as pf
from onnx_preflight.analysis import Origin, symbols_of
from onnx_preflight.analysis.call import MICROSOFT, RULES
from rule_support import const, filled, runs_checked
from shape_truth import all_values, tracing_session, wrong_claims
from support import feeds_at, needs_new_runtime, parse

pytestmark = needs_new_runtime("has other kernels")

# These rules follow the op's schema alone.
NO_CPU_KERNEL = {
    "BiasAdd",
    "BiasSoftmax",
    "BiasSplitGelu",
    "GemmFastGelu",
    "GroupNorm",
    "QLinearReduceMean",
}

X2, X3, X4, NHWC = "float[A,B] x", "float[A,B,4] x", "float[1,4,A,B] x", "float[1,A,B,4] x"
SCALE = const("s", 0.5, "float") + const("z", 1, "uint8")
Q = SCALE + "q = QuantizeLinear(x, s, z) "
G = filled("g", [4])
PROJECTION = filled("w", [4, 12]) + filled("b", [12])
PAST = "float[1,A,4] x, float[2,1,2,B,2] p"
GROUPED = "float[1,A,16] x, float[1,A,8] k, float[1,1,B,8] p"
TOTAL = "n = Shape<start=1, end=2>(x) m = Shape<start=2, end=3>(p) u = Add(n, m) " + const(
    "o", [1], "int32"
)
WINDOWS = [
    "kernel_shape=[3,2], strides=[2,1]",
    "kernel_shape=[2,3], strides=[2,2], pads=[1,0,1,1], ceil_mode=1",
    'kernel_shape=[3,2], strides=[2,3], auto_pad="SAME_UPPER"',
]


def grouped(total, attributes="", operands="x, k, k, p, p"):
    return (
        f"{TOTAL} t = Cast<to=6>({total}) l = Sub(t, o) "
        f"y, a, b = @GroupQueryAttention<num_heads=2, kv_num_heads=1{attributes}>({operands}, l, t)"
    )


# "@" marks the op under test.
CASES = [
    *((X3, f"y = @{op}(x)") for op in ("FastGelu", "Gelu", "QuickGelu", "Trilu")),
    (X3, G + "y = @BiasGelu(x, g)"),
    (X3, G + "y, , , t = @SkipLayerNormalization(x, x, g)"),
    (X3, G + "y, , , t = @SkipSimplifiedLayerNormalization(x, x, g)"),
    (
        "int32[A,B] x",
        filled("e", [200, 4]) + G + "y, m, t = @EmbedLayerNormalization(x, , e, e, , g, g)",
    ),
    (
        "int32[A,B] x",
        SCALE
        + filled("e", [200, 4], "uint8")
        + filled("g", [4], "uint8")
        + "y, m = @QEmbedLayerNormalization(x, , e, e, , g, g, , s, s, , s, s, z, z, , z, z)",
    ),
    (X3, const("i", [0]) + filled("c", [9, 2]) + "y = @RotaryEmbedding(x, i, c, c)"),
    (
        "float[A,4] x, float[A,2] r",
        filled("w", [2, 8, 4])
        + filled("v", [2, 4, 4])
        + 'y = @MoE<k=1, activation_type="swiglu", swiglu_fusion=1>(x, r, w, , v)',
    ),
    (
        "float[A,4] x, float[A,2] r",
        filled("w", [2, 8, 4], "uint8")
        + filled("s", [2, 8])
        + filled("v", [2, 4, 4], "uint8")
        + filled("t", [2, 4])
        + 'y = @QMoE<k=1, activation_type="swiglu", swiglu_fusion=1, expert_weight_bits=8>(x, r, w, s, , v, t)',
    ),
    # Products
    (X3, "y = @FusedMatMul<transB=1>(x, x)"),
    (X3, "y = @FusedMatMul<transBatchA=1, transBatchB=1, transB=1>(x, x)"),
    (X3, "y = @TransposeMatMul<transA=1>(x, x)"),
    (X2, 'y = @FusedGemm<transA=1, activation="Relu">(x, x)'),
    (X4, filled("w", [3, 4, 2, 2]) + 'y = @FusedConv<activation="Relu">(x, w)'),
    (X3, "i = Cast<to=5>(x) " + filled("w", [4, 5], "int16") + "y = @MatMulInteger16(i, w)"),
    (X3, Q + filled("w", [4, 5], "uint8") + "y = @MatMulIntegerToFloat(q, w, s, s)"),
    (X3, SCALE + filled("w", [4, 5], "uint8") + "y = @DynamicQuantizeMatMul(x, w, s)"),
    (
        "float[A,B,16] x",
        filled("w", [3, 1, 8], "uint8")
        + filled("s", [3])
        + "y = @MatMulNBits<K=16, N=3, bits=4, block_size=16>(x, w, s)",
    ),
    (
        "float[A,B,16] x",
        filled("w", [24], "uint8")
        + filled("s", [3])
        + "y = @MatMulBnb4<K=16, N=3, block_size=16, quant_type=1>(x, w, s)",
    ),
    (X2, Q + "y = @QGemm<transA=1>(q, s, z, q, s, z)"),
    (X2, Q + "y = @QGemm<transB=1>(q, s, z, q, s, z, , s, z)"),
    (
        X3,
        filled("w", [1, 4, 12], "uint8")
        + filled("r", [1, 3, 12], "uint8")
        + filled("s", [1])
        + filled("z", [1], "uint8")
        + "y, h, c = @DynamicQuantizeLSTM<hidden_size=3>(x, w, r, , , , , , s, z, s, z)",
    ),
    # Quantized
    (X3, SCALE + "y = @QuantizeLinear(x, s, z)"),
    (X3, Q + "y = @DequantizeLinear(q, s, z)"),
    *(
        (X3, Q + f"y = @{op}(q, s, z, s, z)")
        for op in ("QLinearLeakyRelu", "QLinearSigmoid", "QLinearSoftmax<opset=13>")
    ),
    *(
        (X2, Q + f"t = Transpose(q) y = @{op}(q, s, z, t, s, z, s, z)")
        for op in ("QLinearAdd", "QLinearMul")
    ),
    (
        X2,
        Q
        + filled("c", [2, 1, 1], "bool")
        + "t = Transpose(q) y = @QLinearWhere(c, q, s, z, t, s, z, s, z)",
    ),
    (X2, Q + filled("w", [2, 3], "uint8") + "y = @QLinearConcat<axis=-1>(s, z, q, s, z, w, s, z)"),
    *(
        (x, Q + f"y = @{op}channels_last={int(x == NHWC)}>(q, s, z, s, z)")
        for x in (X4, NHWC)
        for op in ("QLinearGlobalAveragePool<", *(f"QLinearAveragePool<{w}, " for w in WINDOWS))
    ),
    *((NHWC, Q + f"y = @NhwcMaxPool<{window}>(q)") for window in WINDOWS),
    *(
        (
            x,
            Q
            + filled("w", [3, 4, 2, 3], "uint8")
            + f"y = @QLinearConv<channels_last={int(x == NHWC)}>(q, s, z, w, s, z, s, z)",
        )
        for x in (X4, NHWC)
    ),
    *(
        (
            "int64[A,B] x",
            filled("w", [99, 16], "uint8")
            + filled("s", [99, 8 // bits])
            + f"y = @GatherBlockQuantized<bits={bits}, block_size=16>(w, x, s)",
        )
        for bits in (4, 8)
    ),
    # Attention
    (X3, PROJECTION + "y = @Attention<num_heads=2>(x, w, b)"),
    (X3, PROJECTION + "y = @Attention<num_heads=2, qkv_hidden_sizes=[2,2,8]>(x, w, b)"),
    (PAST, PROJECTION + "y, c = @Attention<num_heads=2, unidirectional=1>(x, w, b, , p)"),
    (
        X3,
        PROJECTION
        + const("n", [0], "int32")
        + "y, c = @Attention<num_heads=2, past_present_share_buffer=1>(x, w, b, , , , n)",
    ),
    (
        PAST,
        Q
        + filled("w", [4, 12], "uint8")
        + filled("b", [12])
        + "y, c = @QAttention<num_heads=2>(q, w, b, s, s, , z, z, p)",
    ),
    (
        "float[1,A,4] x, float[1,2,B,2] p",
        "y, k, v = @MultiHeadAttention<num_heads=2>(x, x, x, , , , p, p)",
    ),
    ("float[1,A,4] x, float[1,2,B,2] p", "y, k, v = @MultiHeadAttention<num_heads=2>(x, p, p)"),
    *(
        (
            "float[1,A,4] x",
            filled("p", [1, 2, 20, 2])
            + const("n", [0], "int32")
            + f"y, k, v = @MultiHeadAttention<num_heads=2>(x, x, x, , , , {past}, n)",
        )
        for past in ("p, p", ", ")
    ),
    (GROUPED, grouped("n")),
    (GROUPED, grouped("u")),
    (GROUPED, grouped("n", operands="x, k, k, , ")),
    (GROUPED, "j = Concat<axis=2>(x, k, k) " + grouped("u", operands="j, , , p, p")),
    (GROUPED, grouped("u", ", local_window_size=3, sliding_window_cache=1")),
]


def op_of(body):
    return re.search(r"@(\w+)", body)[1]


@pytest.mark.parametrize(("inputs", "body"), CASES, ids=[op_of(body) for _, body in CASES])
def test_the_rule_agrees_with_the_kernel(inputs, body):
    # Some kernels crash on an empty input or result, and would take the test process with them.
    sizes = (2, 3, 8) if "kernel_shape" in body else (1, 2, 3, 8)
    assert runs_checked(inputs, body.replace("@", f"{MICROSOFT}."), sizes=sizes)


def test_every_rule_has_a_case_or_no_kernel():
    with_rule = {op for domain, op in RULES if domain == MICROSOFT}
    on_cpu = {
        kernel.op_name
        for kernel in get_all_opkernel_def()
        if (kernel.domain, kernel.provider) == (MICROSOFT, "CPUExecutionProvider")
    }
    assert with_rule & on_cpu == {op_of(body) for _, body in CASES}
    assert with_rule - on_cpu == NO_CPU_KERNEL


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self._feeds = iter(feeds)

    def get_next(self):
        return next(self._feeds, None)


def network():
    """Each kind of op that the quantizer replaces."""
    model = parse("""g (float[N,2,H,6] x) => (float[?,?] y, float[?,?,?,?] h)
        <float[2,2,1,3] k, float[4,3] w, float[3,3] v, float[1,8,6] a, float[1,8,2] b,
         int64[3] steps = {0, -1, 6}, bool[3] keep = {1, 0, 1}> {
        c = Conv<pads=[0,1,0,1]>(x, k) l = LeakyRelu(c) s = Sigmoid(c) m = Mul(l, s) d = Add(m, c)
        j = Concat<axis=1>(d, s) p = AveragePool<kernel_shape=[2,2], strides=[2,2]>(j)
        g = GlobalAveragePool(p) f = Flatten(g) e = Gemm(f, w) t = MatMul(e, v) u = Softmax(t)
        y = Where(keep, u, e) r = Reshape(x, steps) h = LSTM<hidden_size=2>(r, a, b) }""")
    rng = np.random.default_rng(0)
    shapes = {"k": (2, 2, 1, 3), "w": (4, 3), "v": (3, 3), "a": (1, 8, 6), "b": (1, 8, 2)}
    for value in {value for node in model.graph for value in node.inputs if value.name in shapes}:
        value.const_value = ir.tensor(rng.random(shapes[value.name], "f"), name=value.name)
        model.graph.register_initializer(value)
    return model


@pytest.mark.parametrize(
    ("form", "emitted"),
    [
        ("QOperator", {"QGemm", "QLinearAveragePool", "QLinearConcat", "QLinearWhere"}),
        ("QDQ", {"QuantizeLinear", "DequantizeLinear"}),
        ("dynamic", {"ConvInteger", "DynamicQuantizeLSTM", "MatMulInteger"}),
    ],
)
def test_no_shape_is_lost_to_the_quantizer(form, emitted, tmp_path):
    source, target = tmp_path / "float.onnx", tmp_path / "quantized.onnx"
    ir.save(network(), source)
    feeds = list(feeds_at(network(), (2, 5)))
    unsigned = {"weight_type": quantization.QuantType.QUInt8}
    if form == "dynamic":
        quantization.quantize_dynamic(source, target, **unsigned)
    else:
        quantization.quantize_static(
            source,
            target,
            Calibration(feeds[:1]),
            quantization.QuantFormat[form],
            activation_type=quantization.QuantType.QUInt8,
            extra_options={"ForceQuantizeNoInputCheck": True},
            **unsigned,
        )
    model = ir.load(target)
    assert emitted <= {node.op_type for node in model.graph}
    analysis, session = pf.analyze(model), tracing_session(ir.to_proto(model))
    for dims in analysis.shapes.values():
        assert dims is not None and all(s.origin is Origin.INPUT for s in symbols_of(dims))
    for feed in feeds:
        assert not wrong_claims(model, analysis, feed, all_values(session, feed))
