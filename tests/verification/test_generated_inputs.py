"""Each bug here shows only on the inputs that the graph's structure calls for."""

import numpy as np
import pytest

from onnx_preflight.copies import inlined
from onnx_preflight.sizes import InputConstraints
from onnx_preflight.verification import Probe, RunError, verify
from onnx_preflight.verification.inputs import InputGenerator, Recipe, Style
from onnx_preflight.verification.inputs.generator import _sprinkled
from support import CASES, parse


def feed(text, sizes, **recipe):
    constraints = InputConstraints(inlined(parse(text)))
    return InputGenerator(constraints, seed=0).feed(Recipe(sizes, **recipe))


def seen(report, name):
    return {sizes[name] for sizes in report.sizes}


# The model, and one edit that breaks it.
BUGS = {
    "a 0 in a target copies another dim": (
        """g (float[2,6] x, int64[2] s) => (float[?,?] y) <int64[2] a = {3, 4}>
        { t = Reshape(x, a) y = Reshape(t, s) }""",
        ("Reshape(t, s)", "Reshape(x, s)"),
    ),
    "padding mask dropped": (
        """g (float[B,T] x, int64[B,T] m) => (float[B,T] y) <float one = {1}, float big = {-10000}>
        { f = Cast<to=1>(m) i = Sub(one, f) p = Mul(i, big) s = Add(x, p) y = Softmax(s) }""",
        ("Add(x, p)", "Identity(x)"),
    ),
    "lengths ignored": (
        """g (float[B,T] x, int64[B] n) => (float[B,T] y)
        <int64 z = {0}, int64 o = {1}, int64[1] a = {1}, float f = {0}>
        { s = Shape(x) t = Gather(s, o) r = Range(z, t, o) u = Unsqueeze(n, a) m = Less(r, u)
          y = Where(m, x, f) }""",
        ("Where(m, x, f)", "Identity(x)"),
    ),
    "branch of one scalar": (
        """g (float[N] x, int64 rate) => (float[N] y) <int64 k = {22050}, int64 two = {2}>
        { h = Mul(rate, two) c = Equal(h, k)
          y = If(c) <then_branch = t () => (float[N] a) { a = Neg(x) },
                     else_branch = e () => (float[N] b) { b = Relu(x) }> }""",
        ("Neg(x)", "Abs(x)"),
    ),
    "branch of a long input": (
        """g (float[N] x) => (float[N] y) <int64 k = {3000}>
        { n = Size(x) c = Greater(n, k)
          y = If(c) <then_branch = t () => (float[N] a) { a = Neg(x) },
                     else_branch = e () => (float[N] b) { b = Relu(x) }> }""",
        ("Greater(", "GreaterOrEqual("),
    ),
    "a bound that only B has": (
        """g (float[N] x) => (float[?] y) <int64[1] s = {0}, int64[1] e = {MAX}>
        { y = Slice(x, s, e) }""",
        ("{MAX}", "{250000}"),
    ),
    "a bound on a strided length": (
        """g (float[N] x) => (float[?] y)
        <int64[1] z = {0}, int64[1] e = {MAX}, int64[1] k = {160}, int64[1] n = {900}>
        { f = Slice(x, z, e, z, k) y = Slice(f, z, n) }""",
        ("{900}", "{901}"),
    ),
    "two dims confused": (
        "g (float[H,W] x) => (int64[1] y) { y = Shape<start=0, end=1>(x) }",
        ("start=0, end=1", "start=1, end=2"),
    ),
    "empty input": (
        """g (float[N,M] x) => (float[?,?] y)
        { s = Shape(x) t = Transpose(x) y = Reshape<allowzero=1>(t, s) }""",
        ("allowzero=1", "allowzero=0"),
    ),
    "a dim of 1 broadcasts": (
        "g (float[N] x, float[K] w) => (int64[1] y) { s = Add(x, w) y = Shape(s) }",
        ("Shape(s)", "Shape(x)"),
    ),
    "default baked in": (
        "g (float[N] x, float w) => (float[N] y) <float w = {2}, float v = {2}> { y = Mul(x, w) }",
        ("Mul(x, w)", "Mul(x, v)"),
    ),
    "default bound baked in": (
        """g (float[N] x, int64[1] e) => (float[?] y)
        <int64[1] e = {MAX}, int64[1] f = {MAX}, int64[1] z = {0}> { y = Slice(x, z, e) }""",
        ("z, e)", "z, f)"),
    ),
    "exact zero": (
        "g (float[N] x) => (float[N] y) <float e = {1e-10}> { t = Add(x, e) y = Log(t) }",
        ("Log(t)", "Log(x)"),
    ),
    "large values": (
        "g (float[N] x) => (float[N] y) <float a = {0}, float b = {6}> { y = Clip(x, a, b) }",
        ("Clip(x, a, b)", "Relu(x)"),
    ),
    "sequence": (
        "g (seq(float[N]) q) => (float[?] y) <int64 i = {-1}> { y = SequenceAt(q, i) }",
        ("{-1}", "{0}"),
    ),
    "absent optional": (
        "g (optional(float[N]) o) => (bool y) <bool t = {1}> { y = OptionalHasElement(o) }",
        ("OptionalHasElement(o)", "Identity(t)"),
    ),
    "strings": (
        "g (string[N] s, string[N] t) => (string[?] y) { y = Concat<axis=0>(s, t) }",
        ("(s, t) }", "(t, s) }"),
    ),
    "bf16": (
        """g (bfloat16[N] x) => (bfloat16[N] y)
        { f = Cast<to=1>(x) n = Neg(f) y = Cast<to=16>(n) }""",
        ("Neg", "Abs"),
    ),
    "bf16 beside strings and a sequence": (
        """g (bfloat16 x, string[2] s, seq(int32[2]) q)
        => (bfloat16 y, string[2] t, seq(int32[2]) r)
        { f = Cast<to=1>(x) n = Neg(f) y = Cast<to=16>(n) t = Identity(s) r = Identity(q) }""",
        ("Neg", "Abs"),
    ),
    "a limit behind a product": (
        """g (float[N,2] x) => (float[N,2] y) <float[2,2] w = {1, 2, 3, 4}, float top = {5000}>
        { p = MatMul(x, w) c = Min(p, top) y = Neg(c) }""",
        ("Neg(c)", "Neg(p)"),
    ),
    "a branch that only large sums take": (
        """g (float[N] x) => (float[N] y) <float k = {1e6}>
        { s = ReduceSumSquare<keepdims=0>(x) c = Greater(s, k)
          y = If(c) <then_branch = t () => (float[N] a) { a = Neg(x) },
                     else_branch = e () => (float[N] b) { b = Relu(x) }> }""",
        ("Neg(x)", "Abs(x)"),
    ),
    "ids through int32": (
        "g (int64[N] i) => (int64[N] y) { n = Cast<to=7>(i) y = Cast<to=7>(n) }",
        ("n = Cast<to=7>", "n = Cast<to=6>"),
    ),
    "a range through fp16": (
        """g (float[N] x) => (float[?] y) <int64 z = {0}, int64 o = {1}>
        { n = Size(x) r = Range(z, n, o) h = Cast<to=1>(r) y = Cast<to=1>(h) }""",
        ("h = Cast<to=1>", "h = Cast<to=10>"),
    ),
    "a window on positions": (
        """g (float[N] x) => (float[N] y)
        <int64 z = {0}, int64 o = {1}, int64 w = {30000}, float f = {0}>
        { n = Size(x) r = Range(z, n, o) m = Less(r, w) y = Where(m, x, f) }""",
        ("Less(", "LessOrEqual("),
    ),
    "infinity": (
        """g (float[N] x) => (float[N] y) <float z = {0}>
        { i = IsInf(x) c = Where(i, z, x) y = Neg(c) }""",
        ("Neg(c)", "Neg(x)"),
    ),
    "lengths that also index": (
        """g (float[B,N] x, int64[B] n) => (float[B,?] y)
        <int64 z = {0}, int64 o = {1}, int64[1] a = {1}, int64 hop = {160}, int64[1] k = {160},
         int64[1] s = {0}, int64[1] e = {MAX}, int64[4] p = {0, 0, 0, 1}, float f = {0}>
        { u = Unsqueeze(n, a) w = Pad(x, p) last = GatherElements<axis=1>(w, u) d = Sub(x, last)
          frames = Slice(d, s, e, a, k) v = Exp(frames) h = Shape(v) t = Gather(h, o)
          r = Range(z, t, o) count = Div(u, hop) m = Less(r, count) y = Where(m, v, f) }""",
        ("Exp(", "Sin("),
    ),
    "unknown rank": ("g (float[] x) => (float[] y) { y = Softmax<axis=-1>(x) }", ("-1", "0")),
}


@pytest.mark.parametrize("name", BUGS)
def test_the_bug_is_caught_and_the_original_passes(name):
    text, (old, new) = BUGS[name]
    assert text.count(old) == 1
    assert verify(parse(text), parse(text)).verdict == "identical"
    assert verify(parse(text), parse(text.replace(old, new))).verdict == "different"


def test_indices_cover_their_table_and_stay_inside():
    text = """g (int64[B,T] i, float[50,4] table) => (float[B,T,4] y) <int64 two = {2}>
    { j = Add(i, two) y = Gather(table, j) }"""
    indices = feed(text, {"B": 20, "T": 50})["i"]
    assert (indices.min(), indices.max()) == (0, 47)


def test_indices_follow_a_dynamic_table_into_a_function():
    text = """g (float[N] x, int64[K] i) => (float[K] y) { y = lab.pick(x, i) }
    <domain: "lab", opset_import: ["": 18]> pick (a, b) => (c) { c = Gather(a, b) }"""
    assert set(feed(text, {"N": 3, "K": 99})["i"]) == {0, 1, 2}


def test_masks_have_a_full_row_and_padded_ones():
    mask = feed(BUGS["padding mask dropped"][0], {"B": 3, "T": 10})["m"]
    assert mask[0].all() and len(set(mask.sum(1))) == 3
    assert (np.diff(mask) <= 0).all() and mask[:, 0].all()


def test_masks_are_also_padded_on_the_left_and_causal():
    mask = feed(BUGS["padding mask dropped"][0], {"B": 3, "T": 10}, style=Style.LEFT_PADDED)["m"]
    assert (np.diff(mask) >= 0).all() and mask[:, -1].all() and not mask[:, 0].any()
    text = "g (bool[B,Q,K] m) => (bool[B,Q,K] y) { y = Not(m) }"
    mask = feed(text, {"B": 1, "Q": 3, "K": 20}, style=Style.LEFT_PADDED)["m"]
    assert mask[0, :, -3:].tolist() == np.tri(3, dtype=bool).tolist()


DECODER = """g (float[B,T] x, float[B,%s] mask, float[B,P] past) => (float[B,?] y)
<int64[1] s = {0}, int64[1] a = {1}>
{ all = Concat<axis=1>(past, x) n = Shape<start=1>(all) m = Slice(mask, s, n, a) y = Mul(all, m) }"""


@pytest.mark.parametrize(("name", "dims"), [('"P + T"', None), ("S", ["S=P+T"])])
def test_a_decoder_runs_a_prefill_and_a_step_at_a_long_cache(name, dims):
    model = parse(DECODER % name)
    report = verify(model, model, dims=dims)
    assert report.proven and report.runs <= 8
    assert all(s[name.strip('"')] == s["P"] + s["T"] for s in report.sizes)
    assert any(s["P"] == 0 and s["T"] > 1 for s in report.sizes)
    assert any(s["P"] > 200 and s["T"] == 1 for s in report.sizes)
    assert any(len(set(s.values())) == 4 for s in report.sizes)


def test_one_of_two_axes_that_share_a_name_can_be_set_apart():
    model = parse("g (float[N] a, float[N] b) => (float[?] y) { y = Concat<axis=0>(a, b) }")
    report = verify(model, model, dims=["b:0=40"])
    assert seen(report, "b:0") == {40} and len(seen(report, "N")) > 1
    assert verify(model, model, dims=["N=6"]).sizes == [{"N": 6}]


def test_sizes_stay_within_the_memory_estimate():
    text = """g (float[N,1] x) => (float[1,1] y)
    { t = Transpose(x) p = Add(x, t) y = ReduceMax(p) }"""
    report = verify(parse(text), parse(text.replace("Add(x, t)", "Sum(t, x)")), memory_limit="1GiB")
    assert report.ok and not report.rejected and 500 < max(seen(report, "N")) < 8192


def test_lengths_fit_their_tensor_and_differ():
    lengths = feed(BUGS["lengths ignored"][0], {"B": 3, "T": 40})["n"]
    assert lengths.max() == 40 and lengths.min() > 0 and len(set(lengths)) == 3


def test_scales_are_positive():
    text = "g (float[N] x, float[3] s) => (float[N] y) { m = ReduceMin(s) y = Mul(x, m) }"
    assert (feed(text, {"N": 3})["s"] > 0.5).all()


@pytest.mark.parametrize(
    ("text", "accepts"),
    [
        (
            "g (float[1,1,H,W] x) => (float[1,?,?,?] y) { y = SpaceToDepth<blocksize=32>(x) }",
            lambda s: s["H"] % 32 == s["W"] % 32 == 0,
        ),
        (
            "g (float[B,1,N] x, float[1,1,700] w) => (float[B,1,?] y) { y = Conv(x, w) }",
            lambda s: s["N"] >= 700,
        ),
        (
            "g (float[B,N] x, float[1234] w) => (float[B] y) { y = MatMul(x, w) }",
            lambda s: s["N"] == 1234,
        ),
        (
            """g (float[B,P] past, float[B,T] new, float[B,S] w) => (float[?,?] y)
            { all = Concat<axis=1>(past, new) y = Concat<axis=0>(all, w) }""",
            lambda s: s["P"] + s["T"] == s["S"],
        ),
        (
            """g (float[?,?] a, float[2,?,3] b) => (float[?,?,?] y)
            { y = Einsum<equation="bn,kbc->nkc">(a, b) }""",
            lambda s: s["a:0"] == s["b:1"] or 1 in s.values(),
        ),
    ],
)
def test_the_search_finds_sizes_that_a_picky_model_accepts(text, accepts):
    report = verify(parse(text), parse(text))
    usual = [sizes for sizes in report.sizes if min(sizes.values()) > 1]
    assert report.verdict == "identical"
    assert len(usual) > 1 and all(map(accepts, usual))


def test_sizes_at_which_a_concat_leaves_rows_unwritten_do_not_run():
    model = parse("g (float[2,N] a, float[2,M] b) => (float[4,?] y) { y = Concat<axis=0>(a, b) }")
    report = verify(model, model, dims={"N": 5, "M": 0})
    assert report.verdict == "unverified" and "unwritten" in report.reason
    model = parse("g (float[2,N] a, float[K,M] b) => (float[?,?] y) { y = Concat<axis=0>(a, b) }")
    assert verify(model, model, dims={"N": 5, "K": 0, "M": 3}).verdict == "identical"


def test_ranges_bound_the_sizes_and_their_ends_run():
    model = parse("g (float[B,N] x) => (float[B,N] y) { y = Neg(x) }")
    report = verify(model, model, dims=["N=10..3s@16kHz", "B=2"])
    assert (min(seen(report, "N")), max(seen(report, "N")), seen(report, "B")) == (10, 48000, {2})


def test_an_end_that_cannot_run_is_reported():
    model = parse("g (float[N] x) => (float[N] y) { y = Neg(x) }")
    report = verify(model, model, dims={"N": (1, 10**13)})
    assert report.ok and "N=10000000000000, an end of its range, did not run" in report.notes[0]


def test_inputs_too_large_to_make_are_a_verdict():
    model = parse("g (float[100000,100000,100] x) => (float[?,?,?] y) { y = Neg(x) }")
    assert "inputs alone would pass the memory limit" in verify(model, model).reason


def test_stored_ranges_are_the_default():
    model = parse("g (float[N] x) => (float[N] y) { y = Neg(x) }")
    model.metadata_props["onnx_preflight.dims"] = (
        '{"version": 1, "dims": {"N": {"low": 3, "high": 9}}}'
    )
    sizes = seen(verify(model, model), "N")
    assert (min(sizes), max(sizes)) == (3, 9)


def test_b_may_fix_a_dim_only_when_asked():
    text = "g (float[B,N] x) => (float[B,?] y) { y = Neg(x) }"
    a, b = parse(text), parse(text.replace("B,N", "B,12"))
    report = verify(a, b, dims=["N=12"])
    assert report.verdict == "identical" and seen(report, "N") == {12}
    report = verify(a, b)
    assert report.verdict == "different" and "--dim N=12" in report.first_difference.message


def test_nothing_runs():
    model = parse(
        "g (float[N,3] x, float[N,4] w) => (float[?,?] y) { s = Shape(w) y = Reshape(x, s) }"
    )
    report = verify(model, model, dims=["N=1.."])
    assert (report.verdict, report.runs, report.exit_status) == ("unverified", 0, 3)
    assert "cannot be reshaped" in report.reason and "--inputs" in report.reason


def test_branches_that_never_ran_are_named():
    text = """g (float[N] x, bool c) => (float[N] y) <int64 two = {2}, float far = {1e9}> {
      [outer] y = If(c) <
        then_branch = t () => (float[N] a) { a = Neg(x) },
        else_branch = e () => (float[N] b) {
          b = Loop(two, "", x) <body = l (int64 i, bool go, float[N] s) => (bool on, float[N] r) {
            on = Identity(go) m = ReduceSum<keepdims=0>(s) big = Greater(m, far)
            [inner] r = If(big) <then_branch = u () => (float[N] p) { p = Abs(s) },
                                 else_branch = v () => (float[N] q) { q = Relu(s) }> }> }> }"""
    assert verify(parse(text), parse(text)).branches_not_run == ["inner: then"]
    only_then = {"x": np.ones(2, "f"), "c": np.array(True)}
    report = verify(parse(text), parse(text), inputs=only_then)
    assert sorted(report.branches_not_run) == ["inner: else", "inner: then", "outer: else"]


@pytest.mark.parametrize("path", CASES[::10], ids=lambda path: path.stem)
def test_corpus_graphs_verify_with_no_hints(path):
    assert verify(path, path, exact=True).verdict == "identical"


def test_a_probe_says_whether_sizes_run():
    model = parse("g (float[N] a, float[K] b) => (float[?] y) { [join] y = Add(a, b) }")
    with Probe(model) as probe:
        assert probe.error_at({"N": 4, "K": 4}) is None and probe.error_at({"N": 9}) is None
        assert "4 by 5" in probe.error_at({"N": 4, "K": 5})
        with pytest.raises(RunError, match="memory limit"):
            probe.error_at({"N": 10**13})


def test_a_probe_measures_the_peak():
    model = parse("g (float[N] x) => (float[N] y) { y = Neg(x) }")
    with Probe(model) as probe:
        large, small = (probe.measure({"N": size}) for size in (2**23, 1))
    assert large.peak_bytes - small.peak_bytes == pytest.approx(4 * 2**23, rel=0.15)
    assert large.input_bytes == 4 * 2**23


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_an_integer_input_gets_only_numbers_that_its_type_holds():
    numbers = [2**63 - 1, 3.0, -3.4e38, float("nan")]
    data = _sprinkled(np.zeros(20, np.int64), numbers, np.random.default_rng(0))
    assert set(data.tolist()) == {0, 3, 2**63 - 1}
