"""A verdict says what was proven, what ran, and what no run could have seen."""

import json
import subprocess

import numpy as np
import onnx_ir as ir
import pytest

import onnx_preflight as pf
from onnx_preflight.cli import main
from onnx_preflight.proof import Proof
from onnx_preflight.verification import proving, verify
from support import parse

SLICED = """g (float[N] x) => (float[?] y) <int64[1] s = {0}, int64[1] e = {%s}>
{ [cut] t = Slice(x, s, e) y = %s(t) }"""
WHOLE = "g (float[N] x) => (float[?] y) { y = %s(x) }"


@pytest.fixture
def command(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line, **models):
        for name, text in models.items():
            ir.save(parse(text), f"{name}.onnx")
        status = main(line.split())
        return status, " ".join("".join(capsys.readouterr()).split())

    return run


def test_the_first_line_says_what_was_shown(command):
    status, text = command("verify a.onnx b.onnx", a=SLICED % ("MAX", "Neg"), b=WHOLE % "Neg")
    assert status == 0 and text.startswith("identical: proven for every size, and the same bits in")
    twice = "g (float[N] x) => (float[?] y) { n = Neg(x) y = Abs(n) }"
    status, text = command("verify a.onnx b.onnx", a=twice, b=WHOLE % "Abs")
    assert status == 0 and "runs; not proven" in text


def test_a_model_that_cannot_run_is_offered_the_proof_which_starts_no_worker(command, monkeypatch):
    status, text = command("rewrite a.onnx -o b.onnx", a=SLICED % ("MAX", "lab.Custom"))
    assert status == 3 and "--prove-only passes" in text
    monkeypatch.setattr(subprocess, "Popen", None)
    assert command("rewrite a.onnx -o b.onnx --prove-only")[0] == 0
    status, text = command("verify a.onnx b.onnx --prove-only --json")
    shown = {"verdict": "identical", "proven": True, "runs": 0, "unobserved": []}
    assert status == 0 and json.loads(text).items() >= shown.items()
    status, text = command("verify a.onnx c.onnx --prove-only", c=SLICED % (9, "lab.Custom"))
    assert status == 3 and "is not proven equal" in text


def test_verified_takes_a_proof_alone():
    checked = pf.Verified(pf.pipeline(), prove_only=True)
    checked(parse(SLICED % ("MAX", "lab.Custom")))
    assert checked.report.proven and checked.report.runs == 0


@pytest.mark.parametrize("flag", ["--no-verify", "--inputs x.npz"])
def test_prove_only_excludes_flags_about_runs(command, flag):
    status, text = command(f"rewrite a.onnx -o b.onnx --prove-only {flag}", a=WHOLE % "Neg")
    assert status == 2 and "drop one" in text


def test_a_pin_counts_for_the_proof_and_a_range_does_not():
    a, b = parse(SLICED % (9, "Neg")), parse(WHOLE % "Neg")
    pinned, ranged = verify(a, b, dims={"N": 5}), verify(a, b, dims={"N": (1, 9)})
    assert (pinned.verdict, pinned.proven, pinned.pins) == ("identical", True, {"N": 5})
    assert (ranged.verdict, ranged.proven, ranged.unobserved) == ("identical", False, [])


def test_a_run_wins_over_a_proof(monkeypatch):
    monkeypatch.setattr(proving, "prove", lambda *_: Proof())
    report = verify(parse(WHOLE % "Neg"), parse(WHOLE % "Abs"))
    assert (report.verdict, report.proven) == ("different", False)
    assert "bug in onnx-preflight" in report.notes[-1]


def test_a_difference_that_a_mask_hid_is_unobserved():
    text = """g (float[N] x, bool[N] keep) => (float[N] y, float[N] n) <float zero = {0}>
    { [last] f = %s(x) y = Where(keep, f, zero) n = Neg(x) }"""
    a, b, x = parse(text % "Log"), parse(text % "Sqrt"), np.arange(2, 5, dtype="f")
    report = verify(a, b, inputs={"x": x, "keep": x < 0})
    assert (report.verdict, report.unobserved) == ("unverified", ["last"])
    assert verify(a, b).verdict == "different"


def test_a_changed_row_that_no_run_read_is_unobserved():
    text = "g (int64[N] i) => (float[N] y) <float[3] t = {1, 2, %s}> { [look] y = Gather(t, i) }"
    report = verify(parse(text % 3), parse(text % 4), inputs={"i": [0, 1]})
    assert (report.verdict, report.unobserved) == ("unverified", ["look"])


def test_a_difference_at_sizes_too_large_to_run_is_unobserved():
    a, b = parse(SLICED % (300_000_000, "Neg")), parse(WHOLE % "Neg")
    report = verify(a, b, memory_limit="256MiB")
    assert (report.verdict, report.unobserved) == ("unverified", ["cut"])


@pytest.mark.parametrize(
    ("body", "verdict"), [("p = Sin(x)", "unverified"), ("n = Neg(x) p = Abs(n)", "identical")]
)
def test_a_difference_in_a_branch_that_never_ran_is_unobserved(body, verdict):
    text = """g (float[N] x, bool c) => (float[N] y) { y = If(c) <
      then_branch = t () => (float[N] p) { %s }, else_branch = e () => (float[N] q) { q = Neg(x) }> }"""
    inputs = {"x": [1.0, -2.0], "c": False}
    report = verify(parse(text % "[rare] p = Abs(x)"), parse(text % body), inputs=inputs)
    assert (report.verdict, report.unobserved) == (verdict, ["rare"])


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("r = Relu(x) y = Relu(r)", "y = Relu(x)"),
        ("n = Neg(x) y = Add(w, n)", "n = Neg(x) y = Add(n, w)"),
        ("n = Neg(x) m = Mul(n, w) y = Neg(m)", "y = Mul(x, w)"),
        ("m = ReduceMax(x, last) s = Sub(x, m) y = Softmax(s)", "y = Softmax(x)"),
        (
            "n = NonZero(x) s = Shape(n) t = Reshape(n, s) c = Cast<to=1>(t) y = Abs(c)",
            "n = NonZero(x) t = Reshape(n, rows) c = Cast<to=1>(t) y = Abs(c)",
        ),
    ],
)
def test_a_harmless_inner_difference_passes(a, b):
    text = """g (float[N,2] x) => (float[?,?] y)
    <float[2] w = {3, 5}, int64[1] last = {1}, int64[2] rows = {2, -1}> { %s }"""
    report = verify(parse(text % a), parse(text % b))
    assert report.ok and not report.unobserved


def test_outputs_that_never_vary_pass_only_with_a_proof():
    text = "g (float[N] x) => (bool[N] y) { %s y = Less(p, p) }"
    a = parse(text % "p = Abs(x)")
    assert verify(a, a).verdict == "identical"
    report = verify(a, parse(text % "n = Neg(x) p = Max(x, n)"))
    assert report.verdict == "unverified" and "proves nothing" in report.reason


def test_a_seed_repeats_the_whole_report():
    a, b = parse(SLICED % (700, "Neg")), parse(WHOLE % "Neg")
    assert verify(a, b, seed=5).to_json() == verify(a, b, seed=5).to_json()
