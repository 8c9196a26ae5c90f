"""`--target` where no target runtime is needed. Those that run one are in targets/."""

import dataclasses
import json
import subprocess
import sys

import pytest

import onnx_preflight as pf
from onnx_preflight.rewrites import TARGET_PASSES
from onnx_preflight.targets import TARGETS, Hazard
from onnx_preflight.targets.target import needs_module
from support import ROOT, command, op_types, parse, rewritten

STFT = """g (float[B,N] x) => (float[B,?,5,2] y)
    <int64 hop = {4}, int64 n = {8}, float[8] w = {1, 1, 1, 1, 1, 1, 1, 1}> { y = STFT(x, hop, w, n) }"""


@pytest.fixture
def stft(tmp_path):
    return pf.save(parse(STFT), tmp_path / "stft.onnx")[0]


@pytest.fixture
def absent(monkeypatch):
    """A target that is not installed, with one likely hazard."""
    likely = Hazard(name="stft", ops=("STFT",), message="{op} may be slow", certain=False)
    target = dataclasses.replace(
        TARGETS["tract"],
        name="absent",
        hazards=(likely,),
        missing=needs_module("no_such", "absent"),
    )
    monkeypatch.setitem(TARGETS, "absent", target)


def test_checking_for_a_target_imports_no_runtime(stft):
    program = f"""import sys, onnx_preflight as pf
for name in {list(TARGETS)}: pf.check({str(stft)!r}, target=name)
assert not {{"openvino", "tract", "MNN", "onnxruntime"}} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_every_hazard_has_a_way_out():
    passes = {kind.name for kind in (*TARGET_PASSES, pf.SplitSequencesPass)}
    for target in TARGETS.values():
        assert len({hazard.name for hazard in target.hazards}) == len(target.hazards)
        for hazard in target.hazards:
            assert hazard.rewrite in passes if hazard.rewrite else hazard.fix, hazard.name


def test_check_finds_what_rewrite_mends(stft):
    done = command("check", stft, "--target", "tract", "--json")
    report = json.loads(done.stdout)
    assert done.returncode == 1 and "warnings" in report
    assert any("rewrite --target tract" in finding["fix"] for finding in report["findings"])
    assert pf.check(stft).ok

    after = rewritten(pf.pipeline(target="tract"), STFT, sizes=[2, 9, 20])
    assert op_types(after) == ["Unsqueeze", "STFT"]
    assert pf.check(after, target="tract").ok


def test_a_warning_fails_only_a_strict_check(stft, absent):
    report = pf.check(stft, target="absent", ignore=["spec"])
    assert report.ok and [warning.message for warning in report.warnings] == ["STFT may be slow"]
    assert not pf.check(stft, target="absent", strict=True, ignore=["spec"]).ok
    assert pf.check(stft, target="absent", strict=True, ignore=["spec", "target"]).ok


def test_a_missing_runtime_is_no_pass_but_rewrite_still_writes(stft, absent, tmp_path):
    report = pf.verify(stft, stft, target="absent")
    assert report.exit_status == 3 and "pip install '.[absent]'" in report.reason

    result = pf.rewrite(stft, tmp_path / "out.onnx", target="absent")
    assert result.files[0].exists() and "pip install" in result.verification.notes[-1]
    assert result.to_json()["verification"]["target"] == {"name": "absent", "verdict": "unverified"}


POOL = "g (float[1,1,H,W] x) => (float[1,1,?,?] y) { y = MaxPool<kernel_shape=[2,2], dilations=[2,2]>(x) }"
SAMPLES = "g (float[N] x) => (int64[1] y) <int64[1] k = {480000}> { n = Shape(x) y = Mul(n, k) }"
SQUARES = """g (float[N] x) => (float[?] y) <int64 zero = {0}, int64 one = {1}, int64 k = {7}>
    { s = Shape(x) n = Squeeze(s) r = Range(zero, n, one) q = Mul(r, r) m = Mul(q, k) y = Cast<to=1>(m) }"""


@pytest.mark.parametrize(
    ("text", "target", "dims", "word"),
    [
        (POOL, "webgpu", None, "dilations"),
        (SAMPLES, "openvino", ["N=1..5000"], "int32"),
        (SQUARES, "mnn", ["N=1..30000"], "largest safe N is 17,516"),
    ],
)
def test_a_finding_that_is_left_fails_without_the_runtime(text, target, dims, word, tmp_path):
    source, output = pf.save(parse(text), tmp_path / "a.onnx")[0], tmp_path / "b.onnx"
    with pytest.raises(pf.VerificationError, match=word) as caught:
        pf.rewrite(source, output, target=target, dims=dims, prove_only=True)
    assert caught.value.exit_status == 1 and not output.exists()
    assert pf.rewrite(source, output, target=target, dims=dims, verify=False).exit_status == 1
    assert output.exists()


def test_bad_names_are_explained(stft):
    with pytest.raises(pf.InputError, match="no target tvm; choose from openvino"):
        pf.check(stft, target="tvm")
    with pytest.raises(pf.InputError, match="give --target too"):
        pf.pipeline(passes=["stft-rank"])


def test_a_missing_op_over_constants_is_advised_to_be_folded():
    model = pf.load(ROOT / "models/mel_frontend.onnxtxt")
    (finding,) = pf.check(model, target="openvino").findings
    assert "--fold-floats" in finding.fix
    pf.pipeline(fold_floats=True, max_growth="1MiB")(model)
    assert pf.check(model, target="openvino").ok
