"""`verify --target` and `rewrite --target`, with the real runtimes."""

import json

import pytest

import onnx_preflight as pf
from support import command, parse

SHIFTED = """g (float[B,N] x) => (float[B,?] y) <int64[4] p = {0, 1, 0, -1}>
    { a = Relu(x)  b = Neg(a)  shifted = Pad(b, p)  c = Abs(shifted)  y = Add(c, x) }"""


def saved(text, tmp_path):
    return pf.save(parse(text), tmp_path / "in.onnx")[0]


@pytest.mark.parametrize(("target", "cause"), [("mnn", "jump"), ("tract", "failure")])
def test_wrong_values_and_a_crash_name_the_node(target, cause, tmp_path):
    path = saved(SHIFTED, tmp_path)
    done = command(
        "verify", path, path, "--target", target, "--json", "--save-input", tmp_path / "x.npz"
    )
    report = json.loads(done.stdout)
    assert done.returncode == 1 and report["target"] == {"name": target, "verdict": "different"}
    assert (report["first_difference"]["value"], report["first_difference"]["cause"]) == (
        "shifted",
        cause,
    )

    mended = pf.rewrite(path, tmp_path / "out.onnx", target=target).verification
    assert mended.proven and mended.target.verdict == "close" and mended.target.runs > 1


def test_a_result_that_fails_in_the_target_is_not_written(tmp_path):
    path = saved("g (float[N,2,2] x) => (float[N] y) { y = Det(x) }", tmp_path)
    with pytest.raises(pf.VerificationError, match=r"fails in OpenVINO.*Det.*--no-verify"):
        pf.rewrite(path, tmp_path / "out.onnx", target="openvino")
    assert not (tmp_path / "out.onnx").exists()


@pytest.mark.parametrize("target", ["openvino", "mnn"])
def test_random_ops_are_compared_on_one_value(target):
    model = parse("g (float[N,4] x) => (float[N,4] y) { r = RandomNormalLike(x)  y = Add(x, r) }")
    assert pf.verify(model, model, target=target).target.verdict == "close"


def test_dims_keep_their_ranges_when_they_get_names(tmp_path):
    path = saved("g (float[?,4] x) => (float[?,4] y) { y = Relu(x) }", tmp_path)
    report = pf.rewrite(path, tmp_path / "out.onnx", target="tract", dims=["x:0=1..9"])
    assert report.verification.proven and report.verification.target.verdict == "close"
    assert max(size for run in pf.verify(*report.files * 2).sizes for size in run.values()) == 9
