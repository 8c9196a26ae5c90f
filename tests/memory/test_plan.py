import itertools
import json
import random

import onnx_ir as ir
import pytest

import onnx_preflight as pf
from build_transformer import build
from onnx_preflight.dims import dim_names
from onnx_preflight.memory.offsets import ALIGNMENT, Request, assign_offsets
from support import CASES, ROOT, command, load_case, parse

MEL = ROOT / "models" / "mel_frontend.onnxtxt"
MIB = 2**20
ROW = 4 * 1024  # the bytes of float[1024]
NON_ZERO = "g (float[N] x) => (float[1,?] y) { i = NonZero(x)  y = Cast<to=1>(i) }"


def live(text, **dims):
    return pf.plan(parse(text), dims=dims or {"N": 1024}).live_peak_bytes


@pytest.mark.parametrize(
    ("body", "rows"),
    [
        ("a = Neg(x)  b = Neg(a)  y = Neg(b)", 2),
        ("a = Neg(x)  b = Neg(a)  y = Add(b, x)", 3),
        ("a = Neg(x)  b = Abs(x)  c = Exp(x)  y = Sum(a, b, c)", 4),
        ("a = Identity(x)  b = Identity(a)  y = Sum(a, b, x)", 2),
        ("a = Neg(x)  v = Identity(a)  b = Neg(x)  c = Neg(b)  y = Add(c, v)", 3),
        ("a = Cast<to=11>(x)  y = Cast<to=1>(a)", 3),
    ],
)
def test_live_peak(body, rows):
    assert live(f"g (float[N] x) => (float[N] y) {{ {body} }}") == rows * ROW


def test_an_output_lives_to_the_end():
    text = "g (float[N] x) => (float[N] a, float[N] y) { a = Neg(x)  b = Neg(a)  y = Neg(b) }"
    assert live(text) == 3 * ROW


def test_an_if_costs_its_larger_branch():
    text = """g (float[N] x, bool c) => (float y) { y = If(c) <
        then_branch = t () => (float p) { a = Concat<axis=0>(x, x, x)  p = ReduceSum<keepdims=0>(a) },
        else_branch = e () => (float q) { b = Concat<axis=0>(x, x)  q = ReduceSum<keepdims=0>(b) }> }"""
    assert 4 * ROW <= live(text) < 4 * ROW + 64


def test_a_branch_that_these_sizes_never_take_is_free():
    text = """g (float[N] x) => (float y) <int64 few = {100}> { n = Size(x)  c = Less(n, few)  y = If(c) <
        then_branch = t () => (float p) { a = Concat<axis=0>(x, x, x)  p = ReduceSum<keepdims=0>(a) },
        else_branch = e () => (float q) { q = ReduceSum<keepdims=0>(x) }> }"""
    assert ROW <= live(text) < ROW + 64


def test_a_loop_holds_what_it_collects():
    text = """g (float[N] x) => (float[8,N] y) <int64 n = {8}, bool go = {1}> { y = Loop(n, go) <
        body = b (int64 i, bool c) => (bool d, float[N] row) { d = Identity(c)  row = Neg(x) }> }"""
    assert 10 * ROW <= live(text) < 10 * ROW + 64


def test_a_function_costs_what_its_body_does():
    text = """g (float[N] x) => (float y) { y = lab.F(x) }
        <domain: "lab", opset_import: ["": 18]> F (a) => (s) { b = Concat<axis=0>(a, a)  s = ReduceSum<keepdims=0>(b) }"""
    assert live(text) == 3 * ROW


@pytest.mark.parametrize("seed", range(20))
def test_offsets_never_overlap(seed):
    rng = random.Random(seed)
    births = [rng.randrange(40) for _ in range(60)]
    requests = [Request(at, at + rng.randrange(8), rng.randrange(5000)) for at in births]
    offsets, total = assign_offsets(requests)
    assert all(at % ALIGNMENT == 0 and at + r.size <= total for at, r in zip(offsets, requests))
    for (at, a), (other, b) in itertools.combinations(zip(offsets, requests), 2):
        if a.size and b.size and a.first <= b.last and b.first <= a.last:
            assert at + a.size <= other or other + b.size <= at
    peak = max(sum(r.size for r in requests if r.first <= t <= r.last) for t in range(48))
    assert peak <= total <= 1.3 * peak


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_the_corpus_is_planned_and_unchanged(path):
    model, feeds = load_case(path)
    feed = max(feeds, key=lambda feed: sum(array.size for array in feed.values()))
    dims = {
        f"{name}:{i}": size for name, array in feed.items() for i, size in enumerate(array.shape)
    }
    before = ir.to_proto(model)
    found = pf.plan(model, dims=dims)
    assert found.ort_peak_bytes > found.arena_bytes >= found.live_peak_bytes
    assert found.live_peak_bytes >= sum(array.nbytes for array in feed.values())
    assert ir.to_proto(model) == before


def test_a_bound_thirty_times_too_large():
    short, right, wrong = (
        pf.plan(MEL, dims=[f"N=..{bound}"], budget="400MiB")
        for bound in ("2s@16kHz", "300s@16kHz", "144_000_000")
    )
    assert short.arena_bytes < MIB
    assert wrong.arena_bytes / right.arena_bytes == pytest.approx(30, rel=0.01)
    assert (right.within_budget, wrong.within_budget) == (True, False)
    assert [tensor.shape for tensor in right.peak_tensors[:2]] == [(1, 30001, 201, 2)] * 2
    assert right.growth[0].exponent == 1
    assert pf.plan(MEL, dims=wrong.fit, budget="400MiB").within_budget


def test_attention_grows_with_the_square():
    text = "g (float[T,4] x) => (float[T,T] y) { t = Transpose(x)  y = MatMul(x, t) }"
    (growth,) = pf.plan(parse(text), dims={"T": 2000}).growth
    assert growth.exponent == pytest.approx(2, abs=0.02)


@pytest.mark.parametrize("budget", ["64MiB", "200MB", "1.5GiB"])
def test_fit_is_the_largest_size(budget):
    size = pf.plan(MEL, fit="N", budget=budget).fit["N"]
    assert pf.plan(MEL, dims={"N": size}, budget=budget).within_budget
    assert not pf.plan(MEL, dims={"N": size + 1}, budget=budget).within_budget


def test_fit_stops_at_the_range_and_may_find_nothing():
    assert pf.plan(MEL, dims=["N=..5000"], fit="N", budget="1GiB").fit == {"N": 5000}
    hopeless = pf.plan(MEL, fit="N", budget="1MiB")
    assert hopeless.fit == {} and not hopeless.within_budget


def test_a_range_is_planned_at_the_largest_size_that_runs():
    text = "g (float[N] x) => (float[?,32] y) <int64[2] s = {-1, 32}> { y = Reshape(x, s) }"
    assert pf.plan(parse(text), dims=["N=..100"]).sizes == {"N": 96}
    with pytest.raises(pf.InputError, match="cannot run with N=100"):
        pf.plan(parse(text), dims=["N=100"])


def test_fit_goes_past_a_size_of_one_that_broadcasts():
    model = parse("g (float[N] a, float[K] b) => (float[?] y) { y = Add(a, b) }")
    assert pf.plan(model, dims=["N=..64"], fit="K", budget="64MiB").fit == {"K": 64}


def test_a_length_from_data_is_unbounded_until_it_is_named():
    text = "g (int64 n) => (int64[?] y) <int64 z = {0}, int64 one = {1}> { y = Range(z, n, one) }"
    found = pf.plan(parse(text), budget="100GiB")
    assert found.unbounded == ["y"] and found.within_budget is False
    bounded = pf.plan(parse(text), dims=["y=..1000"], budget="100GiB")
    assert bounded.within_budget and bounded.live_peak_bytes == 8 * 1001


def test_a_length_from_data_with_a_proven_bound_counts_in_full():
    found = pf.plan(parse(NON_ZERO), dims={"N": 1024})
    assert found.unbounded == [] and found.live_peak_bytes == 3 * ROW


def test_an_unknown_op_is_never_free():
    found = pf.plan(parse("g (float[4] x) => (float y) { t = lab.Op(x)  y = ReduceSum(t) }"))
    assert "t" in found.unbounded and "t" in found.opaque


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "no upper bound for N.*dims are N"),
        ({"dims": ["N=5.."]}, "no upper bound for N"),
        ({"dims": ["M=5"]}, "no dim M; its dims are N"),
        ({"dims": ["N=500"], "budget": "lots"}, "256MiB"),
        ({"fit": "N"}, "needs a budget"),
        ({"fit": "audio:0", "budget": "1GiB"}, "fixed at 1"),
        ({"dims": ["N=500"], "plot": "plan.doc"}, r"\.png"),
        ({"dims": {"N": 2**41}}, "real limit"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(pf.InputError, match=message):
        pf.plan(MEL, **options)


def test_weights_are_not_read(tmp_path):
    model = parse("g (float[N,512] x, float[512,512] w) => (float[N,512] y) { y = MatMul(x, w) }")
    weight = model.graph.inputs.pop()
    weight.const_value = ir.ExternalTensor(
        "absent", 0, MIB, ir.DataType.FLOAT, shape=weight.shape, name="w", base_dir=tmp_path
    )
    model.graph.register_initializer(weight)
    assert pf.plan(model, dims={"N": 1}).ort.weights_bytes == MIB


def test_the_estimate_follows_onnx_runtime_through_precasting(tmp_path):
    before, after = tmp_path / "before.onnx", tmp_path / "after.onnx"
    build(before, layers=3)
    pf.rewrite(before, after, verify=False)
    dims = dict(zip(dim_names(pf.load(before)), (1, 64)))
    plans = [pf.plan(path, dims=dims, measure=True) for path in (before, after)]
    assert all(0.8 <= found.ort_peak_bytes / found.measured_bytes <= 1.3 for found in plans)
    assert plans[1].ort.load_copies_bytes < plans[0].ort.load_copies_bytes / 2


def test_where_takes_its_temporaries_before_its_result():
    # That moves the result within the arena, and with it the pages that later tensors touch.
    model = parse("""g (float[N] x, int64 n) => (float[?] y)
        <float zero = {0}, int64 from = {0}, int64 by = {1}, int64[1] thrice = {3}, int64[2] pads = {1, 1}>
        { a = Neg(x) b = Abs(x) c = Add(a, b) d = Concat<axis=0>(c) size = Size(x)
          steps = Range(from, size, by) mask = Less(steps, n) w = Where(mask, d, zero)
          p = Pad(w, pads) t = Tile(p, thrice) y = ReduceSum(t) }""")
    plan = pf.plan(model, dims={"N": 4_800_000}, measure=True)
    assert plan.ort_peak_bytes == pytest.approx(plan.measured_bytes, rel=0.1)


def test_the_command(tmp_path):
    picture = tmp_path / "new" / "plan.png"
    done = command("plan", MEL, "--dim", "N=..300s@16kHz", "--measure", "--plot", picture)
    assert done.returncode == 0
    for part in ("4,800,000 = 300 s at 16 kHz", "Measured", "square", "N//160", "per second"):
        assert part in done.stdout
    assert picture.read_bytes().startswith(b"\x89PNG")

    over = command("plan", MEL, "--dim", "N=..144000000", "--budget", "256MiB")
    assert over.returncode == 1 and "Lower N to" in over.stdout

    found = json.loads(command("plan", MEL, "--dim", "N=4800000", "--measure", "--json").stdout)
    assert 0.8 <= found["ort_peak_bytes"] / found["measured_bytes"] <= 1.3
    spectrum, filters = 30001 * 201 * 2 * 4, 201 * 128 * 4
    assert found["live_peak_bytes"] == 2 * spectrum + filters
