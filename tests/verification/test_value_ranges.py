import numpy as np
import onnx_ir as ir
import pytest

import onnx_preflight as pf
from onnx_preflight.cli import main
from onnx_preflight.sizes import InputConstraints
from onnx_preflight.value_ranges import resolve_value_ranges
from onnx_preflight.verification.inputs import InputGenerator, Recipe, Style
from support import parse

PLAIN = "g (float[B,N] x) => (float[B,N] y) { y = Identity(x) }"
CLIPPED = """g (float[B,N] x) => (float[B,N] y) <float lo = {0}, float hi = {255}>
    { y = Clip(x, lo, hi) }"""
EVERY_KIND = """g (float[B,N] x, float16[N] half, bfloat16[N] brain, int64[B,N] ids, int64[B] n,
    uint8[N] bytes, uint64[N] hash, int64 rate, bool flag, seq(float[N]) rows, float[2] gain)
    => (float[B,N] y, bool z) <float[2] gain = {1, 2}, float[4] table = {1, 2, 3, 4},
    int64 usual = {16000}> { y = Gather(table, ids) z = Equal(rate, usual) }"""
RANGES = {
    "x": (0.1, 0.3),
    "half": (-1e9, -0.1),
    "brain": (0.1, 0.7),
    "ids": (2, 900),
    "n": (3, 4),
    "bytes": (-5, 9.5),
    "hash": (2**64 - 3, 2**64 - 2),
    "rate": (8000, 16000),
    "flag": (1, 1),
    "rows": (-7, -6),
    "gain": (5, 6),
}


def generator_for(text, ranges):
    model = parse(text)
    return InputGenerator(InputConstraints(model), 0, resolve_value_ranges(model, ranges))


@pytest.mark.parametrize("style", Style)
def test_no_generated_value_leaves_its_range(style):
    generator = generator_for(EVERY_KIND, RANGES)
    marks = {"x": [np.nan, np.inf, -1.0], "ids": [0]}
    for picks in generator.picks():
        recipe = Recipe({"B": 3, "N": 40}, style, picks, 0, ("gain",), marks, scale=1e3)
        feed = generator.feed(recipe)
        assert feed.keys() == RANGES.keys() and feed["ids"].max() < 4
        for name, (low, high) in RANGES.items():
            assert all(low <= number <= high for number in np.ravel(feed[name]).tolist()), name


def test_data_fills_its_range():
    x = generator_for(PLAIN, "x=0..255").feed(Recipe({"B": 9, "N": 99}))["x"]
    assert np.histogram(x, 5, (0, 255))[0].min() > x.size / 8


def test_models_that_differ_only_outside_the_range():
    a, b = parse(CLIPPED), parse(PLAIN)
    assert pf.verify(a, b).verdict == "different"
    report = pf.verify(a, b, range={"x": (0, 255)})
    assert report.ok and not report.proven
    assert "generated values of x stayed within 0..255" in report.notes
    witness = pf.verify(a, b, range=["x=0..255.5"]).first_difference.inputs["x"]
    assert 255 < witness.max() <= 255.5 and witness.min() >= 0


def test_a_range_lets_a_picky_model_run_and_goes_to_the_models_with_that_input(tmp_path):
    picky = """g (float[N] code) => (float[N] y) <float k = {7777}, float[2] table = {1, 2}>
        { c = Sub(code, k) r = Mul(c, c) i = Cast<to=7>(r) y = Gather(table, i) }"""
    (folder := tmp_path / "in").mkdir()
    ir.save(parse(picky), folder / "picky.onnx")
    ir.save(parse(PLAIN), folder / "plain.onnx")
    assert main(["rewrite", str(folder / "picky.onnx"), "-o", str(tmp_path / "x.onnx")]) != 0
    flags = ["-o", str(tmp_path / "out"), "--range", "code=7776.5..7777.5"]
    assert main(["rewrite", str(folder), *flags]) == 0


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("x", "write INPUT=LOW..HIGH"),
        ("x=0..", "write INPUT=LOW..HIGH"),
        ("x=0..inf", "write INPUT=LOW..HIGH"),
        ({"x": 5}, "write INPUT=LOW..HIGH"),
        ("x=2..1", "lower end first"),
        (["x=0..1", "x=0..2"], "keep one"),
        ("z=0..1", "inputs are x, half"),
        ("ids=0.2..0.8", "int64, which has no value in 0.2..0.8"),
        ("half=1e6..1e7", "float16, which has no value"),
    ],
)
def test_a_bad_range_is_explained(spec, words):
    with pytest.raises(pf.InputError, match=words):
        resolve_value_ranges(parse(EVERY_KIND), spec)
