"""What stops a load and has no effect on results: `check` advises `rewrite`, which mends it."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

import onnx_preflight as pf
from support import ROOT, load_case, parse, run

GRAPHS = ROOT / "tests" / "graphs" / "check"
HEADER = '<ir_version: 8, opset_import: ["": 17, "lab": 1, "ai.onnx.ml": 9]>'
ALL_AT_ONCE = f"""{HEADER} g (float[N] x, bool c) => (float[N] y) <float one = {{1}}> {{
    [twin] same = Identity(x)
    [twin] f = lab.F(x)
    inv = Div(one, f)
    m = Mul(same, inv)
    y = If(c) <then_branch = a () => (float[N] p) {{ [early] p = Relu(n)  n = Neg(m) }},
               else_branch = b () => (float[N] q) {{ [inner] r = Abs(m)  [inner] q = Neg(r) }}> }}
    <domain: "lab", opset_import: ["": 17]> F (x) => (y) {{ [called] y = Exp(n)  n = Neg(x) }}"""


def saved(text, folder):
    """By onnx itself, which keeps the order of the nodes."""
    onnx.save(onnx.parser.parse_model(text), folder / "a.onnx")
    return folder / "a.onnx"


def blamed(report):
    entries = [e for e in (*report.findings, *report.warnings) if e.kind in ("load", "spec")]
    assert all("onnx-preflight rewrite" in entry.fix for entry in entries)
    return sorted(entry.node for entry in entries)


@pytest.mark.parametrize(
    ("name", "node", "loads", "expected"),
    [
        ("branch_out_of_order", "early", False, lambda f: np.maximum(-f["x"], 0)),
        ("nodes_out_of_order", "stem", True, lambda f: 2 * f["x"]),
        ("same_node_name", "cast_0", False, lambda f: f["x"]),
        ("unused_opset_too_new", "the model", False, lambda f: f["x"]),
        ("idle_cast_breaks_fusion", "Cast(mid)", False, lambda f: f["x"] / f["z"]),
    ],
)
def test_the_advice_works(name, node, loads, expected, tmp_path):
    graph = GRAPHS / f"{name}.onnxtxt"
    source, output = saved(graph.read_text(), tmp_path), tmp_path / "b.onnx"
    report = pf.check(source)
    assert blamed(report) == [node] and report.ok == loads
    if not loads:
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            onnxruntime.InferenceSession(source)

    assert pf.rewrite(source, output).verification.verdict == "identical"
    onnx.checker.check_model(output, full_check=True)
    (feed,) = load_case(graph)[1]
    np.testing.assert_allclose(
        onnxruntime.InferenceSession(output).run(None, feed)[0], expected(feed)
    )


def test_all_faults_at_once(tmp_path):
    source, output = saved(ALL_AT_ONCE, tmp_path), tmp_path / "b.onnx"
    assert blamed(pf.check(source)) == ["called", "early", "inner", "the model", "twin", "twin"]
    assert pf.rewrite(source, output).verification.verdict == "identical"
    assert blamed(pf.check(output)) == []


def test_a_result_with_the_same_fault_does_not_pass(tmp_path):
    source = saved((GRAPHS / "same_node_name.onnxtxt").read_text(), tmp_path)
    with pytest.raises(pf.VerificationError, match="can load neither"):
        pf.rewrite(source, tmp_path / "b.onnx", skip=["repair-nodes"])


def test_a_model_in_memory_is_judged_as_it_is_and_left_so():
    path = GRAPHS / "branch_out_of_order.onnxtxt"
    model, (feed,) = load_case(path)
    before = ir.to_proto(model)
    assert blamed(pf.check(model)) == ["early"] and ir.to_proto(model) == before
    assert pf.check(pf.load(path)).ok
    assert pf.pipeline()(model).modified and not run(model, feed)[0].any()


def test_a_cycle_in_memory_is_explained():
    with pytest.raises(pf.InputError, match="cycle"):
        pf.check(parse("g (float[N] x) => (float[N] y) { a = Add(x, y)  y = Neg(a) }"))


def test_an_idle_cast_is_not_blamed_for_another_failure():
    report = pf.check(
        parse("""g (double[N] x) => (double[N] y) <double lo = {-1}, double hi = {1}>
        { same = Cast<to=11>(x)  a = Relu(same)  y = Clip(a, lo, hi) }""")
    )
    assert report.findings and not any("rewrite" in finding.fix for finding in report.findings)


def test_an_op_of_webgpu_alone_is_a_finding_elsewhere():
    for target in (None, "web"):
        findings = pf.check(GRAPHS / "bias_split_gelu.onnxtxt", target=target).findings
        assert "no CPU kernel" in findings[0].message
