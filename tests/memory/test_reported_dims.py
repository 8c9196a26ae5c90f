"""Which dims a user has to bound, what reports call them, and what `check` says of memory."""

import json

import onnx
import pytest

import onnx_preflight as pf
from onnx_preflight.cli import main
from onnx_preflight.dims import with_labels
from support import parse

TABLE = """<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3]>
g (float[?,1] age, float[?,1] fare, int64[?,1] deck, float[?,1] size) => (int64[?] label, seq(map(int64, float)) odds)
<int64[2] rows = {-1, 2}> {
    numbers = Concat<axis=1>(age, fare)
    scaled = ai.onnx.ml.Scaler<offset=[0.0], scale=[2.0]>(numbers)
    hot = ai.onnx.ml.OneHotEncoder<cats_int64s=[0, 1]>(deck)
    flat = Reshape(hot, rows)
    all = Concat<axis=1>(scaled, flat, size)
    label, scores = ai.onnx.ml.LinearClassifier<classlabels_ints=[0, 1], intercepts=[0.0, 0.0],
        coefficients=[1.0, 1.0, 1.0, 1.0, 1.0, 2.0, 2.0, 2.0, 2.0, 2.0]>(all)
    odds = ai.onnx.ml.ZipMap<classlabels_int64s=[0, 1]>(scores) }"""
OUTER = "g (float[{0},1] x) => (float[?,?] y) {{ z = Transpose(x)  y = Mul(x, z) }}"


@pytest.mark.parametrize("column", ["age", "deck", "size"])
def test_one_dim_bounds_all_columns_of_a_table(column):
    table = onnx.parser.parse_model(TABLE)
    plan = pf.plan(table, dims=[f"{column}:0=..1000"], budget="1GiB")
    assert plan.sizes == dict.fromkeys(["age:0", "fare:0", "deck:0", "size:0"], 1000)
    assert plan.within_budget
    fitted = pf.plan(table, fit=f"{column}:0", budget="64MiB")
    assert set(fitted.sizes.values()) == {fitted.fit[f"{column}:0"]} and fitted.within_budget


def test_one_dim_is_asked_for_and_measured():
    table = onnx.parser.parse_model(TABLE)
    with pytest.raises(pf.InputError, match="no upper bound for age:0;"):
        pf.plan(table)
    assert pf.plan(table, dims=["fare:0=100"], measure=True).measure_error is None


def test_a_wide_table():
    names = [f"c{i}" for i in range(200)]
    inputs = ", ".join(f"float[?,1] {name}" for name in names)
    model = parse(f"g ({inputs}) => (float[?,200] y) {{ y = Concat<axis=1>({', '.join(names)}) }}")
    assert pf.plan(model, dims=["c77:0=..1000"]).live_peak_bytes == 2 * 200 * 1000 * 4


def test_rows_that_are_stacked_need_a_bound_each():
    model = parse("g (float[?,1] a, float[?,1] b) => (float[?,1] y) { y = Concat<axis=0>(a, b) }")
    with pytest.raises(pf.InputError, match="no upper bound for b:0;"):
        pf.plan(model, dims=["a:0=..8"])


@pytest.mark.parametrize("name", ["s16", "unk__3", "x_dynamic_axes_1", '"4*s1"'])
def test_a_made_up_name_goes_by_its_axis(name, tmp_path, capsys):
    pf.save(parse(OUTER.format(name)), path := tmp_path / "m.onnx")
    assert main(["plan", str(path)]) == 2
    assert main(["plan", str(path), "--dim", "x:0=..40000", "--budget", "1GiB"]) == 1
    assert main(["check", str(path), "--dim", "x:0=..40000"]) == 0
    printed = "".join(capsys.readouterr())
    assert name.strip('"') not in printed
    assert "y: float[x:0, x:0]" in printed and "Lower x:0 to" in printed


def test_a_label_bounds_all_axes_with_that_made_up_name():
    model = parse("g (float[s3] a, float[s3] b) => (float[?] y) { y = Concat<axis=0>(a, b) }")
    assert pf.plan(model, dims=["a:0=..8"]).sizes == {"s3": 8}
    apart = pf.plan(model, dims=["a:0=..8", "b:0=..5"])
    assert sorted(apart.sizes.values()) == [5, 8]


def test_programs_still_find_a_dim_under_the_models_name():
    plan = pf.plan(parse(OUTER.format("s16")), dims={"s16": 8})
    assert (plan.sizes, plan.labels) == ({"s16": 8}, {"s16": "x:0"})


def test_only_whole_names_get_a_label():
    text = "/s1/Conv needs s1//2 + s12 + net.s1, and 4//s1."
    assert with_labels(text, {"s1": "x:0"}) == "/s1/Conv needs x:0//2 + s12 + net.s1, and 4//x:0."


def test_a_size_is_printed_as_it_is_within_the_ranges():
    model = parse("""g (float[N] x) => (float[?] y) <int64[1] s = {1}, int64[1] e = {100}>
        { y = Slice(x, s, e) }""")

    def printed(bound):
        return {t.name: t.expression for t in pf.plan(model, dims=[bound]).peak_tensors}["y"]

    assert printed("N=..50") == "[N - 1]"
    assert printed("N=..500") == "[min(N - 1, 99)]"


def test_check_states_the_memory_that_plan_finds(tmp_path, capsys):
    pf.save(model := parse(OUTER.format("N")), path := tmp_path / "m.onnx")
    plan = pf.plan(model, dims=["N=..1024"])
    assert main(["check", str(path), "--dim", "N=..1024", "--strict", "--json"]) == 0
    memory = json.loads(capsys.readouterr().out)["memory"]
    assert memory["live_peak_bytes"] == plan.live_peak_bytes
    assert (memory["ort_peak_bytes"], memory["sizes"]) == (plan.ort_peak_bytes, {"N": 1024})
    main(["check", str(path), "--dim", "N=..1024"])
    assert "Memory at N = 1,024\n  4.0 MiB of activations" in capsys.readouterr().out
    assert pf.check(model).memory is None


def test_check_warns_of_a_stored_bound_that_takes_over_2_gib():
    model = parse("g (float[B,s16] x) => (float[?,?] y) { y = Neg(x) }")
    ranges = "{s0: VR[1, 1], s16: VR[2, 300000000]}"
    model.graph.metadata_props["pkg.torch.export.ExportedProgram.range_constraints"] = ranges
    (warning,) = pf.check(model).warnings
    assert (warning.kind, warning.dims) == ("memory", {"s16": 300_000_000})
    assert warning.message == "activations take 2.2 GiB at the upper bound, x:1 = 300,000,000"
    assert not pf.check(model, dims=["x:1=..200000000"]).warnings
    assert not pf.check(model, ignore=["memory"]).warnings


def test_verify_uses_the_label_too(tmp_path, capsys):
    pf.save(parse(OUTER.format("s16")), a := tmp_path / "a.onnx")
    pf.save(parse(OUTER.format("s16").replace("Mul", "Add")), b := tmp_path / "b.onnx")
    assert main(["verify", str(a), str(b), "--save-input", str(tmp_path / "input.npz")]) == 1
    printed = capsys.readouterr().out
    assert "x:0=" in printed and "s16" not in printed
