"""Each hazard is real, is spotted, and is gone after its rewrite. A failure may be good news."""

import re

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.backend.test.case.node import collect_testcases

import onnx_preflight as pf
from onnx_preflight.targets import TARGETS
from support import make_feed, parse
from target_runs import BACKENDS, fault, started

NATIVE = ("openvino", "tract", "mnn")
CONSTANTS = """<int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] three = {3},
    int64[1] back = {-1}, int64[1] top = {MAX}, int64[4] shift = {0, 1, 0, -1}, int64[4] rear = {0, 0, 0, 1},
    int64[1] wide = {8589934592}, int64[1] last3 = {-3}, float[1,1,3] taps = {1, 2, 3},
    float[2,1,2,1] kernels = {1, 2, 3, -4}, float[1,1,1,1] boxed = {1}, int64 hop = {2}, float[4] window = {1, 1, 1, 1}, double tiny = {1e-60}, float[B,"min(N, 1)"] head>"""


def example(body, x=(2, 8), inputs="float[B,N] x", output="float[?,?] y", **more):
    return f"g ({inputs}) => ({output}) {CONSTANTS} {{ {body} }}", {"x": list(x), **more}


FUNCTION = """ <domain: "lab", opset_import: ["": 18]> Twice<k>(a) => (b) { c = Constant<value_float: float = @k>()  b = Mul(a, c) }"""
CALL, SIZES = example("y = lab.Twice<k=2.0>(x)")
COMMON = {
    "contributed-op": example("y = com.microsoft.Inverse(x)", (2, 2)),
    "classical-op": ('<ir_version: 8, opset_import: ["": 13, "ai.onnx.ml": 1]> g (float[B,N] x) => (float[B,N] y) { y = ai.onnx.ml.Binarizer(x) }', {"x": [2, 3]}),
    "function": (CALL + FUNCTION, SIZES),
    "default-input": example("y = Mul(x, gain)", inputs="float[B,N] x, float[1] gain = {2}", gain={"v": [5]}),
    "double": example("d = Cast<to=11>(x)  s = Mul(d, tiny)  r = Sqrt(s)  y = Cast<to=1>(r)"),
    "wide-integer": example("s = Shape(x)  w = Add(s, wide)  y = Div(w, two)", output="int64[2] y"),
    "float16": example("e = Exp(x)  h = Cast<to=10>(e)  y = Cast<to=1>(h)"),
}  # fmt: skip


def recurrent(node, gates=4):
    """A layer with one unit, over three steps."""
    weights = f"float[1,{gates},1] w = {{{', '.join(['0.1', '-0.2', '0.3', '0.4'][:gates])}}}"
    text = f"g (float[T,1,1] x, float[1,1,1] h) => (float[T,1,1,1] y) <{weights}> {{ {node} }}"
    return text, {"x": [3, 1, 1], "h": [1, 1, 1]}


CROPPING = example("y = Pad(x, shift)")
EXAMPLES = {
    ("openvino", "computed-reversal"): example("n = Shape<start=1>(x)  e = Sub(back, n)  t = Slice(x, three, e, one, back)  y = Concat<axis=1>(t, x)"),
    ("openvino", "maybe-cropping-pad"): example("n = Shape<start=1>(x)  d = Sub(n, three)  p = Concat<axis=0>(d, d)  w = Pad(window, p)  y = Mul(x, w)", (2, 2)),
    ("openvino", "unknown-rank"): example("t = Squeeze(x)  y = Neg(t)", output="float[] y"),
    ("openvino", "empty-constant"): example("y = Constant<value = float[0,4] {}>()"),
    ("openvino", "abs-of-dims"): example("s = Shape(x)  d = Sub(s, three)  y = Abs(d)", output="int64[2] y"),
    ("mnn", "lone-conv"): example("y = Conv<strides=[2]>(x, taps)", (1, 1, 9), inputs="float[B,1,N] x", output="float[B,1,?] y"),
    ("mnn", "boxed-number"): example("c = Conv(x, kernels)  t = Neg(c)  y = Add(boxed, t)", (2, 1, 6, 1), inputs="float[B,1,6,1] x", output="float[B,2,5,1] y"),
    ("mnn", "start-before-the-axis"): example("y = Slice(x, last3, top, one)", (2, 2)),
    ("tract", "flattened-dims"): example("y = Flatten<axis=2>(x)"),
    ("tract", "unlike-branches"): example("y = If(c) <then_branch = p () => (float[] u) { u = Neg(x) }, else_branch = q () => (float[] v) { v = Slice(x, one, top) }>", inputs="float[B,N] x, bool c", c={"v": True}),
    ("tract", "unnamed-dims"): example("y = Neg(x)", inputs="float[?,?] x"),
    ("tract", "unreadable-name"): example("y = Neg(x)", inputs='float["batch size",N] x'),
    ("tract", "operand-from-dims"): example("n = Shape<start=1>(x)  y, i = TopK(x, n)"),
    ("tract", "attribute-slice"): ('<ir_version: 4, opset_import: ["": 9]> g (float[B,N] x) => (float[B,?] y) { y = Slice<starts=[1], ends=[-1], axes=[1]>(x) }', {"x": [2, 8]}),
    ("tract", "recurrent-batch"): ("g (float[T,B,1] x) => (float[T,1,B,1] y) <float[1,3,1] w = {1, 2, 3}> { y = GRU<hidden_size=1>(x, w, w) }", {"x": [3, 2, 1]}),
    ("mnn", "pad-value"): ('<ir_version: 5, opset_import: ["": 10]> g (float[B,N] x) => (float[B,?] y) { y = Pad<pads=[0, 2, 0, 0], value=1.5>(x) }', {"x": [2, 5]}),
    ("mnn", "quantized"): ("g (float[B,N] x) => (float[B,N] y) <float s = {0.1}, uint8 z = {128}> { q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  y = Relu(d) }", {"x": [2, 5]}),
    ("mnn", "one-step-lstm"): recurrent('y, a, b = LSTM<hidden_size=1>(x, w, w, "", "", h, h)'),
    ("mnn", "one-step-gru"): recurrent('y, a = GRU<hidden_size=1>(x, w, w, "", "", h)', gates=3),
    ("mnn", "lstm-outputs"): recurrent('y, a = LSTM<hidden_size=1>(x, w, w, "", "", h)'),
    ("mnn", "lstm-option"): recurrent('y, a, b = LSTM<hidden_size=1, direction="reverse">(x, w, w, "", "", h)'),
    ("tract", "sequence"): example("s = SplitToSequence<axis=1>(x, hop)  a = SequenceAt(s, hop)  y = Neg(a)"),
    ("tract", "rounded-dim"): example("u = Concat<axis=2>(x, x)  c = Conv<strides=[2], pads=[1,1]>(u, taps)  y = Concat<axis=1>(x, c)", (1, 1, 5), inputs="float[1,1,N] x", output="float[1,2,?] y"),
    ("tract", "product-of-sums"): ("g (float[B,1,H,W] x) => (float[B,?] y) <float[1,1,2,2] w = {1, 2, 3, 4}, int64[2] t = {0, -1}> { c = Conv(x, w)  y = Reshape(c, t) }", {"x": [2, 1, 3, 4]}),
    ("tract", "unlike-counts"): example("n = Shape<end=1>(x)  t = Concat<axis=0>(n, two, three)  y = Reshape(x, t)", (2, 6), output="float[B,2,3] y"),
    ("tract", "summed-cast"): example("k = Cast<to=7>(x)  s = CumSum(k, one)  y = Cast<to=1>(s)"),
    ("tract", "mel-filters"): ("g (float[B,201] x) => (float[B,128] y) <int64 mels = {128}, int64 width = {400}, int64 rate = {16000}, float low = {0}, float high = {8000}> { m = MelWeightMatrix(mels, width, rate, low, high)  y = MatMul(x, m) }", {"x": [2, 201]}),
    ("tract", "stored-shape"): example("head = Slice(x, zero, one, one)  y = Neg(head)"),
    ("tract", "random-like"): example("r = RandomNormalLike(x)  y = Sub(r, r)"),
    ("tract", "shape-from-data"): example("y = Reshape(x, s)", inputs="float[B,N] x, int64[2] s", s={"v": [4, 4]}),
    ("tract", "int32-dims"): example("s = Shape(x)  n = Cast<to=6>(s)  w = Cast<to=7>(n)  m = ReduceMax(x)  y = Expand(m, w)"),
    ("tract", "unlike-dims"): example("y = Concat<axis=0>(x, w)", inputs="float[B,N] x, float[B,8] w", w=[2, 8]),
    ("tract", "stft-rank"): example("y = STFT(x, hop, window)", output="float[?,?,3,2] y"),
    ("tract", "cropping-pad"): CROPPING,
    ("tract", "varying-pad"): example("n = Shape<start=1>(x)  d = Sub(three, n)  p = Mul(d, rear)  y = Pad(x, p)", (2, 2)),
    ("tract", "stepped-slice"): example("y = Slice(x, one, top, one, two)"),
    ("tract", "unclamped-slice"): example("y = Slice(x, zero, three, one)", (2, 2)),
    ("mnn", "cropping-pad"): CROPPING,
    ("mnn", "maybe-cropping-pad"): example("n = Shape<start=1>(x)  d = Sub(n, three)  p = Mul(d, rear)  y = Pad(x, p)", (2, 2)),
    ("mnn", "stride-past-the-end"): example("y = Slice(x, three, top, one, two)", (2, 2)),
}  # fmt: skip
HAZARDS = {(target, hazard.name): hazard for target in NATIVE for hazard in TARGETS[target].hazards}


def is_spotted(hazard, model):
    facts = pf.analyze(model)
    return any(hazard.is_at(node, facts) for node in model.graph)


@pytest.mark.parametrize(("target", "name"), [key for key in HAZARDS if key[1] != "missing-op"])
def test_hazard(target, name, fault_in):
    hazard, (text, sizes) = HAZARDS[target, name], COMMON.get(name) or EXAMPLES[target, name]
    model = parse(text)
    feeds = [make_feed(model, sizes)]
    assert is_spotted(hazard, model)
    assert fault_in(target, model, feeds)
    if hazard.rewrite:
        after = pf.pipeline(target=target)(model).model
        assert not is_spotted(hazard, after)
        assert fault_in(target, after, feeds) is None


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_missing_ops(tmp_path):
    """On the first of ONNX's own test cases for each op."""
    models = {}
    for case in collect_testcases(None):
        if any(port.type.HasField("optional_type") for port in case.model.graph.input):
            continue  # tract stops at the type
        if len(nodes := case.model.graph.node) == 1 and case.name != "test_scan_sum":  # opset 8
            models.setdefault(nodes[0].op_type, case.model)
    for target in NATIVE:
        with started(BACKENDS[target][1]) as runtime:
            for op in sorted(models.keys() & HAZARDS[target, "missing-op"].ops):
                onnx.save(models[op], tmp_path / "op.onnx")
                said = fault(runtime, tmp_path / "op.onnx", [])
                assert re.search(
                    rf"(Unimplemented\(|operations: |Support: ONNX::){op}", said or ""
                ), (target, op)


def test_mnn_gets_a_single_file(tmp_path):
    model = parse("g (float[N,64] x) => (float[N,64] y) <float[1] w = {0}> { y = MatMul(x, w) }")
    weight, identity = model.graph.initializers["w"], np.eye(64, dtype=np.float32)
    weight.const_value, weight.shape = ir.tensor(identity, name="w"), ir.Shape([64, 64])
    ir.save(model, tmp_path / "in.onnx", external_data="in.data")
    assert pf.check(tmp_path / "in.onnx", target="mnn").warnings

    report = pf.rewrite(tmp_path / "in.onnx", tmp_path / "out.onnx", target="mnn")
    assert len(report.files) == 1 and report.verification.target.verdict == "close"
    assert pf.check(report.files[0], target="mnn", strict=True).ok
