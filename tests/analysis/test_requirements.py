"""What indexing and attention need of the sizes, against what ONNX Runtime accepts."""

import itertools
import random

import numpy as np
import onnx_ir as ir
import pytest

import onnx_preflight as pf
from onnx_preflight.dims import dim_names, input_axes
from shape_truth import all_values, tracing_session, wrong_claims
from support import needs_new_runtime, parse


def outcomes(model, choices):
    """For each choice of sizes: whether it runs, and whether it meets the requirements."""
    analysis, session = pf.analyze(model), tracing_session(ir.to_proto(model))
    for sizes in choices:
        feed = {
            value.name: np.ones([sizes.get(d, d) for d in input_axes(value)], value.dtype.numpy())
            for value in model.graph.inputs
        }
        dims = {axis.dim: feed[axis.input].shape[axis.axis] for axis in analysis.input_axes}
        met = all(requirement.holds(dims) for requirement in analysis.requirements)
        try:
            values = all_values(session, feed)
        except Exception:
            yield sizes, False, met
        else:
            assert not wrong_claims(model, analysis, feed, values)
            yield sizes, True, met


def assert_exact(model, choices, excused=lambda sizes: 0 in sizes.values()):
    """The requirements are met just where the model runs. It may fail on empty tensors too."""
    found = list(outcomes(model, choices))
    assert {ran for _, ran, _ in found} == {True, False}
    for sizes, ran, met in found:
        assert ran == met or (met and excused(sizes)), sizes


def positions(body):
    return parse(f"""g (float[B,T] x, float[P] past, float[B,S] mask) => (y)
        <int64 zero = {{0}}, int64 one = {{1}}, int64 two = {{2}}, int64[1] front = {{0}},
         int64[1] back = {{-1}}, int64[1] second = {{1}}, float[5] table = {{0, 1, 2, 3, 4}},
         int64[1,300] stored = {{{str(list(range(2, 302)))[1:-1]}}}> {{
        dims = Shape(x) b = Gather(dims, zero) t = Gather(dims, one) p = Size(past) n = Add(p, t)
        new = Range(p, n, one) all = Range(zero, n, one) batch = Range(zero, b, one)
        rows = Unsqueeze(batch, back) {body} }}""")


INDEXING = {
    "range": "y = Gather(table, new)",
    "offset": "r = Range(zero, t, one) i = Add(r, p) y = Gather(table, i)",
    "stride": "i = Range(one, n, two) y = Gather(table, i)",
    "falling": "i = Range(n, p, back) y = Gather(table, i)",
    "negative": "i = Sub(back, all) y = Gather(table, i)",
    "scalar": "i = Sub(n, two) y = Gather(past, i)",
    "moved": "u = Unsqueeze(new, front) e = Expand(u, dims) i = Transpose(e) y = Gather(table, i)",
    "int32": "i = Cast<to=6>(new) y = Gather(table, i)",
    "clamped": "i = Min(all, p) y = Gather(table, i)",
    "joined": "r = Range(zero, p, one) i = Concat<axis=0>(r, batch) y = Gather(table, i)",
    "stored": "e = Shape<start=1>(x) i = Slice(stored, front, e, second) y = Gather(table, i)",
    "distances": "u = Unsqueeze(new, back) i = Sub(u, all) y = Gather(table, i)",
    "flat mask": """d = Shape<start=1>(mask) o = Mul(rows, d) i = Add(all, o) f = Reshape(mask, back)
        y = Gather(f, i)""",
    "elements": "u = Unsqueeze(all, front) y = GatherElements<axis=1>(mask, u)",
    "elements across": "i = Expand(zero, dims) y = GatherElements(mask, i)",
    "one column": "i = Unsqueeze(all, back) m = Transpose(mask) y = GatherND(m, i)",
    "two columns": """m = Max(rows, all) s = Shape(m) r = Expand(rows, s) c = Expand(all, s)
        ru = Unsqueeze(r, back) cu = Unsqueeze(c, back) i = Concat<axis=-1>(ru, cu)
        y = GatherND(mask, i)""",
}
GRID = [
    dict(zip("BTPS", sizes))
    for sizes in itertools.product((0, 1, 2), *[(0, 1, 2, 4, 6)] * 2, (0, 3, 6))
]


@pytest.mark.parametrize("name", INDEXING)
@needs_new_runtime("treats an empty table otherwise")
def test_indices_must_lie_in_the_table(name):
    assert_exact(positions(INDEXING[name]), GRID)


@pytest.mark.parametrize(
    "indices",
    [
        "r = Range(zero, t, one) i = Sub(new, r) y = Gather(x, i)",
        "i = Slice(all, front, second) y = Gather(table, i)",
        "i = Mod(all, two) y = Gather(table, i)",
        "k = Constant<value_int=256>() m = Mul(all, k) c = Cast<to=2>(m) i = Cast<to=7>(c) y = Gather(table, i)",
        "k = Constant<value_int=4294967296>() m = Mul(all, k) i = Cast<to=6>(m) y = Gather(table, i)",
    ],
)
def test_no_run_is_ruled_out_by_indices_that_do_not_occur(indices):
    ran_and_met = [met for _, ran, met in outcomes(positions(indices), GRID) if ran]
    assert ran_and_met and all(ran_and_met)


def near(model, valid, least=0):
    """Each of the valid sizes, and those with one or two dims changed."""
    rng, names = random.Random(0), dim_names(model)
    for sizes in valid:
        yield sizes
        for name in names:
            yield from (sizes | {name: size} for size in (least, 1, sizes[name] + 1))
        for _ in range(20):
            yield sizes | {name: rng.randint(1, 6) for name in rng.sample(names, 2)}


QKV = "float[B,T,16] q, float[C,K,16] k, float[D,V,16] v"
CACHES = "float[E,2,P,8] pk, float[B,2,Q,8] pv"
ATTENTION = {
    "standard": (
        f"{QKV}, {CACHES}, bool[B,1,R,S] m",
        "y, a, b = Attention<q_num_heads=2, kv_num_heads=2>(q, k, v, m, pk, pv)",
    ),
    "multi-head mask": (
        f"{QKV}, {CACHES}, int32[M,S] m",
        "y, a, b = com.microsoft.MultiHeadAttention<num_heads=2>(q, k, v, , m, , pk, pv)",
    ),
    "multi-head bias": (
        f"{QKV}, {CACHES}, float[1,2,R,S] m",
        "y, a, b = com.microsoft.MultiHeadAttention<num_heads=2>(q, k, v, , , m, pk, pv)",
    ),
    "projected": (
        "float[B,T,4] x, float[4,12] w, float[12] c, int32[M,S] m, float[2,E,2,P,2] p",
        "y, a = com.microsoft.Attention<num_heads=2>(x, w, c, m, p)",
    ),
    "grouped": (
        "float[B,T,32] q, float[C,K,16] k, float[D,V,16] v, float[E,1,P,16] pk, float[B,1,Q,16] pv,"
        "float[M,S] m, float[L,8] c",
        """n = Shape<start=1>(m) t = Cast<to=6>(n) one = Constant<value=int32 {1}>() l = Sub(t, one)
        rows = Shape<end=1>(m) last = Expand(l, rows) y, a, b = com.microsoft.GroupQueryAttention
        <num_heads=2, kv_num_heads=1, do_rotary=1>(q, k, v, pk, pv, last, t, c, c)""",
    ),
}


@needs_new_runtime("checks less")
@pytest.mark.parametrize("name", ATTENTION)
def test_attention_needs_its_operands_to_agree(name):
    inputs, body = ATTENTION[name]
    model = parse(f"g ({inputs}) => (y) {{ {body} }}", opset=23)
    valid = [
        dict.fromkeys("BCDEM", batch)
        | dict.fromkeys("TKVR", new)
        | {"P": past, "Q": past, "S": past + new, "L": past + new}
        for batch, new, past in [(1, 3, 2), (2, 1, 4), (2, 3, 0)]
    ]
    assert_exact(model, near(model, valid))
