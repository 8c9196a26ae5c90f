"""The measures of the outputs, the gates, and the command."""

import json

import numpy as np
import onnx_ir as ir
import pytest

import onnx_preflight as pf
from onnx_preflight.cli import main
from support import ROOT, parse

RNG = np.random.default_rng(0)
LOSSY = ROOT / "tests" / "comparison" / "lossy"


def compared(pairs, name="logits", **options):
    """Compare models whose outputs are these arrays."""
    dims = ",".join(["N", *map(str, pairs[0][0].shape[1:])])
    head = f"g (float[{dims}] a, float[{dims}] b) => (float[{dims}] {name})"
    a, b = (parse(f"{head} {{ {name} = Identity({side}) }}") for side in "ab")
    feeds = [{"a": np.float32(ours), "b": np.float32(theirs)} for ours, theirs in pairs]
    return pf.compare(a, b, inputs=feeds, **options)


def test_the_measures_are_those_of_numpy():
    a = np.float32(RNG.normal(size=(3, 40, 10)))
    b = np.float32(a + RNG.normal(size=a.shape) * [[[0.01]], [[0.1]], [[0.02]]])
    report = compared(list(zip(a, b)))
    (output,) = report.outputs
    assert report.ok and not report.generated and output.worst.sample == "inputs[1]"
    for found, x, y in ((output, a, b), (output.worst, a[1], b[1])):
        norm = np.linalg.norm
        assert found.cosine == pytest.approx((x * y).sum() / norm(x) / norm(y), abs=1e-6)
        assert found.snr_db == pytest.approx(20 * np.log10(norm(x) / norm(x - y)), abs=1e-4)
        assert found.max_error == np.abs(x - y).max()
        assert found.top1 == (x.argmax(-1) == y.argmax(-1)).mean() < 1
    assert "top-1" in compared(list(zip(a, b)), min_top1=0.999).outputs[0].failure
    assert "on inputs[1]" in compared(list(zip(a, b)), min_cosine=0.997).outputs[0].failure


def test_a_wrong_scale_fails_although_its_cosine_is_1():
    a = RNG.normal(size=(4, 10))
    assert compared([(a, 200 * a)]).outputs[0].failure == "B's values are 200 times as large as A's"


def test_one_lost_channel_among_many_fails():
    a = RNG.normal(size=(64, 500))
    (output,) = compared([(a, a * (np.arange(500) != 7))]).outputs
    assert output.cosine > 0.99 and "channel 7 of axis 1" in output.failure


def test_small_values_that_round_to_0_pass():
    logits = RNG.normal(0, 4, size=(64, 100))
    shares = np.exp(logits - np.arange(100) / 4)
    shares /= shares.sum(1, keepdims=True)
    assert compared([(shares, np.rint(shares * 255) / 255)]).ok
    assert compared([(logits[:1], np.rint(logits[:1] * 4) / 4)]).ok


def test_only_nan_and_infinity_that_a_lacks_fail():
    a = np.array([[1, np.nan, -np.inf, -1e30]])
    assert compared([(a, a)]).ok
    assert not compared([(a, np.array([[1, np.nan, -np.inf, -np.inf]]))], min_cosine=-1).ok


def test_a_class_that_is_lost_fails_unless_it_hardly_occurs():
    def without_class_1(count):
        a = np.eye(3)[np.r_[[0] * 4000, [1] * count, [2] * 100]]
        return compared([(a, a * [1, 0, 1])])

    assert without_class_1(2).ok and not without_class_1(50).ok


def test_outputs_of_nan_are_no_pass():
    with pytest.raises(pf.PreflightError, match="all empty or NaN"):
        compared([(np.full((2, 2), np.nan), np.ones((2, 2)))])


def test_labels_are_judged_by_their_agreement():
    text = "g (float[N,4] x) => (int64[N] y) { y = %s<axis=1, keepdims=0>(x) }"
    (output,) = pf.compare(parse(text % "ArgMax"), parse(text % "ArgMin")).outputs
    assert (output.cosine, output.top1) == (None, 0) and output.failure


def test_sound_scores_do_not_hide_wrong_labels():
    text = """g (float[N,4] x) => (float[N,4] p, int64[N] y)
        { p = Softmax(x) y = %s<axis=1, keepdims=0>(p) }"""
    a, feed = parse(text % "ArgMax"), {"x": np.float32(RNG.normal(size=(20, 4)))}
    scores, labels = pf.compare(a, parse(text % "ArgMin"), inputs=[feed]).outputs
    assert not scores.failure and "top-1 agreement 0.00%" in labels.failure


def test_an_output_that_b_lacks_fails(tmp_path):
    a = parse("g (float[4] x) => (float[4] y, float[4] z) { y = Tanh(x) z = Abs(x) }")
    b = parse("g (float[4] x) => (float[4] y) { y = Tanh(x) }")
    report = pf.compare(a, b, html=tmp_path / "page.html")
    assert [each["failure"] for each in report.to_json()["outputs"]] == [None, "B does not have it"]
    assert not report.ok and "B does not have it" in (tmp_path / "page.html").read_text()


def test_another_shape_fails():
    text = "g (float[2,3] x) => (float[?,?] y) { y = %s(x) }"
    report = pf.compare(parse(text % "Relu"), parse(text % "Transpose"))
    assert report.outputs[0].failure == "its shape is [2, 3] in A and [3, 2] in B"


def test_b_may_have_fp16_ports_with_other_names_and_a_fixed_size():
    a = parse("g (float[N] x) => (float[N] y) { y = Tanh(x) }")
    report = pf.compare(a, parse("g (float16[50] x) => (float16[50] z) { z = Tanh(x) }"))
    assert report.ok and 60 < report.outputs[0].snr_db < 80
    assert report.generated and "generated (N=50)" in report.notes[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_cosine": 99}, "from -1 to 1"),
        ({"min_top1": 99}, "from 0 to 1"),
        ({"min_top1": 0.9, "name": "embedding"}, "drop --min-top1"),
    ],
)
def test_a_gate_that_cannot_apply_is_refused(options, message):
    with pytest.raises(pf.InputError, match=message):
        compared([(np.ones((1, 4)),) * 2], **options)


def test_the_command_fails_on_one_screen_and_in_strict_json(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    args = ["compare", *(str(LOSSY / f"fp16_overflow{side}.onnxtxt") for side in ("", "_B"))]
    assert main(args) == 1
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 80
    assert main([*args, "--json"]) == 1
    found = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert not found["ok"] and found["layers"][0]["op_type"] == "MatMul"
    assert {"name", "cosine", "snr_db", "max_error", "top1"} <= found["outputs"][0].keys()


def test_the_page_never_replaces_a_model(tmp_path):
    path = tmp_path / "model.onnx"
    ir.save(parse("g (float[N] x) => (float[N] y) { y = Relu(x) }"), path)
    before = path.read_bytes()
    assert main(["compare", str(path), str(path), "--html", str(path)]) == 2
    assert path.read_bytes() == before
