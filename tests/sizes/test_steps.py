"""A range with a step, in each command."""

import itertools
import json

import onnx_ir as ir
import pytest

import onnx_preflight as pf
from onnx_preflight.dims import METADATA_KEY, parse_dims, resolve_dims, stored_dims
from onnx_preflight.errors import InputError
from support import parse, static_check

# It works at multiples of 4.
UNET = """g (float[1,1,T] x) => (float[1,2,?] y) <float[3] four = {1, 1, 4}> {
  p = MaxPool<kernel_shape = [4], strides = [4]>(x)
  u = Resize<mode = "nearest">(p, , four)
  y = Concat<axis = 1>(u, x) }"""
RELU = "g (float[T] x) => (float[T] y) { y = Relu(x) }"


def sizes_of(bounds):
    return [size for size in range(40) if size in bounds]


@pytest.mark.parametrize(
    ("spec", "sizes"),
    [
        ("8..32:8", [8, 16, 24, 32]),
        ("3..20:8", [3, 11, 19]),
        ("..20:8", [0, 8, 16]),
        ("20..:8", [20, 28, 36]),
        ("1ms@8kHz..3ms@8kHz:1ms@8kHz", [8, 16, 24]),
        ((8, 30, 8), [8, 16, 24]),
    ],
)
def test_the_sizes_of_a_range(spec, sizes):
    ((_, bounds),) = parse_dims({"T": spec})
    assert sizes_of(bounds) == sizes
    assert bounds.high in (None, sizes[-1])


@pytest.mark.parametrize("spec", ["1..8:0", "1..8:", "1..8:-2", "1..8:x", "1..8:2:2"])
def test_a_bad_step_is_named(spec):
    with pytest.raises(InputError, match="step of dim T"):
        parse_dims([f"T={spec}"])


def test_two_ranges_for_one_dim_give_their_common_sizes_or_an_error():
    model, specs = parse(RELU), ["2..30", "4..36:4", "..24:8", "1..33:8", "12", "13", "6..30:6"]
    for a, b in itertools.product(specs, repeat=2):
        (_, first), (_, second) = parse_dims([f"T={a}", f"T={b}"])
        common = [size for size in sizes_of(first) if size in second]
        try:
            assert sizes_of(resolve_dims(model, [f"T={a}", f"T={b}"])["T"]) == common
        except InputError:
            assert not common or max(first.step, second.step) % min(first.step, second.step)


@pytest.mark.parametrize("dim", ["T=4..640:4", "T=..640:8", "T=12..:20", "x:2=4..640:4"])
def test_check_passes_steps_that_work(dim):
    assert static_check(parse(UNET), dims=[dim]).findings == []


@pytest.mark.parametrize("dim", ["T=4..640:2", "T=4..640:101", "T=1000..2000:250", "T=6..:4"])
def test_check_finds_a_size_on_the_steps_that_fails(dim):
    (found,) = static_check(parse(UNET), dims=[dim]).findings
    assert found.dims["T"] % 4 and found.dims["T"] in parse_dims([dim])[0][1]


def test_plan_keeps_to_the_steps():
    assert pf.plan(parse(UNET), dims=["T=4..100:6"]).sizes == {"T": 100}
    assert pf.plan(parse(UNET), dims=["T=4..99:6"]).sizes == {"T": 88}
    fitted = pf.plan(parse(RELU), dims=["T=7..:1000"], fit="T", budget="200MiB").fit["T"]
    free = pf.plan(parse(RELU), fit="T", budget="200MiB").fit["T"]
    assert fitted % 1000 == 7 and fitted > free - 1000


def test_verify_runs_only_sizes_on_the_steps():
    # The two differ where T is not a multiple of 8.
    cut = """g (float[T] x) => (float[?] y) <int64[1] zero = {0}, int64[1] k = {8}> {
      t = Shape(x)  q = Div(t, k)  end = Mul(q, k)  r = Relu(x)  y = Slice(r, zero, end) }"""
    whole = RELU.replace("float[T] y", "float[?] y")
    assert pf.verify(parse(whole), parse(cut), dims=["T=8..640:8"]).ok
    assert not pf.verify(parse(whole), parse(cut), dims=["T=8..640:4"]).ok


def test_a_step_is_stored(tmp_path):
    ir.save(parse(UNET), tmp_path / "in.onnx")
    pf.rewrite(tmp_path / "in.onnx", tmp_path / "out.onnx", dims=["T=4..642:4"])
    model = pf.load(tmp_path / "out.onnx")
    record = json.loads(model.metadata_props[METADATA_KEY])
    assert record["dims"] == {"T": {"low": 4, "high": 640, "rate": None, "step": 4}}
    assert str(stored_dims(model)["T"]) == "4..640:4"
    assert static_check(model).findings == []


@pytest.mark.parametrize(
    ("dim", "failing"), [("1..8", 3), ("..2", 1), ("3..8", 3), ("2..2", None), ("..2:2", None)]
)
def test_a_range_for_a_fixed_axis(dim, failing):
    report = static_check(parse(RELU.replace("T", "2")), dims=[f"x:0={dim}"])
    assert [found.dims for found in report.findings] == ([{"x:0": failing}] if failing else [])
