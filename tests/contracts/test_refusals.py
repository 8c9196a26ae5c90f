"""A rule may tie or fix a size only if the kernel refuses all others.

Each case gives an op operands that suit it. Every axis is then a dim of its own, and one or two
of the sizes are changed. Wherever the kernel still runs, the analysis must be right.
"""

import itertools
import re

import numpy as np
import onnx_ir as ir
import pytest

import onnx_preflight as pf
from shape_truth import all_values, tracing_session, wrong_claims
from support import needs_new_runtime, parse

pytestmark = needs_new_runtime("has other kernels")

SIZES = {"O": 1, "B": 2, "H": 2, "Q": 3, "K": 5, "P": 4, "S": 9, "T": 7, "D": 8, "W": 16, "V": 6}
QKV4, QKV3 = "q:B,H,Q,D k:B,H,K,D v:B,H,K,V", "q:B,Q,W k:B,K,W v:B,K,W"
PAST = " pk:B,H,P,D pv:B,H,P,D"
HEADS = "<q_num_heads=2, kv_num_heads=2>"
SCALE = "s = Constant<value=float {0.5}>() z = Constant<value=uint8 {1}>() "
MS = "com.microsoft."
CRASH_IF_EMPTY = r"MultiHeadAttention|QAttention|SkipLayerNorm|Conv\(|STFT|LSTM"


def ints(name, values, dtype="int64"):
    kind = f"{dtype}[{len(values)}]" if isinstance(values, list) else dtype
    return f"{name} = Constant<value={kind} {{{str(values).strip('[]')}}}>() "


ATTENTION = [
    (QKV4, "y = Attention(q, k, v)"),
    (QKV4 + " m:B,H,Q,K", "y = Attention(q, k, v, m)"),
    (QKV4 + " m:H,Q,K:bool", "y = Attention(q, k, v, m)"),
    (QKV4 + " m:Q,K", "y, , , w = Attention(q, k, v, m)"),
    (QKV3 + PAST + " m:B,1,Q,S", f"y, a, b = Attention{HEADS}(q, k, v, m, pk, pv)"),
    ("q:B,4,Q,8 k:B,2,K,8 v:B,2,K,6 m:B,O,Q,K", "y = Attention<is_causal=1>(q, k, v, m)"),
    ("q:B,H,Q,8 k:B,1,K,8 v:B,1,K,6 m:B,H,Q,K", "y, a, b, w = Attention(q, k, v, m)"),
    ("q:B,Q,16 k:B,K,16 v:B,K,16 m:B,H,Q,K", f"y = Attention{HEADS}(q, k, v, m)"),
    (
        "q:B,Q,16 k:1,K,16 v:1,K,16 pk:1,2,P,8 pv:1,2,P,8",
        f"y, a, b = Attention{HEADS}(q, k, v, , pk, pv)",
    ),
]
CASES = [
    *((opset, *case) for opset in (24, 25) for case in ATTENTION),
    *((opset, QKV4 + " m:Q,K n:B:int64", "y = Attention(q, k, v, m, , , n)") for opset in (24, 25)),
    (25, "q:B,2,Q,8 k:B,2,K,8 v:B,2,K,8 n:B:int64", "y = Attention<is_causal=1>(q, k, v, , , , n)"),
    (23, "q:B,2,Q,8:double k:B,2,K,8:double v:B,2,K,8:double m:Q,K:bool", "y = Attention(q, k, v, m)"),
    (23, "x:B,Q,D g:D", "y = RMSNormalization(x, g)"),
    (23, "x:B,Q,D g:B,Q,D", "y = RMSNormalization(x, g)"),
    (21, "x:B,P,Q g:P", "y = GroupNormalization<num_groups=2>(x, g, g)"),
    (23, "x:B,H,Q,D c:B,Q,4", "y = RotaryEmbedding(x, c, c)"),
    (24, "c:B,H,S,D u:B,H,Q,D", "y = TensorScatter(c, u)"),
    (18, "x:B,Q,D g:B,Q,D", "y = LayerNormalization(x, g)"),
    (18, "x:B,Q,D:double g:B,Q,D:double", "y = PRelu(x, g)"),
    (18, "x:B,Q l:O", "y = Clip(x, l)"),
    (18, "x:Q,B,D w:1,12,D r:1,12,3 h:1,B,3", "y, a = LSTM<hidden_size=3>(x, w, r, , , h, h)"),
    (23, "x:B,H,Q,D c:S,4 i:B,Q:int64", "y = RotaryEmbedding(x, c, c, i)"),
    *((18, *case) for case in [
        (QKV3, f"y = {MS}MultiHeadAttention<num_heads=2>(q, k, v)"),
        ("q:B,Q,W k:B,H,K,D v:B,H,K,D", f"y = {MS}MultiHeadAttention<num_heads=2>(q, k, v)"),
        (QKV3 + " m:B,K:int32", f"y = {MS}MultiHeadAttention<num_heads=2>(q, k, v, , m)"),
        (QKV3 + " m:B,Q,K:int32", f"y = {MS}MultiHeadAttention<num_heads=2>(q, k, v, , m)"),
        (QKV3 + " m:B,H,Q,K", f"y = {MS}MultiHeadAttention<num_heads=2>(q, k, v, , , m)"),
        ("q:B,Q,16 k:B,K,16 v:B,K,16" + PAST + " m:B,S:int32", f"y, a, b = {MS}MultiHeadAttention<num_heads=2>(q, k, v, , m, , pk, pv)"),
        ("q:B,3,16 k:B,3,16 v:B,3,16 pk:B,H,4,8 pv:B,H,4,8 l:B:int32 m:B,H,Q,T", ints("t", 7, "int32") + f"y, a, b = {MS}GroupQueryAttention<num_heads=2, kv_num_heads=2>(q, k, v, pk, pv, l, t, , , , m)"),
        ("x:B,Q,D w:D,48 c:48 m:B,Q:int32", f"y = {MS}Attention<num_heads=2>(x, w, c, m)"),
        ("x:B,Q,D w:D,48 c:48 m:B,Q,T:int32 p:2,B,H,P,D", f"y, a = {MS}Attention<num_heads=2>(x, w, c, m, p)"),
        ("x:B,Q,D:uint8 w:D,48:uint8 c:48 m:B,Q:int32", SCALE + f"y = {MS}QAttention<num_heads=2>(x, w, c, s, s, m)"),
        ("i:B,Q:int32 e:S,8 p:T,8 g:8", f"y, m = {MS}EmbedLayerNormalization(i, , e, p, , g, g)"),
        ("x:B,Q,D k:B,Q,D g:D", f"y, , , t = {MS}SkipLayerNormalization(x, k, g)"),
        ("x:B,Q,D g:D", f"y = {MS}BiasGelu(x, g)"),
        ("x:B,Q,D g:D", "y = LayerNormalization(x, g)"),
        ("x:B,Q,D g:D", "y = PRelu(x, g)"),
        ("a:B,Q,D b:B,D,K", "y = MatMul(a, b)"),
        ("a:Q,D b:D", "y = MatMul(a, b)"),
        ("a:D b:B,D,K", "y = MatMul(a, b)"),
        ("a:B,Q,D b:D,K", "y = MatMul(a, b)"),
        ("a:B,Q,D:uint8 b:B,D,K:uint8", "y = MatMulInteger(a, b)"),
        ("a:B,Q,D:uint8 b:D,K:uint8", SCALE + "y = QLinearMatMul(a, s, z, b, s, z, s, z)"),
        ("a:B,Q,D b:B,K,D", f"y = {MS}FusedMatMul<transB=1>(a, b)"),
        ("a:Q,D b:K,D c:Q,K", "y = Gemm<transB=1>(a, b, c)"),
        ("a:B,Q,D b:B,D,K", 'y = Einsum<equation="bqd,bdk->bqk">(a, b)'),
        ("a:B,Q,D b:B,D", 'y = Einsum<equation="...qd,...d->...q">(a, b)'),
        ("a:Q,Q", 'y = Einsum<equation="ii->i">(a)'),
        ("a:B,Q b:B,Q c:B,Q", "y = Sum(a, b, c)"),
        ("a:B,Q b:B,Q c:B,Q", "y = Max(a, b, c)"),
        ("a:B,Q:bool b:B,Q c:B,Q", "y = Where(a, b, c)"),
        ("a:B,Q b:B,Q", "t = Shape(b) y = Expand(a, t)"),
        ("a:B,P,D b:B,Q,D", "y = Concat<axis=1>(a, b)"),
        ("a:B,P b:B,Q c:B,K", "y = Concat<axis=1>(a, b, c)"),
        ("a:B,P:uint8 b:B,Q:uint8", SCALE + f"y = {MS}QLinearConcat<axis=1>(s, z, a, s, z, b, s, z)"),
        ("a:B,P b:B,Q", "l = SequenceConstruct(a, b) y = ConcatFromSequence<axis=1>(l)"),
        ("a:B,P b:B,P", "l = SequenceConstruct(a, b) y = ConcatFromSequence<axis=1, new_axis=1>(l)"),
        ("a:B,V b:P,Q", "t = Shape(b) y = Reshape(a, t)"),
        ("a:B,V b:P,Q", "t = Shape(b) y = Reshape<allowzero=1>(a, t)"),
        ("a:B,O,Q", ints("t", [1]) + "y = Squeeze(a, t)"),
        ("a:B,K", ints("t", [2, 3]) + "y, w = Split<axis=1>(a, t)"),
        ("a:B,V", "y, w, u = Split<axis=1, num_outputs=3>(a)"),
        ("a:B,K", ints("t", [2, 3]) + "l = SplitToSequence<axis=1>(a, t) y = ConcatFromSequence<axis=1>(l)"),
        ("a:B,Q", ints("t", [3]) + "y, i = TopK(a, t)"),
        ("a:Q,B", ints("t", [2]) + "y = Gather(a, t)"),
        ("a:Q,B", ints("t", [2]) + "y = Gather<axis=0>(a, t) w = GatherND(a, t)"),
        ("a:B,Q i:B,K:int64", "y = GatherElements<axis=1>(a, i)"),
        ("a:B,Q,D i:B,1:int64", "y = GatherND<batch_dims=1>(a, i)"),
        ("a:B,Q", ints("t", [0, 2, 0, -1]) + 'y = Pad<mode="edge">(a, t)'),
        ("a:B,Q", ints("t", [0, -2, 0, -1]) + "y = Pad(a, t)"),
        ("a:B,H,P,P", "y = SpaceToDepth<blocksize=2>(a)"),
        ("a:B,D,Q,Q", "y = DepthToSpace<blocksize=2>(a)"),
        ("a:B,P,Q w:V,P,Q", "y = Conv(a, w)"),
        ("a:B,P,Q:uint8 w:V,P,Q:uint8", "y = ConvInteger(a, w)"),
        ("a:B,P,Q w:P,V,Q", "y = ConvTranspose<pads=[2,2]>(a, w)"),
        ("a:B,P,Q", "y = MaxPool<kernel_shape=[3]>(a)"),
        ("a:B,D,1 w:D", ints("t", 2) + "y = STFT(a, t, w)"),
        ("a:B,Q", ints("t", [1]) + "y = ReduceSum<keepdims=1>(a, t) w = ReduceMax<keepdims=0>(a, t)"),
        ("a:B,Q", "y = ArgMax<axis=1>(a)"),
        ("a:B,H,Q,K g:B,P,V,2", "y = GridSample(a, g)"),
        ("a:B,Q,K g:Q", "y = BatchNormalization(a, g, g, g, g)"),
        ("a:Q,B b:Q,K", "y, w = Scan<num_scan_inputs=2, body = f (c, d) => (e, h) { e = Neg(c) h = Neg(d) }>(a, b)"),
    ]),
]  # fmt: skip


def operands(text):
    """From `name:dims[:type]`: each operand's name, type and letters."""
    for operand in text.split():
        name, dims, dtype = f"{operand}:float".split(":")[:3]
        yield name, dtype, dims.split(",")


def variants(letters):
    """Sizes for the axes: one is changed, and perhaps all that have some letter are 0 or 1."""
    usual = [SIZES.get(letter) or int(letter) for letter in letters]
    starts = [usual]
    for chosen, size in itertools.product(filter(SIZES.get, dict.fromkeys(letters)), (0, 1)):
        starts.append([size if letter == chosen else n for letter, n in zip(letters, usual)])
    for start in starts:
        yield tuple(start)
        for axis, size in enumerate(start):
            others = {0, 1, max(size - 1, 0), size + 1, 2 * size}
            for other in () if letters[axis].isdigit() else others:
                yield (*start[:axis], other, *start[axis + 1 :])


@pytest.mark.parametrize(("opset", "text", "body"), CASES)
def test_a_rule_asks_no_more_than_its_kernel(opset, text, body):
    ports = list(operands(text))
    inputs = ", ".join(
        f"{dtype}[{re.sub('[A-Z]', '?', ','.join(dims))}] {name}" for name, dtype, dims in ports
    )
    made = re.findall(r"\w+", re.findall(r"(y[\w, ]*) =", body)[-1])
    made += ["w"] * (" w = " in body and "w" not in made)
    model = parse(f"g ({inputs}) => ({', '.join(made)}) {{ {body} }}", opset=opset, ir_version=11)
    analysis, session = pf.analyze(model), tracing_session(ir.to_proto(model))
    runs = 0
    for sizes in dict.fromkeys(variants([letter for *_, dims in ports for letter in dims])):
        left = iter(sizes)
        feed = {
            name: np.ones([next(left) for _ in dims], dtype.replace("float", "float32"))
            for name, dtype, dims in ports
        }
        if "l" in feed:
            feed["l"] *= 6
        if 0 in sizes and re.search(CRASH_IF_EMPTY, body):
            continue
        try:
            values = all_values(session, feed)
        except Exception:  # the kernel refuses these sizes
            continue
        runs += 1
        dims = {axis.dim: feed[axis.input].shape[axis.axis] for axis in analysis.input_axes}
        shapes = {name: array.shape for name, array in feed.items()}
        assert all(needed.holds(dims) for needed in analysis.requirements), shapes
        assert not wrong_claims(model, analysis, feed, values), shapes
    assert runs
