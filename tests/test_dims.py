import json

import pytest

import onnx_preflight as pf
from onnx_preflight.dims import METADATA_KEY, DimRange, parse_dims, resolve_dims, stored_dims
from support import ROOT, parse

MEL = ROOT / "models" / "mel_frontend.onnxtxt"
TWO = "g (float[B,T,3] x, float[?] z) => (float[B,T,3] y) { y = Neg(x) }"
# Written by release 0.1.0. Every later release must read it.
FORMAT_1 = '{"version": 1, "dims": {"N": {"low": 0, "high": 4800000, "rate": 16000.0}}}'


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("4_800_000", DimRange(4_800_000, 4_800_000, pinned=True)),
        ("..300s@16kHz", DimRange(0, 4_800_000, rate=16000)),
        ("20ms@44.1kHz..5min@44100Hz", DimRange(882, 13_230_000, rate=44100)),
        ("2..", DimRange(2)),
        ("3..3", DimRange(3, 3)),
    ],
)
def test_sizes(text, expected):
    assert parse_dims([f"N={text}"]) == [("N", expected)]


@pytest.mark.parametrize("text", ["N", "=3", "N=", "N=-1", "N=1.5", "N=3s", "N=9..2", "N=1..2..3"])
def test_what_cannot_be_read(text):
    with pytest.raises(pf.InputError):
        parse_dims([text])


def test_a_dim_by_its_input_and_axis():
    found = resolve_dims(parse(TWO), ["x:1=..9", "T=4..", "z:-1=2", "x:2=3"])
    assert found == {"T": DimRange(4, 9), "z:0": DimRange(2, 2, pinned=True)}


@pytest.mark.parametrize(
    ("specs", "message"),
    [(["T=1", "x:1=2"], "conflict"), (["x:2=4"], "fixed at 3"), (["Q=1"], "B, T, z:0")],
)
def test_dims_that_the_model_cannot_have(specs, message):
    with pytest.raises(pf.InputError, match=message):
        resolve_dims(parse(TWO), specs)


def test_rewrite_stores_ranges_for_the_other_commands(tmp_path):
    out = tmp_path / "mel.onnx"
    pf.rewrite(MEL, out, dims=["N=..300s@16kHz"], verify=False)
    assert json.loads(pf.load(out).metadata_props[METADATA_KEY]) == json.loads(FORMAT_1)
    assert pf.plan(out).sizes == {"N": 4_800_000}
    assert pf.plan(out, dims={"N": 1000}).sizes == {"N": 1000}

    pf.rewrite(out, out, dims=["N=500..700"], verify=False)
    sizes = [run["N"] for run in pf.verify(out, out).sizes]
    assert (min(sizes), max(sizes)) == (500, 700)

    pf.rewrite(out, out, dims=["N=600"], verify=False)
    assert METADATA_KEY not in pf.load(out).metadata_props


def test_check_uses_the_stored_range():
    model = parse("g (float[N] x) => (int64 y) <int64 k = {1000}> { n = Size(x)  y = Mul(n, k) }")
    model.metadata_props[METADATA_KEY] = FORMAT_1
    assert [finding.kind for finding in pf.check(model, int32=True).findings] == ["int32-overflow"]
    assert not pf.check(model, int32=True, dims=["N=..1000"]).findings


def test_format_1_is_read():
    model = pf.load(MEL)
    model.metadata_props[METADATA_KEY] = FORMAT_1
    assert stored_dims(model) == {"N": DimRange(0, 4_800_000, rate=16000)}


@pytest.mark.parametrize(
    ("text", "message"),
    [("{", "damaged"), ('{"version": 1, "dims": 3}', "damaged"), ('{"version": 99}', "upgrade")],
)
def test_stored_ranges_that_cannot_be_read(text, message):
    model = pf.load(MEL)
    model.metadata_props[METADATA_KEY] = text
    with pytest.raises(pf.InputError, match=message):
        pf.plan(model)


@pytest.mark.parametrize(
    ("constraints", "expected"),
    [
        ("{s77: VR[2, 8], s27: VR[16, 512]}", {"B": DimRange(0, 8), "T": DimRange(16, 512)}),
        ("{s77: VR[0, int_oo], s27: VR[2, 64], u0: VR[0, 9]}", {"T": DimRange(0, 64)}),
        (
            "{s77: VR[0, 8], 4*s31: VR[12, 400], s31: VR[3, 100]}",
            {"B": DimRange(0, 8), "T": DimRange(12, 400)},
        ),
        ("{s77: VR[2, 8]}", {}),  # no telling which dim it is
    ],
)
def test_ranges_from_pytorchs_exporter(constraints, expected):
    model = parse("g (float[B,T] x) => (float[B,T] y) { y = Neg(x) }")
    model.graph.metadata_props["pkg.torch.export.ExportedProgram.range_constraints"] = constraints
    assert stored_dims(model) == expected


CACHE = """g (float[P] past, float[T] new, float[S] mask, float[2] two) => (float[?] y)
{ all = Concat<axis=0>(past, new) y = Add(all, mask) }"""


def test_a_relation_is_a_sum_of_other_dims():
    found = resolve_dims(parse(CACHE), ["S = past:-1 + 2*T - two:0 + 1", "S=..99"])["S"]
    assert (found.equals.at({"P": 10, "T": 3}), found.high) == (15, 99)


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        (["S=P+"], "a sum of other dims"),
        (["S=P*T"], "a sum of other dims"),
        (["S=P+Q"], "no dim Q"),
        (["S=S+1"], "relation itself"),
        (["S=P+T", "P=T"], "relation itself"),
        (["S=P", "S=T"], "two relations"),
        (["S=P+T", "P=5", "T=1..", "S=..5"], "none of the given sizes"),
        (["two:0=P"], "fixed at 2"),
    ],
)
def test_relations_that_cannot_hold(specs, message):
    with pytest.raises(pf.InputError, match=message):
        resolve_dims(parse(CACHE), specs)


def test_check_and_plan_use_a_relation():
    model = parse(CACHE)
    assert pf.analyze(model).requirements and not pf.analyze(model, ["S=P+T"]).requirements
    related = pf.plan(model, dims=["S=P+T", "P=..900", "T=..100"])
    assert (
        related.live_peak_bytes == pf.plan(model, dims=["S=1000", "P=900", "T=100"]).live_peak_bytes
    )
