import json
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

import onnx_preflight as pf
from random_graphs import random_graph
from support import CASES, ROOT, command, load_case, make_feed, parse, run, session, static_check

MODELS = ROOT / "models"
RESAMPLER = """g (float[N] x, int64[B] lens) => (int64[1] n, int64[B] out) <int64 up = {160}, int64 down = {441}>
    { s = Shape(x)  [scale] a = Mul(s, up)  [round] b = Add(a, down)  n = Div(b, down)  [by_value] out = Mul(lens, up) }"""


def fails_at(model, dims):
    spec = {
        v.name: [dims.get(d, d) for d in pf.analyze(model).axes_of(v)] for v in model.graph.inputs
    }
    loaded = session(model)
    try:
        loaded.run(None, make_feed(model, spec))
    except Exception:
        return True
    return False


def kinds(model, **options):
    return [finding.kind for finding in static_check(model, **options).findings]


@pytest.mark.parametrize("weights", ["precast", "lazy"])
@pytest.mark.parametrize(
    "path", [*CASES, MODELS / "sentinel_overflow.onnxtxt"], ids=lambda path: path.stem
)
def test_a_rewritten_model_has_only_findings_that_a_remark_explains(path, weights):
    model = pf.load(path)
    with pf.collect_remarks() as remarks:
        pf.pipeline(weights=weights)(model)
    left = {remark.node for remark in remarks if not remark.applied}
    fixed = ("slice-sentinel", "poisoned-shape", "cast-weights")
    assert [f for f in static_check(model).findings if f.kind in fixed and f.node not in left] == []


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("tail_i64max", ["slice-sentinel"]),
        ("negstep_end_i64max", ["ambiguous-slice"]),
        ("poisoned_annotation_add", ["slice-sentinel", "poisoned-shape"]),
        ("dim_plus_i64max", ["int64-overflow"]),
        ("f16_weight", ["cast-weights"]),
        ("default_weight", []),
        ("broadcast_one", []),
        ("split_heads", []),
    ],
)
def test_kinds(case, expected):
    model, _ = load_case(ROOT / "tests" / "cases" / f"{case}.onnxtxt")
    before = ir.to_proto(model)
    assert kinds(model) == expected
    assert kinds(model, ignore=expected) == [] and ir.to_proto(model) == before


def test_int32_limit_is_exact():
    assert kinds(parse(RESAMPLER), dims=["N=1..300s@44.1kHz"], int32=True) == []
    assert kinds(parse(RESAMPLER), dims=["N=1..305s@44.1kHz"]) == []
    report = static_check(parse(RESAMPLER), dims=["N=1..305s@44.1kHz"], int32=True)
    safe = (2**31 - 1 - 441) // 160
    assert (report.findings[0].node, report.findings[0].dims) == ("round", {"N": safe + 1})
    assert all(f"largest safe N is {safe:,}" in finding.message for finding in report.findings)
    assert [entry.node for entry in report.unproven] == ["by_value"]


def test_without_a_range_a_distant_overflow_is_unproven():
    report = static_check(parse(RESAMPLER), int32=True)
    assert not report.findings and "--dim N=" in report.unproven[0].fix


def test_overflow_inside_a_long_tensor():
    model = parse(
        """g (float[N] x) => (int64[?] y) <int64 z = {0}, int64 o = {1}, int64 k = {1000}>
        { n = Size(x)  r = Range(z, n, o)  y = Mul(r, k) }"""
    )
    (finding,) = static_check(model, dims=["N=..9_000_000"], int32=True).findings
    assert finding.dims == {"N": 2**31 // 1000 + 2}


def test_mixed_rates_meet_and_the_twin_is_clean():
    model = pf.load(MODELS / "mixed_rate_batch.onnxtxt")
    (finding,) = static_check(model).findings
    for part in (
        "5,440 (axis",
        "meets 5,120",
        "from audio_44k",
        "after resample_44k",
        "after trim_48k",
    ):
        assert part in finding.message
    assert fails_at(model, finding.dims)
    twin = pf.load(MODELS / "mixed_rate_batch_fixed.onnxtxt")
    assert replace(static_check(twin), oldest_runtime=None) == pf.CheckReport()
    assert run(twin, {"audio_44k": np.ones(16000, "f"), "audio_48k": np.ones(9000, "f")})[
        0
    ].shape == (2, 5120)


@pytest.mark.parametrize(
    ("body", "rule", "good"),
    [
        (
            "p = MaxPool<kernel_shape=[8], strides=[8]>(x) u = Resize(p, , up) y = Add(x, u)",
            "multiples of 8 work",
            24,
        ),
        ("y = Reshape(x, rows)", "multiples of 6 work", 18),
    ],
)
def test_conflicts_come_with_sizes_and_a_rule(body, rule, good):
    model = parse(
        f"""g (float[1,1,N] x) => (y) <float[3] up = {{1, 1, 8}}, int64[2] rows = {{-1, 6}},
        int64[1] zero = {{0}}, int64[1] most = {{100}}, int64[1] last = {{2}}> {{ {body} }}"""
    )
    (finding,) = static_check(model).findings
    assert rule in finding.message
    assert fails_at(model, finding.dims) and not fails_at(model, {"N": good})
    assert kinds(model, dims={"N": good}) == []


@pytest.mark.parametrize(
    "body",
    [
        "y = Add(a, b)",
        "y = MatMul(a, b)",
        "p = Slice(a, o, e, z, two) q = Slice(b, o, e, z, two) y = MatMul(p, q)",
    ],
)
def test_inputs_that_must_agree_are_a_requirement(body):
    constants = "<int64[1] z = {0}, int64[1] o = {1}, int64[1] two = {2}, int64[1] e = {-1}>"
    report = static_check(parse(f"g (float[N] a, float[K] b) => (y) {constants} {{ {body} }}"))
    assert not report.findings and "N must equal K" in report.requirements[0].message


def test_every_conflict_in_random_graphs_really_fails():
    confirmed = 0
    for seed in range(150):
        model = ir.from_onnx_text(random_graph(seed))
        for finding in static_check(model, dims=["A=..40", "B=..40", "C=..40"]).findings:
            if finding.kind == "size-conflict":
                try:
                    session(model)
                except Exception:  # refused at load, for the same conflict
                    continue
                assert fails_at(model, finding.dims), (seed, finding)
                confirmed += 1
    assert confirmed >= 5


def test_the_command_is_a_gate():
    found = command("check", MODELS / "sentinel_overflow.onnxtxt", "--json")
    assert found.returncode == 1
    assert [f["kind"] for f in json.loads(found.stdout)["findings"]] == [
        "slice-sentinel",
        "poisoned-shape",
    ]
    quiet = command(
        "check", MODELS / "sentinel_overflow.onnxtxt", "--ignore", "slice-sentinel,poisoned-shape"
    )
    assert (quiet.returncode, quiet.stdout.splitlines()[1:]) == (0, ["", "no findings"])
    wrong = command("check", MODELS / "sentinel_overflow.onnxtxt", "--ignore", "typo")
    assert wrong.returncode == 2 and wrong.stderr.count("\n") == 1
