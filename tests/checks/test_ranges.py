"""A range that passes, runs: limits set by values, failures set by data, and what is left open."""

import numpy as np
import pytest

import onnx_preflight as pf
from onnx_preflight.cli import main
from rule_support import QUIET, REFUSALS
from support import ROOT, feeds_at, needs_new_runtime, parse, session, static_check

GRAPHS = ROOT / "tests" / "graphs" / "check"
CONSTANTS = """<int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64[1] last = {-1},
    int64[1] front = {0}, int64[1] second = {1},
    int64[4] pads = {0, 0, 0, 3}, float f0 = {0}, float f1 = {1}, float half = {0.5}, bool yes = {1},
    float[8] table = {0, 1, 2, 3, 4, 5, 6, 7}>"""
LOOK_UP = "y = Gather(table, p)"
COUNT = "c = Cast<to=7>(real) p = CumSum(c, one)"
FLOATS = "n = Cast<to=1>(t) r = Range(f0, n, f1)"


def body(text):
    return f"body = b (int64 i, bool go, int64 k) => (bool on, int64 next, float row) {{ {text} }}"


# Each reads a table of 8 rows.
LIMITED = {
    "positions from a mask": f"c = CumSum(mask, one) p = Sub(c, one) {LOOK_UP}",
    "times the mask": f"c = CumSum(mask, one) m = Mul(c, mask) p = Add(m, one) {LOOK_UP}",
    "filled where padded": "c = CumSum(mask, one) d = Sub(c, one) pad = Equal(mask, zero) "
    f"p = Where(pad, one, d) {LOOK_UP}",
    "the end of the counts": f"c = CumSum(mask, one) e = Shape<start=1>(c) p = Slice(c, last, e, second) {LOOK_UP}",
    "exclusive": f"p = CumSum<exclusive=1>(mask, one) {LOOK_UP}",
    "lengths": f"p = ReduceSum(mask, second) {LOOK_UP}",
    "in int32": "m = Cast<to=6>(mask) c = CumSum(m, one) k = Mul(c, m) p = Cast<to=7>(k) "
    + LOOK_UP,
    "in floats": "b = Cast<to=9>(mask) m = Cast<to=1>(b) c = CumSum(m, one) p = Cast<to=7>(c) "
    + LOOK_UP,
    "tokens": f"real = Greater(mask, zero) {COUNT} {LOOK_UP}",
    "padded tokens": "w = Pad(mask, pads, two) pad = Equal(w, two) real = Not(pad) "
    f"{COUNT} {LOOK_UP}",
    "a float range": f"{FLOATS} p = Cast<to=7>(r) {LOOK_UP}",
    "a scaled float range": f"{FLOATS} a = Add(r, half) m = Mul(a, half) f = Floor(m) "
    f"p = Cast<to=7>(f) {LOOK_UP}",
    "distances": "r = Range(zero, t, one) u = Unsqueeze(r, last) d = Sub(u, r) p = Abs(d) "
    + LOOK_UP,
    "NonZero of ones": "v = Unsqueeze(t, front) o = ConstantOfShape<value=int64[1] {1}>(v) "
    f"p = NonZero(o) {LOOK_UP}",
    "a for loop": "n, y = Loop(t, yes, zero) <"
    + body("on = Identity(go) next = Identity(k) row = Gather(table, i)")
    + ">",
    "a loop's own counter": "n, y = Loop(t, yes, one) <"
    + body("on = Identity(go) next = Add(k, two) row = Gather(table, k)")
    + ">",
    "a while loop": "n, y = Loop(, yes, zero) <"
    + body("next = Add(k, one) on = Less(next, t) row = Gather(table, k)")
    + ">",
}
UNLIMITED = {
    "the last token": "n = ReduceSum(mask, second) p = Sub(n, one) y = GatherElements<axis=1>(mask, p)",
    "clipped": f"c = CumSum(mask, one) p = Clip(c, zero, two) {LOOK_UP}",
    "wrapped around": f"r = Range(zero, t, one) p = Mod(r, two) {LOOK_UP}",
    "token ids": f"p = Mul(mask, two) {LOOK_UP}",
}


def model_of(text, length="T"):
    return parse(f"""g (int64[B,{length}] mask) => (y) {CONSTANTS}
        {{ dims = Shape(mask) t = Gather(dims, one) {text} }}""")


def runs(model, feed):
    try:
        session(model).run(None, feed, QUIET)
    except REFUSALS:
        return False
    return True


def ones(length):
    return {"mask": np.ones((2, length), np.int64)}


@pytest.mark.parametrize("name", LIMITED)
def test_a_limit_set_by_values_is_exact(name):
    model = model_of(LIMITED[name])
    limit = max(length for length in range(1, 20) if runs(model, ones(length)))
    within = static_check(model, dims=[f"T=1..{limit}"])
    assert within.contract[-1] == f"T: 1..{limit}"
    assert within.findings == within.warnings == [] and within.sizes_decided
    (found,) = static_check(model, dims=[f"T=1..{limit + 1}"]).findings
    assert found.dims["T"] == limit + 1


@pytest.mark.parametrize("name", UNLIMITED)
def test_indices_that_stay_in_their_table_set_no_limit(name):
    model = model_of(UNLIMITED[name])
    report = static_check(model, dims=["T=1..100"])
    assert runs(model, ones(100))
    assert report.findings == report.warnings == [] and report.sizes_decided


def test_a_rewrite_does_not_assume_a_full_mask():
    model = model_of(LIMITED["positions from a mask"])
    assert runs(model, {"mask": np.zeros((2, 100), np.int64)})
    facts = pf.analyze(model)
    assert facts.requirements == [] and facts.range(facts.input_dims["T"]) == (0, None)


def test_a_fixed_length_that_works_only_with_padding_is_a_warning():
    report = static_check(model_of(LIMITED["positions from a mask"], length=9))
    assert report.findings == [] and [w.kind for w in report.warnings] == ["data-dependent"]


def test_multiples_are_a_requirement_too():
    report = static_check(GRAPHS / "unet_groupnorm.onnxtxt")
    assert "H works at multiples of 8" in [entry.message for entry in report.requirements]
    assert static_check(GRAPHS / "unet_groupnorm.onnxtxt", dims=["H=..64:8", "W=..64:8"]).ok


def test_a_product_of_dims_is_not_taken_for_data():
    report = static_check(GRAPHS / "dynamo_flatten.onnxtxt")
    assert report.sizes_decided and "values" not in str(report.unproven)


def test_sizes_with_long_formulas_are_decided():
    """Each step rounds in floats, so no formula gets shorter."""
    step = "x{1} = Resize(x{0}, , up) "
    chain = "".join(step.format(i, i + 1) for i in range(40))
    model = parse(f"""g (float[N] x0) => (y) <float[1] up = {{1.03}}, int64[1] k = {{100}}>
        {{ {chain} y, i = TopK(x40, k) }}""")
    least = next(n for n in range(1, 200) if runs(model, {"x0": np.ones(n, "f")}))
    report = static_check(model)
    assert report.contract == [f"N: at least {least}"] and report.sizes_decided


def test_whole_windows_are_stated_for_each_dim():
    model = parse("""g (float[H,W] x) => (y) <int64 k = {4}, int64[1] four = {4}> {
        s = Shape(x)  q = Div(s, k)  t = Concat<axis=0>(q, four, four)  y = Reshape(x, t) }""")
    assert static_check(model).contract == ["H: multiples of 4", "W: multiples of 4"]


FILTER = "keep = Greater(x, f0) left = Compress(x, keep) "
SOME_DATA = {
    "top k": (FILTER + "k = Add(second, second) y, i = TopK(left, k)", True),
    "the first": (FILTER + "y = Gather(left, zero)", True),
    "pairs": (
        FILTER + "k = Add(second, second) s = Concat<axis=0>(last, k) y = Reshape(left, s)",
        True,
    ),
    "as many as pass": (FILTER + "n = Shape(left) k = Min(n, second) y, i = TopK(left, k)", False),
    "a test of constants": (
        FILTER + "n = Shape(left) k = Add(n, second) o = ConstantOfShape<value=float[1] {1}>(k) "
        "s = Sqrt(o) all = NonZero(s) y = Gather<axis=1>(all, zero)",
        False,
    ),
    "elementwise": (FILTER + "y = Add(left, f1)", False),
}


@pytest.mark.parametrize("name", SOME_DATA)
def test_a_warning_says_whether_some_data_fails(name):
    text, fails = SOME_DATA[name]
    model = parse(f"g (float[N] x) => (y) {CONSTANTS} {{ {text} }}")
    feeds = [{"x": np.float32(np.arange(6) < passing)} for passing in range(7)]
    assert fails != all(runs(model, feed) for feed in feeds)
    assert [w.kind for w in static_check(model).warnings] == ["data-dependent"] * fails


# The analysis does not follow Sqrt. The table ends at T = 64.
UNDECIDED = f"{FLOATS} s = Sqrt(r) p = Cast<to=7>(s) {LOOK_UP}"


def test_a_loop_that_data_may_end_is_undecided():
    steps = body("next = Identity(k) row = Gather(table, i) on = Less(row, bar)")
    model = model_of(
        f"s = ReduceSum<keepdims=0>(mask) bar = Cast<to=1>(s) n, y = Loop(t, yes, zero) <{steps}>"
    )
    assert not runs(model, ones(9))
    assert not static_check(model, dims=["T=1..9"]).sizes_decided


def test_a_float_mask_sets_a_limit():
    model = parse(f"""g (float[B,T] mask) => (y) {CONSTANTS}
        {{ c = CumSum(mask, one) p = Cast<to=7>(c) {LOOK_UP} }}""")
    assert [runs(model, {"mask": np.ones((1, n), "f")}) for n in (7, 8)] == [True, False]
    assert static_check(model).contract == ["T: 1..7"]


def test_an_undecided_range_is_run():
    model = model_of(UNDECIDED)
    passed = pf.check(model, dims=["T=1..64"])
    assert passed.ok and not passed.sizes_decided and {"T": 64} in passed.ran_at
    (found,) = pf.check(model, dims=["T=8..80:8"]).findings
    assert found.dims == {"T": 72} and not runs(model, ones(72))


def test_an_undecided_range_that_is_not_run_fails_a_strict_check():
    report = static_check(model_of(UNDECIDED), dims=["T=1..64"], strict=True)
    assert not report.ok and [w.kind for w in report.warnings] == ["undecided-range"]


def test_the_last_line_says_that_sizes_are_undecided(tmp_path, capsys):
    pf.save(model_of(UNDECIDED), tmp_path / "m.onnx")
    assert main(["check", str(tmp_path / "m.onnx"), "--ignore", "load,spec"]) == 0
    assert "no findings, but which sizes work is not fully decided" in capsys.readouterr().out


def test_a_run_finds_a_limit_that_no_rule_states():
    model = parse("g (float[N,3] x) => (y) { [det] y = Det(x) }")
    (found,) = pf.check(model, dims=["N=3..4"]).findings
    assert (found.node, found.dims) == ("det", {"N": 4}) and "Name:" not in found.message


def test_inputs_that_must_agree_are_no_finding():
    model = parse("g (float[4,B] x, int64[K] n) => (y) { y = ReverseSequence(x, n) }")
    report = pf.check(model, dims=["B=2..3", "K=2..3"])
    assert report.ok and [w.kind for w in report.warnings] == ["undecided-range"]
    related = pf.check(model, dims=["B=2..9", "K=B", "K=..3"])
    assert related.ok and not related.warnings and {"B": 3, "K": 3} in related.ran_at


def test_a_batch_of_one_is_meant():
    model = parse("""g (float[B,T] x) => (y) <int64 one = {1}, int64[1] k = {5}>
        { row = Gather(x, one)  y, i = TopK(row, k) }""")
    assert static_check(model, dims=["B=2..8", "T=1..8"]).ok
    (found,) = static_check(model, dims=["B=1..8", "T=1..8"]).findings
    assert found.dims["B"] == 1


# Each works at some sizes of N only.
KERNELS = {
    "BatchNormalization": ("[2,N,2]", "(x, w, w, w, w)"),
    "Col2Im": ("[1,2,N]", "(x, image, block)"),
    "ConvTranspose": ("[1,N,2]", "(x, cube)"),
    "DepthToSpace": ("[1,N,2,2]", "<blocksize = 2>(x)"),
    "Gemm": ("[3,N]", "<transA = 1>(x, column, column)"),
    "GridSample": ("[N,1,2,2]", "(x, grid)"),
    "InstanceNormalization": ("[2,N,2]", "(x, w, w)"),
    "LayerNormalization": ("[2,N]", "(x, w)"),
    "LSTM": ("[2,1,N]", "<hidden_size = 1>(x, gates, back)"),
    "ScatterElements": ("[N]", "(w, image, x)"),
    "ScatterND": ("[N]", "(w, places, x)"),
    "SplitToSequence": ("[N]", "(x, image)"),
}


@pytest.mark.parametrize("op", KERNELS)
@needs_new_runtime("checks fewer sizes")
def test_a_size_passes_just_where_the_kernel_runs(op):
    shape, call = KERNELS[op]
    model = parse(f"""g (float{shape} x) => (y) <float[3] w = {{1, 1, 1}}, int64[2] image = {{2, 2}},
        int64[2] block = {{1, 2}}, float[3,1,1] cube = {{1, 1, 1}}, float[3,1] column = {{1, 1, 1}},
        float[2,1,1,2] grid = {{0, 0, 0, 0}}, float[1,4,2] gates = {{1, 1, 1, 1, 1, 1, 1, 1}},
        float[1,4,1] back = {{1, 1, 1, 1}}, int64[2,1] places = {{0, 2}}> {{ y = {op}{call} }}""")
    sizes = range(1, 6)
    ran = [runs(model, feed) for feed in feeds_at(model, sizes)]
    assert True in ran and False in ran
    assert [static_check(model, dims={"N": size}).ok for size in sizes] == ran
