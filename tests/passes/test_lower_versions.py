"""`--target ort-1.N` where no old release is needed. Those that run one are in targets/."""

import json

import onnx
import onnx_ir as ir
import pytest

import onnx_preflight as pf
from onnx_preflight.cli import main
from onnx_preflight.proof import prove
from onnx_preflight.targets import installed_release, unmet_needs
from onnx_preflight.targets.releases.spellings import REVIEWED_OPSETS
from release_support import LOWERED, case
from support import needs_new_runtime, op_types, parse, rewritten, session, static_check

pytestmark = needs_new_runtime("lacks these opsets")
RELU = "g (float[N] x) => (float[N] y) { y = Relu(x) }"
TRILU = "g (bool[N,N] x) => (bool[N,N] y) { [mask] y = Trilu(x) }"


@pytest.mark.parametrize("name", LOWERED)
def test_a_lowered_model_has_the_same_bits_and_is_proven(name):
    model, feed = case(name)
    assert "rewrite --target ort-1.16" in static_check(model, target="ort-1.16").findings[0].fix
    after = rewritten(pf.pipeline(target="ort-1.16"), model.clone(), feeds=[feed])
    assert op_types(after) == LOWERED[name][2].split()
    assert after.ir_version == 9 and after.opset_imports[""] == min(19, LOWERED[name][0])
    report = static_check(after, target="ort-1.16")
    assert report.ok and report.oldest_runtime.release == "1.16"
    if not model.functions:
        assert prove(model, after).proven


@pytest.mark.parametrize(
    ("opset", "graph", "need"),
    [
        (23, "(float[1,1,2,4] q) => (y) { [it] y = Attention(q, q, q) }", "opset 23"),
        (20, "(float16[3] x) => (y) { [it] y = Gelu(x) }", "opset 20"),
        (20, "(bool[3] x) => (y) { [it] y = ReduceMax(x) }", "opset 20"),
        (20, "(float[1,1,2,2,2] x, float[1,1,1,1,3] g) => (y) { [it] y = GridSample(x, g) }", "opset 20"),
        (20, '(float[1,4,8,1] x, int64 a) => (y) { [it] y = DFT(x, "", a) }', "opset 20"),
        (22, "(float[1,4,2] x, float[4] s) => (y) { [it] y = GroupNormalization<num_groups=2>(x, s, s) }", "opset 21"),
        (22, "(float[1,1,2] x) => (y) { [it] y = MaxPool<kernel_shape=[1], strides=[2], ceil_mode=1>(x) }", "opset 22"),
        (23, "(float[2,3,8] x, float[1] s) => (y) { [it] y = RMSNormalization(x, s) }", "opset 23"),
        (21, "(int8[4] x, float[2] s) => (y) { [it] y = DequantizeLinear<axis=0, block_size=2>(x, s) }", "opset 21"),
        (21, "(int4[4] x, float s) => (y) { [it] y = DequantizeLinear(x, s) }", "int4"),
    ],
)  # fmt: skip
def test_a_node_in_the_way_is_named_and_nothing_is_lowered(opset, graph, need):
    model = parse(f"g {graph}", opset=opset)
    with pf.collect_remarks() as remarks:
        assert not pf.pipeline(passes=["lower-versions"], target="ort-1.16")(model).modified
    assert [(remark.node, need in remark.message) for remark in remarks] == [("it", True)]
    findings = static_check(model, target="ort-1.16").findings
    assert [finding.node for finding in findings] == ["it", "the model", "the model"]
    assert need in findings[0].message and not any("rewrite" in finding.fix for finding in findings)


def test_a_finding_that_is_left_is_status_1(tmp_path, capsys):
    model = parse("g (int64[N] x) => (int64[1] y) { [best] y = ArgMax(x) }", opset=20)
    source, output = pf.save(model, tmp_path / "a.onnx")[0], tmp_path / "b.onnx"
    command = ["rewrite", str(source), "-o", str(output), "--target", "ort-1.17", "--prove-only"]
    assert main(command) == 1 and not output.exists()
    assert "best: it needs a kernel for ArgMax(int64)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("newer", "older"),
    [
        ((20, "(float[1,4,8,1] x) => (float[1,4,8,2] y) { y = DFT(x) }"), 19),
        ((21, "(float[1,2,2] x, float[2] s) => (float[1,2,2] y) { y = GroupNormalization<num_groups=2>(x, s, s) }"), 18),
        ((20, "(bool[3] x) => (bool[1] y) { y = ReduceMax(x) }"), 19),
        ((13, "(float[2,3,4] x) => (float[2,3,4] y) { y = Softmax<axis=1>(x) }"), 12),
    ],
)  # fmt: skip
def test_a_bare_change_of_the_opset_is_not_proven(newer, older):
    opset, graph = newer
    assert not prove(parse(f"g {graph}", opset=opset), parse(f"g {graph}", opset=older)).proven


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("y = Gelu(x)", "y = com.microsoft.FastGelu(x)"),
        ("i = Cast<to=2>(x)  g = Greater(i, u)  y = Cast<to=1>(g)",
         "i = Cast<to=2>(x)  w = Cast<to=6>(i)  g = Greater(w, wraps_to_u)  y = Cast<to=1>(g)"),
        ("i = Cast<to=6>(x)  m = Max(i, wraps_to_u)  y = Cast<to=1>(m)",
         "i = Cast<to=6>(x)  n = Cast<to=2>(i)  m = Max(n, u)  y = Cast<to=1>(m)"),
    ],
)  # fmt: skip
def test_a_wrong_stand_in_is_not_proven(a, b):
    head = "g (float[3] x) => (float[3] y) <uint8 u = {1}, int32 wraps_to_u = {257}>"
    assert not prove(
        parse(f"{head} {{ {a} }}", opset=20), parse(f"{head} {{ {b} }}", opset=19)
    ).proven


def test_an_older_opset_is_chosen_for_its_kernel():
    model = parse("g (float[1,1,N] x) => (float[1,1,1] y) { y = GlobalLpPool(x) }", opset=22)
    assert "rewrite" in static_check(model, target="ort-1.21").findings[0].fix
    assert pf.pipeline(target="ort-1.21")(model).model.opset_imports[""] == 21
    session(model)


@pytest.mark.parametrize(
    ("text", "opset", "ir_version", "stated"),
    [
        (RELU, 17, 8, "1.16 (no older release is on record)"),
        (RELU, 20, 9, "1.17 (it needs opset 20)"),
        (RELU, 20, 10, "1.18 (it needs IR version 10)"),
        (RELU, 23, 10, "1.23 (it needs opset 23)"),
        (TRILU, 17, 8, "1.19 (it needs a kernel for Trilu(bool), at mask)"),
        ("g (float[N] x) => (y) { y = lab.Op(x) }", 17, 8, "1.16 (no older release is on record)"),
        (RELU, 99, 10, "none (it needs opset 99)"),
    ],
)
def test_the_oldest_runtime(text, opset, ir_version, stated):
    assert str(static_check(parse(text, opset, ir_version)).oldest_runtime) == stated


def test_the_oldest_runtime_in_json(tmp_path, capsys):
    path = pf.save(parse(TRILU, 17, 8), tmp_path / "a.onnx")[0]
    assert main(["check", str(path), "--json"]) == 0
    expected = {"release": "1.19", "reason": "it needs a kernel for Trilu(bool)", "node": "mask"}
    assert json.loads(capsys.readouterr().out)["oldest_runtime"] == expected


def test_a_model_that_is_refused_has_no_oldest_runtime():
    report = pf.check(parse("g (float[N] x) => (y) { [a] r = Relu(x)  [a] y = Neg(r) }"))
    assert report.oldest_runtime.release is None


def test_an_opset_newer_than_any_release_is_verified_if_no_op_changed_in_it(tmp_path):
    release = installed_release()
    opset = onnx.defs.onnx_opset_version()
    if release is None or opset <= release.opsets[""]:
        pytest.skip("the installed ONNX Runtime takes onnx's newest opset")
    source = pf.save(parse(RELU, opset), tmp_path / "a.onnx")[0]
    assert f"rewrite --target ort-{release.name}" in pf.check(source).findings[0].fix
    report = pf.rewrite(source, tmp_path / "b.onnx", target=f"ort-{release.name}").verification
    assert (report.verdict, report.target.verdict) == ("identical", "close")


def test_what_the_installed_release_saves_is_not_for_an_older_one(tmp_path):
    source = pf.save(parse(RELU), tmp_path / "a.onnx")[0]
    for output, weights in (("b.ort", "keep"), ("b.onnx", "prepacked")):
        with pytest.raises(pf.InputError, match="may not load in ONNX Runtime 1"):
            pf.rewrite(source, tmp_path / output, target="ort-1.16", weights=weights)
        with pytest.raises(pf.InputError, match="for ONNX Runtime alone"):
            pf.rewrite(source, tmp_path / output, target="tract", weights=weights)
    with pytest.raises(pf.InputError, match=r"ort-1\.16 to ort-1\."):
        pf.check(source, target="ort-1.15")


def test_an_op_without_a_cpu_kernel_may_run_in_another_runtime():
    model = parse("g (double[1,1,N] x) => (double[1,1,?] y) { y = Conv(x, x) }")
    report = pf.check(model, target="tract")
    assert report.ok and any("no CPU kernel" in warning.message for warning in report.warnings)
    assert not pf.check(model, target="ort-1.20").ok


def test_no_reviewed_version_changes_a_default_unnoticed():
    def defaults(schema):
        return {name: attr.default_value for name, attr in schema.attributes.items()}

    changed = set()
    for new in onnx.defs.get_all_schemas_with_history():
        version = new.since_version
        if not new.domain and version in REVIEWED_OPSETS and onnx.defs.has(new.name, version - 1):
            if (
                not defaults(onnx.defs.get_schema(new.name, version - 1)).items()
                <= defaults(new).items()
            ):
                changed.add((new.name, version))
    assert changed == {("DFT", 20), ("GridSample", 20)}


@pytest.mark.parametrize(
    "op", ["Abs", "Cos", "Elu", "HardSwish", "Mish", "Relu", "Round", "Softmax"]
)
def test_the_table_agrees_with_the_installed_release(op):
    if installed_release() is None:
        pytest.skip("the installed ONNX Runtime is newer than the table")
    for dtype in ("float", "float16", "double", "int32", "int64", "uint8"):
        model = parse(f"g ({dtype}[3] x) => ({dtype}[3] y) {{ y = {op}(x) }}")
        try:
            loads = bool(session(ir.to_proto(model)))
        except Exception:
            loads = False
        assert loads != any(unmet_needs(model, pf.analyze(model), installed_release())), dtype
