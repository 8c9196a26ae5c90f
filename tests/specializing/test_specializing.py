"""`--set`, `--freeze-defaults` and `--outputs`: the passes, and verification under them."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnx_preflight as pf
from common import same_bits
from onnx_preflight.cli import main
from support import load_case, op_types, parse, run

HERE = Path(__file__).parent
RATES, DEFAULTS = HERE / "rate_switch_if.onnxtxt", HERE / "weights_as_inputs.onnxtxt"
X = np.float32([[1, -2, 3, 4]])
TWO_OUTPUTS = """g (float[N] x, float[N] k) => (float[N] a, float[N] b, float[N] c)
    <float[1] w = {3}> { a = Neg(x)  t = Mul(k, w)  b = Add(a, t)  c = Abs(a) }"""


def names(values):
    return [value.name for value in values]


def cli(capsys, *args):
    status = main([*map(str, args), "--json"])
    return status, json.loads(capsys.readouterr().out)


@pytest.fixture
def rates(tmp_path):
    pf.save(pf.load(RATES), tmp_path / "rates.onnx")
    return tmp_path / "rates.onnx"


@pytest.mark.parametrize("path", [RATES, DEFAULTS], ids=lambda path: path.stem)
def test_graph_shrinks_and_is_proven(path, tmp_path, capsys):
    flags, nodes = (line.partition(":")[2] for line in path.read_text().splitlines()[2:4])
    status, report = cli(capsys, "rewrite", path, "-o", tmp_path / "m.onnx", *flags.split())
    assert status == 0 and report["nodes_after"] <= int(nodes)
    assert report["verification"]["proven"] and report["verification"]["runs"]
    assert report["open_dims"] == []
    original, (feed,) = load_case(path)
    assert names(ir.load(tmp_path / "m.onnx").graph.inputs) == ["x"]
    assert same_bits(run(original, feed), run(tmp_path / "m.onnx", {"x": feed["x"]}))


def test_other_branch_goes_with_its_weight():
    model = pf.pipeline(set={"sr": 8000})(pf.load(RATES)).model
    assert "w8" in model.graph.initializers and "w16" not in model.graph.initializers
    assert not pf.pipeline(set=["sr=8_000"])(model).modified
    with pytest.raises(pf.InputError, match="no input sr to set; its inputs are x"):
        pf.SetInputsPass({"sr": 16000})(model)


def test_summary_lists_the_open_dims(tmp_path, capsys):
    main(["rewrite", str(RATES), "-o", str(tmp_path / "m.onnx"), "--dim=B=1", "--no-verify"])
    assert "still open: T\n" in capsys.readouterr().out


@pytest.mark.parametrize("ir_version", [3, 10])
@pytest.mark.parametrize(
    ("port", "text", "expected"),
    [
        ("bool[1]", "true", [True]),
        ("bool", "False", False),
        ("int64", "9007199254740993", 2**53 + 1),
        ("int32[2]", "1e3", [1000, 1000]),
        ("float[K]", "0.5,-inf", [0.5, -np.inf]),
        ("float16[1,2]", "[[1, 2]]", [[1, 2]]),
        ("int64[K]", "[]", []),
        ("string[1]", "en=US", ["en=US"]),
        ("string[1]", "[CLS]", ["[CLS]"]),
        ("string[K]", "['a', 'b']", ["a", "b"]),
    ],
)
def test_value_takes_the_type_of_its_input(port, text, expected, ir_version):
    model = parse(f"g ({port} v) => ({port} y) {{ y = Identity(v) }}", 8, ir_version)
    dtype = model.graph.inputs[0].dtype.numpy()
    pf.SetInputsPass([f"v={text}"])(model)
    onnx.checker.check_model(ir.to_proto(model))
    (y,) = run(model, {})
    assert y.dtype == dtype and y.tolist() == expected


@pytest.mark.parametrize(
    ("port", "spec", "message"),
    [
        ("int64", "v", "write INPUT=VALUE"),
        ("int64", "w=1", "no input w to set; its inputs are v"),
        ("int64", "v=1.5", "it is int64.*whole number"),
        ("int64", "v=", "whole number"),
        ("uint8", "v=-1", "from 0 to 255"),
        ("int64", "v=9223372036854775808", "whole number"),
        ("bool[1]", "v=2", "true or false"),
        ("bool[1]", "v=yes", "true or false"),
        ("float16", "v=1e9", "range"),
        ("float", "v=[1]", "one value"),
        ("float[2]", "v=[1,2,3]", r"float\[2\]"),
        ("float[K]", "v=1", "a list"),
        ("float[2,2]", "v=[[1,2],[3]]", "list"),
        ("float[100000,100000,100]", "v=0", "too large"),
        ("seq(float)", "v=1", "not a tensor"),
    ],
)
def test_unfit_value_is_refused(port, spec, message):
    with pytest.raises(pf.InputError, match=message):
        pf.SetInputsPass([spec])(parse(f"g ({port} v) => ({port} y) {{ y = Identity(v) }}"))


def test_value_at_which_the_model_fails_changes_nothing():
    model = parse("g (float[6] x, int64[2] to) => (float[?,?] y) { y = Reshape(x, to) }")
    before = ir.to_proto(model)
    with pytest.raises(pf.InputError, match=r"cannot run with to=\[4, 4\]"):
        pf.SetInputsPass({"to": [4, 4]})(model)
    assert ir.to_proto(model) == before


def test_value_that_only_an_untaken_branch_cannot_bear_stays_hidden():
    model = parse("""g (float[6] x, int64[2] to, bool c) => (float y) { y = If(c) <
        then_branch = a () => (float p) { r = Reshape(x, to)  p = ReduceMax<keepdims=0>(r) },
        else_branch = b () => (float q) { q = ReduceMin<keepdims=0>(x) }> }""")
    pf.pipeline(set={"to": [4, -1]})(model)
    assert run(model, {"x": np.ones(6, np.float32), "c": np.array(False)}) == [1]


def test_verify_compares_at_the_value(rates, tmp_path, capsys):
    narrow = tmp_path / "narrow.onnx"
    pf.rewrite(rates, narrow, set={"sr": 8000}, verify=False)
    status, report = cli(capsys, "verify", rates, narrow, "--set", "sr=8000")
    assert (status, report["proven"], report["condition"]) == (0, True, "sr=8000")
    assert "If(h): then" not in report["branches_not_run"]
    assert pf.verify(rates, narrow, set={"sr": 16000}).verdict == "different"
    assert "no input sr" in pf.verify(rates, narrow).first_difference.message
    assert pf.verify(rates, rates, set={"sr": 16000}, prove_only=True).proven


@pytest.mark.parametrize("dim", ["K=2", "K=1..4", "s:0=2"])
def test_a_dim_of_a_set_input_may_be_given_too(dim, tmp_path):
    text = "g (float[N] x, float[K] s) => (float[?] y) { y = Concat<axis=0>(x, s) }"
    pf.save(parse(text), source := tmp_path / "a.onnx")
    both = {"set": ["s=[1,2]"], "dims": [dim, "N=3"]}
    assert pf.rewrite(source, tmp_path / "b.onnx", **both).verification.proven
    assert pf.verify(source, tmp_path / "b.onnx", prove_only=True, **both).proven
    assert pf.check(source, ignore=["load", "spec"], **both).ok and pf.plan(source, **both)
    with pytest.raises(pf.InputError, match="fixed at 5"):
        pf.rewrite(source, tmp_path / "b.onnx", set=["s=[1,2,3,4,5]"], dims=[dim])


def test_samples_may_hold_the_set_input(rates, tmp_path):
    samples = [{"x": X, "sr": 16000}, {"x": X + 1}, {"x": X, "sr": 8000}]
    report = pf.rewrite(rates, tmp_path / "m.onnx", set={"sr": 16000}, inputs=samples).verification
    assert report.runs == 2 and any("skipped 1" in note for note in report.notes)
    with pytest.raises(pf.InputError, match="another value for sr"):
        pf.rewrite(rates, tmp_path / "m.onnx", set={"sr": 16000}, inputs=samples[2])


@pytest.mark.parametrize(
    ("load", "rewrite"),
    [
        (lambda: pf.load(RATES), pf.pipeline(set={"sr": 16000})),
        (lambda: pf.load(DEFAULTS), pf.FreezeDefaultsPass()),
        (lambda: parse(TWO_OUTPUTS), pf.KeepOutputsPass(["c"])),
    ],
)
def test_verified_knows_the_condition(load, rewrite):
    verified = pf.Verified(rewrite)
    model = verified(load()).model
    assert verified.report.proven and verified.report.condition
    again = pf.Verified(rewrite, prove_only=True)
    assert not again(model).modified and again.report.condition is None


def test_verified_catches_a_pass_that_stores_another_value():
    class Wrong(pf.SetInputsPass):
        def rewrite(self, context):
            super().rewrite(context)
            context.model.graph.initializers["sr"].const_value = ir.tensor(8000, name="sr")

    model = pf.load(RATES)
    with pytest.raises(pf.VerificationError):
        pf.Verified(Wrong({"sr": 16000}))(model)
    assert names(model.graph.inputs) == ["x", "sr"]


def test_outputs_come_in_the_given_order(tmp_path):
    source, result = tmp_path / "a.onnx", tmp_path / "b.onnx"
    pf.save(parse(TWO_OUTPUTS), source)
    report = pf.rewrite(source, result, outputs=["c", "a"])
    model = ir.load(result)
    assert report.verification.proven and op_types(model) == ["Neg", "Abs"]
    assert (names(model.graph.inputs), names(model.graph.outputs)) == (["x", "k"], ["c", "a"])
    assert not model.graph.initializers
    assert pf.verify(source, result, prove_only=True).verdict == "different"
    with pytest.raises(pf.InputError, match="no output q; choose from a, b, c"):
        pf.rewrite(source, result, outputs=["q"])


def test_check_and_plan_take_a_value(capsys, tmp_path):
    model = parse("""g (float[N] x, int64[1] n, bool long) => (float[?] y)
        <int64[1] s = {1}, int64[1] e = {MAX}> { wide = Tile(x, n)  y = If(long) <
        then_branch = a () => (float[?] p) { p = Slice(wide, s, e) },
        else_branch = b () => (float[?] q) { q = Neg(wide) }> }""")
    pf.save(model, path := tmp_path / "m.onnx")
    assert cli(capsys, "check", path, "--set", "long=true")[0] == 1
    assert cli(capsys, "check", path, "--set", "long=false")[0] == 0
    _, plan = cli(capsys, "plan", path, "--dim", "N=1024", "--set", "n=64", "--set", "long=false")
    assert plan["live_peak_bytes"] == pytest.approx(2 * 64 * 1024 * 4, rel=0.02)
    pf.check(model, set={"n": 2})
    assert names(model.graph.inputs) == ["x", "n", "long"]
