import json

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest

from onnx_preflight import InputError, load, pipeline
from onnx_preflight.verification import verify
from onnx_preflight.verification.compare import Grade, Tolerance, compare
from support import ROOT, needs_new_runtime, parse

NAN, INF = np.nan, np.inf
SCALED = "g (float[N] x) => (float[N] y) <float k = {%s}> { y = Mul(x, k) }"
NOISY = """g (float[N] x) => (float[N] y)
{ a = RandomNormalLike(x) b = RandomNormalLike(x) s = Add(x, a) y = Sub(s, b) }"""


@pytest.mark.parametrize(
    ("a", "b", "dtype", "grade"),
    [
        ([1, NAN, INF], [1, NAN, INF], "f4", Grade.SAME),
        ([0.0], [-0.0], "f4", Grade.CLOSE),
        ([NAN], [-NAN], "f4", Grade.CLOSE),
        ([1, NAN], [1, 0], "f4", Grade.APART),
        ([1, 2], [1, NAN], "f4", Grade.APART),
        ([INF], [-INF], "f4", Grade.APART),
        ([INF], [3e38], "f4", Grade.APART),
        ([1, 2], [1.00001, 2], "f4", Grade.CLOSE),
        ([1, 2], [1.00001, 2], "f8", Grade.APART),
        ([1, 2], [1.002, 2], "f2", Grade.CLOSE),
        ([1e-5, 2e-5], [3e-5, 2e-5], "f4", Grade.APART),
        ([-3e38, -3e38, 1], [-3e38, -3e38, 2], "f4", Grade.APART),
        ([1e9, 1], [1e9, 2], "f4", Grade.APART),
        ([-1e9, -1e9, -1e9, 1], [-1e9, -1e9, -1e9, -1], "f4", Grade.APART),
        ([-1e4, -1e4, -2e4, 3], [-1e4, -1e4, -2e4, 3.1], "f4", Grade.APART),
        ([-65504, -65504, 0], [-65504, -65504, 1], "f2", Grade.APART),
        ([-1e6, 1e6, 1e6, 0.06], [-1e6, 1e6, 1e6, 0], "f4", Grade.CLOSE),
        ([2**62], [2**62 + 1], "i8", Grade.APART),
        ([1, 1], [[1, 1]], "f4", Grade.APART),
        (["a"], ["b"], "O", Grade.APART),
    ],
)
def test_values(a, b, dtype, grade):
    assert compare(np.array(a, dtype), np.array(b, dtype), Tolerance()).grade == grade


def test_one_wrong_element_among_millions():
    a = np.ones(3_000_000, "f")
    b = a.copy()
    b[2_500_000] = 2
    assert "differs in 1 of 3,000,000 values" in (gap := compare(a, b, Tolerance())).message
    assert "[2500000]" in gap.message and gap.error == 1


def test_close_shows_the_noise_and_is_not_exact():
    a, b = parse(SCALED % 3), parse(SCALED % 3.000001)
    report = verify(a, b)
    assert (report.verdict, report.first_difference, report.noise) == ("close", None, 0)
    assert 0 < report.max_error < 1e-4
    assert verify(a, b, exact=True).verdict == "different"


def test_a_small_error_is_not_rounding():
    a, b = parse(SCALED % 3), parse(SCALED % 3.002)
    assert verify(a, b).verdict == "different"
    assert verify(a, b, rtol=1e-2).verdict == "close"
    assert verify(a, parse(SCALED % 3.000001), rtol=0, atol=0).verdict == "different"


@pytest.mark.parametrize(
    ("b", "words"),
    [
        ("g (float[N] u) => (float[N] y, float[N] z) { y = Neg(u) z = Abs(u) }", "input u"),
        ("g (float[N] x) => (float[N] y) { y = Neg(x) }", "no output z"),
        ("g (float[N] x) => (float[N] z, float[N] y) { y = Neg(x) z = Abs(x) }", "place of y"),
        ("g (float[N] x) => (float[N] y, double[N] z) { y = Neg(x) z = Cast<to=11>(x) }", "DOUBLE"),
    ],
)
def test_a_changed_interface_is_a_difference(b, words):
    a = parse("g (float[N] x) => (float[N] y, float[N] z) { y = Neg(x) z = Abs(x) }")
    report = verify(a, parse(b))
    assert report.verdict == "different" and words in report.first_difference.message


def test_old_initializers_are_no_inputs():
    text = "g (float[N] x, float k) => (float[N] y) <float k = {2}> { y = Mul(x, k) }"
    folded = parse(SCALED % 2, opset=8, ir_version=4)
    assert verify(parse(text, opset=8, ir_version=3), folded).verdict == "identical"
    assert verify(parse(text, opset=8, ir_version=4), folded).verdict == "different"


def test_b_may_accept_more_than_a():
    a = parse("g (float[N] x) => (float[N] y) <int64 i = {2}> { t = Gather(x, i) y = Neg(x) }")
    assert verify(a, parse("g (float[N] x) => (float[N] y) { y = Neg(x) }")).verdict == "identical"


@pytest.mark.parametrize("body", ["z = Sub(x, x) y = Div(z, z)", "y = Slice(x, k, k)"])
def test_nan_or_empty_results_prove_nothing(body):
    model = parse(f"g (float[N] x) => (float[?] y) <int64[1] k = {{1}}> {{ {body} }}")
    report = verify(model, model)
    assert report.verdict == "unverified" and "proves nothing" in report.reason


def test_random_ops_are_seeded_alike_whatever_their_names_and_order():
    moved = """g (float[N] x) => (float[N] y)
    { a = RandomNormalLike(x) unused = RandomNormalLike(x) i = Identity(x) b = RandomNormalLike(i)
      s = Add(x, b) y = Sub(s, a) }"""
    assert verify(parse(NOISY), parse(moved), exact=True).verdict == "identical"


def test_random_ops_in_functions_are_seeded_as_if_inlined():
    called = NOISY.replace("RandomNormalLike", "lab.draw")
    called += '<domain: "lab", opset_import: ["": 18]> draw (v) => (r) { r = RandomNormalLike(v) }'
    assert verify(parse(called), parse(NOISY), exact=True).verdict == "identical"


@pytest.mark.parametrize(
    ("old", "new", "value"),
    [
        ("Sub(s, b)", "Sub(s, a)", "b"),
        ("b = RandomNormalLike", "b = RandomNormalLike<scale=1.1>", "b"),
        ("Add", "Mul", "s"),
    ],
)
def test_randomness_hides_no_bug(old, new, value):
    report = verify(parse(NOISY), parse(NOISY.replace(old, new)))
    assert report.verdict == "different" and report.first_difference.value in (value, "y")


def test_b_must_survive_default_optimizations():
    text = "g (float[N] x) => (int64[1] y) <float[%s] t> { t = Tile(x, k) y = Shape(t) }"
    text = text.replace("t = Tile(x, k)", "u = NonZero(x) k = Shape<start=1>(u) t = Tile(x, k)")
    report = verify(parse(text % "?"), parse(text % 4))
    assert report.verdict == "different" and report.first_difference.cause == "optimization"


@pytest.mark.parametrize(
    ("old", "new"), [("float[K] w", "float[1] w"), ("Shape(w)", "Constant<value_ints=[1]>()")]
)
def test_a_default_may_be_overridden_at_another_size(old, new):
    text = """g (float[N] x, float[K] w) => (float[?] y, int64[1] k) <float[1] w = {2}> {
        y = Mul(x, w)  k = Shape(w) }"""
    a, b = parse(text), parse(text.replace(old, new))
    assert verify(a, b).verdict == "different"
    assert verify(a, b, dims={"K": 1}).verdict == "identical"


def test_a_b_that_does_not_load_differs_and_such_an_a_is_unverified():
    good, bad = parse(SCALED % 2), parse("g (float[N] x) => (float[N] y) { y = lab.Nope(x) }")
    report = verify(good, bad)
    assert report.verdict == "different" and "does not load" in report.first_difference.message
    report = verify(bad, bad)
    assert report.verdict == "unverified" and "--custom-ops" in report.reason


def test_weights_that_are_not_attached():
    model = parse(SCALED % 2)
    model.graph.initializers["k"].const_value = None
    assert "k has no data" in verify(model, model).reason


def weighted(scale=1):
    model = parse("g (float[N,64] x) => (float[N,64] y) <float w = {0}> { y = MatMul(x, w) }")
    weight = model.graph.initializers["w"]
    array = np.random.default_rng(0).normal(size=(64, 64)).astype("f") * scale
    weight.const_value, weight.shape = ir.tensor(array, name="w"), ir.Shape([64, 64])
    return model


def test_models_in_every_form(tmp_path):
    (tmp_path / "blobs").mkdir()
    ir.save(weighted(), tmp_path / "blobs" / "ü b", format="protobuf", external_data="w.data")
    (tmp_path / "t.onnxtxt").write_text("\ufeff" + ir.to_onnx_text(parse(SCALED % 2)), "utf-8")
    assert verify(ir.to_proto(weighted()), tmp_path / "blobs" / "ü b").verdict == "identical"
    assert verify(tmp_path / "t.onnxtxt", parse(SCALED % 2)).verdict == "identical"
    assert verify(tmp_path / "blobs" / "ü b", weighted(2)).first_difference.value == "y"


def test_a_model_in_a_cache_of_symlinks(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "abc"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    ir.save(weighted(), snapshot / "model.onnx", external_data="model.onnx_data")
    for number, name in enumerate(["model.onnx", "model.onnx_data"]):
        (snapshot / name).rename(blobs / str(number))
        (snapshot / name).symlink_to(f"../../blobs/{number}")
    assert verify(snapshot / "model.onnx", weighted()).verdict == "identical"
    assert verify(weighted(), snapshot / "model.onnx").verdict == "identical"


def saved_by_ort(model, path):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(path)
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    ort.InferenceSession(ir.to_proto(model).SerializeToString(), options)
    return path


def test_an_ort_file(tmp_path):
    path = saved_by_ort(weighted(), tmp_path / "b.ort")
    assert verify(weighted(), path).verdict == "identical"
    assert verify(path, weighted(2)).verdict == "different"
    assert verify(path, weighted(1.0005)).verdict == "unverified"  # no graph to trace


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ("{ a", "{ i = Identity(x) j = Identity(x) a", "identical"),
        ("Add", "Mul", "different"),
        ("b", "c", "unverified"),
    ],
)
def test_random_ops_in_an_ort_file(tmp_path, old, new, verdict):
    text = NOISY.replace("Sub", "Max")
    moved = text.replace(old, new).replace("s =", "n = Neg(x) s =").replace("{ a", "{ k = Neg(x) a")
    assert (
        verify(parse(text), saved_by_ort(parse(moved), tmp_path / "b.ort"), seed=9).verdict
        == verdict
    )


def test_verifying_changes_neither_model():
    a, b = parse(NOISY), weighted()
    before = [ir.to_proto(model) for model in (a, b)]
    verify(a, a)
    verify(b, weighted(2))
    assert [ir.to_proto(model) for model in (a, b)] == before


def test_the_report_is_plain_json():
    report = verify(parse(SCALED % 1), parse("g (float[N] x) => (float[N] y) { y = Log(x) }"))
    record = json.loads(json.dumps(report.to_json(), allow_nan=False))
    assert record["runs"] == report.runs > 0 and not report
    assert record["first_difference"].items() >= {"node": "Mul(y)", "value": "y"}.items()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"provider": "abacus"}, "it has .*CPUExecutionProvider"),
        ({"custom_ops": "nowhere.so"}, "nowhere.so does not exist"),
        ({"rtol": -1}, "--rtol"),
        ({"seed": -1}, "--seed"),
        ({"dims": ["Q=3"]}, "its dims are N"),
    ],
)
def test_bad_arguments(options, words):
    with pytest.raises(InputError, match=words):
        verify(parse(SCALED % 1), parse(SCALED % 1), **options)


def test_a_provider_by_its_short_name():
    model = onnx.ModelProto.FromString(ir.to_proto(weighted()).SerializeToString())
    assert verify(model, model, provider="cpu").verdict == "identical"


@needs_new_runtime("loads a poisoned annotation")
def test_an_original_that_only_loads_without_its_stored_shapes():
    path = ROOT / "models" / "sentinel_overflow.onnxtxt"
    report = verify(path, pipeline()(load(path)).model)
    assert report.verdict == "identical" and "without its stored shapes" in report.notes[0]
    report = verify(path, path)
    assert report.verdict == "unverified" and "neither model" in report.reason


def test_sizes_at_which_a_pad_would_overread_never_run():
    path = ROOT / "models" / "mel_frontend.onnxtxt"
    report = verify(path, pipeline()(load(path)).model, dims={"N": (0, 500)})
    assert report.verdict == "identical"
    assert min(sizes["N"] for sizes in report.sizes) == 201
    assert "would reflect" in verify(path, path, dims={"N": 200}).reason


def test_a_pad_in_a_branch_not_taken_rules_no_size_out():
    model = parse("""g (float[N] x) => (float[?] y) <int64 nine = {9}, int64[2] pads = {8, 8}> {
        n = Size(x) long = Greater(n, nine)
        y = If(long) <then_branch = t () => (float[?] a) { a = Pad<mode="reflect">(x, pads) },
                      else_branch = e () => (float[?] b) { b = Neg(x) }> }""")
    assert verify(model, model, dims={"N": 3}).verdict == "identical"


def test_a_difference_in_the_last_of_many_large_outputs():
    text = """g (float[600000] x) => (float[600000] p, float[600000] q, float[600000] r)
        { p = Neg(x)  q = Abs(x)  r = %s(x) }"""
    a, b = parse(text % "Relu"), parse(text % "Abs")
    sample = {"x": np.linspace(-1, 1, 600_000, dtype=np.float32)}
    assert verify(a, a, inputs=sample).verdict == "identical"
    assert verify(a, b, inputs=sample).first_difference.value == "r"
