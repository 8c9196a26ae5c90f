"""Each rule against ONNX Runtime, over its attributes and over sizes from 0 up."""

import itertools
import os
import random

import pytest

import onnx_preflight as pf
from rule_support import const, filled, runs_checked
from support import OLD_RUNTIME, needs_new_runtime, rewritten

SCALE = int(os.environ.get("PREFLIGHT_SCALE", "1"))
TRANSPOSED = pytest.param("ConvTranspose", marks=needs_new_runtime("crashes on some"))


@pytest.mark.parametrize("op", ["Conv", TRANSPOSED, "MaxPool", "AveragePool", "LpPool"])
def test_sliding_windows(op):
    rng, runs = random.Random(op), 0
    for _ in range(60 * SCALE):
        kernel, stride, dilation = rng.randint(1, 4), rng.randint(1, 4), rng.choice([1, 1, 2])
        mode = rng.choice(["NOTSET"] * 3 + ["VALID", "SAME_UPPER", "SAME_LOWER"])
        attrs = f'kernel_shape=[{kernel}], strides=[{stride}], dilations=[{dilation}], auto_pad="{mode}"'
        attrs += f", pads={[rng.randrange(kernel), rng.randrange(kernel)]}" * (mode == "NOTSET")
        attrs += f", ceil_mode={rng.randint(0, 1)}" * ("Pool" in op)
        attrs += f", output_padding=[{rng.randrange(stride)}]" * (op == "ConvTranspose")
        body = filled("w", [2, 2, kernel]) + f"y = {op}<{attrs}>(x{', w' * ('Conv' in op)})"
        opset = rng.choice([19, 22])
        runs += runs_checked("float[1,2,N] x", body, opset=opset)
        # At a static size our annotation meets ONNX's inference, which must not stop the load.
        static = f"g (float[1,2,{rng.randint(1, 9)}] x) => (z) {{ {body} n = Neg(y) z = Shape(n) }}"
        if runs_checked(static[3 : static.index(")")], body, opset=opset):
            rewritten(
                pf.pipeline(), static.replace("(z)", "(int64[3] z, float[?,?,?] n)"), opset=opset
            )
    assert runs > 150


def test_slices():
    bounds = [-(2**63), -(10**9), -4, -1, 0, 1, 3, 2**31 - 1, 2**63 - 2]
    for start, end, step in itertools.product(bounds, bounds, [1, 3, -1, -2]):
        body = const("s", [start]) + const("e", [end]) + const("a", [0]) + const("p", [step])
        ambiguous = step < 0 and end == 2**31 - 1
        assert runs_checked(
            "float[N] x",
            body + "y = Slice(x, s, e, a, p)",
            sizes=(0, 1, 2, 5),
            complete=not ambiguous,
        )


X2, X3, X4 = "float[A,B] x", "float[A,B,4] x", "float[1,4,A,B] x"
QUANTIZED = const("s", 0.5, "float") + const("z", 1, "uint8") + "q = QuantizeLinear(x, s, z) "
CASES = [
    *(
        (X4, const("s", [1, 1, scale, 2], "float") + "y = Resize(x, , s)")
        for scale in (0.1, 0.6, 1.0, 1.7, 3.0)
    ),
    (X4, const("s", [0.75], "float") + "y = Resize<axes=[-1]>(x, , s)"),
    *(
        (
            X4,
            const("s", [7, 5])
            + f'y = Resize<axes=[2,3], keep_aspect_ratio_policy="{p}">(x, , , s)',
        )
        for p in ("stretch", "not_larger", "not_smaller")
    ),
    (X2, const("p", [1, -2]) + const("a", [-1]) + "y = Pad(x, p, , a)"),
    (X2, const("p", [0, 2, 0, 3]) + 'y = Pad<mode="reflect">(x, p)'),
    (X2, const("p", [0, 2, 0, 3]) + 'y = Pad<mode="edge">(x, p)'),
    (X2, "a, b, y = Split<axis=1, num_outputs=3>(x)"),
    (X2, const("s", [1, 2]) + "a, y = Split(x, s)"),
    (X2, const("r", [2, 0]) + "y = Tile(x, r)"),
    (X2, const("k", [2]) + "v, y = TopK(x, k)"),
    (X2, const("t", [0, -1, 2]) + "y = Reshape(x, t)"),
    (
        X3,
        "s = Shape<end=1>(x) "
        + const("m", [-1])
        + "t = Concat<axis=0>(m, s) y = Reshape<allowzero=1>(x, t)",
    ),
    (X3, "y = Flatten<axis=-1>(x)"),
    (X3, const("a", [0, -1]) + "y = ReduceL2<keepdims=0>(x, a)"),
    (X3, "y = ArgMin<axis=1>(x)"),
    (X3, filled("g", [4]) + "n, m, y = LayerNormalization(x, g)"),
    (X4, "y = SpaceToDepth<blocksize=2>(x)"),
    (X4, "y = DepthToSpace<blocksize=2>(x)"),
    (X4, "y = GlobalMaxPool(x)"),
    (X4, const("s", [3]) + "y = CenterCropPad<axes=[2]>(x, s)"),
    (
        X4,
        "p, i = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x) y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(p, i)",
    ),
    (X4, filled("g", [1, 3, 2, 2]) + "y = GridSample(x, g)"),
    (X4, filled("w", [6, 2, 1, 1]) + "y = Conv<group=2>(x, w)"),
    (X4, filled("w", [4, 3, 2, 2]) + "y = ConvTranspose<group=2, strides=[2,2]>(x, w)"),
    (
        X4,
        QUANTIZED + filled("w", [3, 4, 2, 2], "uint8") + "y = QLinearConv(q, s, z, w, s, z, s, z)",
    ),
    (X4, QUANTIZED + filled("w", [3, 4, 2, 2], "uint8") + "y = ConvInteger(q, w)"),
    (X3, QUANTIZED + filled("w", [4, 5], "uint8") + "y = QLinearMatMul(q, s, z, w, s, z, s, z)"),
    (
        X3,
        "q, s, z = DynamicQuantizeLinear(x) "
        + filled("w", [4, 5], "uint8")
        + "y = MatMulInteger(q, w)",
    ),
    (X3, QUANTIZED + "y = DequantizeLinear(q, s, z)"),
    (X2 + ", float[C] v", "y = MatMul(x, v)"),
    (X2 + ", float[C] v", "y = Add(x, v)"),
    (X2 + ", float[2,C] v", "y = Concat<axis=0>(x, v)"),
    (X2, "y = Gemm<transA=1>(x, x)"),
    *(
        (X3, f'y = Einsum<equation="{e}">(x, x)')
        for e in ("abc,adc->abd", "...bc,...dc", "zbc,dec")
    ),
    (
        X3,
        filled("w", [2, 12, 4])
        + filled("r", [2, 12, 3])
        + 'y, h, c = LSTM<hidden_size=3, direction="bidirectional">(x, w, r)',
    ),
    (X3, filled("w", [1, 9, 4]) + filled("r", [1, 9, 3]) + "y, h = GRU<hidden_size=3>(x, w, r)"),
    ("float[A,B,1] x", const("s", 2) + const("n", 4) + "y = STFT(x, s, , n)"),
    ("float[A,B,1] x", const("s", 3) + filled("w", [5]) + "y = STFT<onesided=0>(x, s, w)"),
    ("float[2,B,1] x", "y = DFT<onesided=1>(x)"),
    ("float[2,B,2] x", const("n", 6) + const("a", 1) + "y = DFT<inverse=1>(x, n, a)"),
    (X2, "n = Size(x) y = HannWindow(n)"),
    (
        X2,
        "n = Size(x) f = Cast<to=1>(n) "
        + const("a", 0, "float")
        + const("d", 0.3, "float")
        + "y = Range(a, f, d)",
    ),
    ("int64[A] x", const("d", 4) + const("v", [0, 1], "float") + "y = OneHot<axis=0>(x, d, v)"),
    (X3, filled("i", [2, 1], "int64") + "y = GatherND(x, i)"),
    (X3, const("s", 3) + const("i", 1) + "q = SplitToSequence<axis=2>(x, s) y = SequenceAt(q, i)"),
    (
        X2,
        "q = SequenceConstruct(x, x) r = SequenceInsert(q, x) y = ConcatFromSequence<axis=1, new_axis=1>(r)",
    ),
    (X2, "q = SplitToSequence<keepdims=0>(x) y = ConcatFromSequence<axis=0, new_axis=1>(q)"),
    (X3, filled("g", [4]) + "y = SimplifiedLayerNormalization(x, g)"),
]


@pytest.mark.parametrize(("inputs", "body"), CASES, ids=lambda text: text.rpartition(" = ")[2][:30])
def test_shape_follows_from_the_inputs(inputs, body):
    # Some kernels crash on empty tensors, which would take the test process with them.
    robust = not any(op in body for op in ("LSTM", "GRU", "DFT", "Einsum", "Quant", "Unpool"))
    if OLD_RUNTIME and ("Unpool" in body or "Resize<axes=[-1]" in body):
        pytest.skip("an older ONNX Runtime cannot run this")
    robust = robust and not (OLD_RUNTIME and ("TopK" in body or "ReduceL2" in body))
    assert runs_checked(inputs, body, sizes=(0, 1, 2, 3, 8)[not robust :])


@pytest.mark.parametrize(
    "inputs", ["float[1,A,8] q, float[1,B,4] k", "float[1,2,A,4] q, float[1,1,B,4] k"]
)
def test_attention_with_a_cache(inputs):
    heads = "<q_num_heads=2, kv_num_heads=1>" * ("A,8" in inputs)
    body = f"y, a, b, c = Attention{heads}(q, k, k, , p, p)"
    assert runs_checked(inputs + ", float[1,1,P,4] p", body, opset=23, sizes=(1, 2, 3))


@pytest.mark.parametrize(
    "body",
    [
        "y = NonZero(x)",
        "y, a, b, c = Unique(x)",
        "y, a, b, c = Unique<axis=1>(x)",
        const("c", [1, 0, 1], "bool") + "y = Compress<axis=0>(x, c)",
        "y = Squeeze(x)",
    ],
)
def test_lengths_that_depend_on_data_stay_within_their_range(body):
    assert runs_checked(X2, body, sizes=(1, 2, 5), complete=False)


@needs_new_runtime("cannot run some")
@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
@pytest.mark.parametrize("axes", [[0, 1], [-2, 1]])
def test_resize_to_a_box_that_may_be_empty(policy, axes):
    body = const("k", [2, 3]) + "s = Shape(x) b = Mul(s, k) "
    body += f'y = Resize<axes={axes}, keep_aspect_ratio_policy="{policy}">(x, , , b)'
    assert runs_checked(X2, body, sizes=(0, 1, 3, 8), complete=False) == 16


def test_a_product_that_overflows_on_the_way_to_zero():
    body = const("k", [2**62] * 20 + [0]) + "y = ReduceProd(k)"
    assert runs_checked(X2, body, sizes=(1,))
