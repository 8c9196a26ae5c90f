"""What `check` says about loading is what ONNX Runtime does."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnx_preflight as pf
from onnx_preflight.runtime import Mode, Runtime
from onnx_preflight.storage import outline
from support import ROOT, parse, session


def test_each_fault_is_named_and_a_custom_op_is_none():
    model = parse("""g (float[1,1,N] x, double[1,1,N] d, bool c) => (y)
        <int64[6] pads = {0, 0, 0, 0, 0, 0}> {
        [custom] own = lab.Op(x)
        unknown = Neg(own)
        [conv1] a = Conv(d, d)
        [conv2] b = Conv(a, d)
        [attribute] r = Relu<alpha=1.0>(x)
        [unnamed_by_runtime] p = Pad<mode="none">(r, pads)
        y = If(c) <then_branch = t () => (float[?,?,?] u) { [clash] u = Add(p, b) },
                   else_branch = e () => (float[?,?,?] v) { v = Neg(p) }> }""")
    report = pf.check(model)
    found = {f.node: f.also for f in report.findings if f.kind == "load"}
    assert found == {"conv1": ["conv2"], "attribute": [], "unnamed_by_runtime": [], "clash": []}
    assert [entry.node for entry in report.unproven if entry.kind == "load"] == ["custom"]


def test_rewrite_is_not_advised_for_a_type_clash():
    report = pf.check(ROOT / "tests" / "graphs" / "check" / "stale_cast_type.onnxtxt")
    assert report.findings and not any("rewrite" in finding.fix for finding in report.findings)


def test_an_opset_that_the_runtime_lacks_is_about_no_node():
    (finding,) = pf.check(parse("g (float[N] x) => (float[N] y) { y = Neg(x) }", opset=99)).findings
    assert (finding.kind, finding.node) == ("load", "the model")


def weighted():
    model = parse("""g (float[N,64] x, bool c) => (float[N,64] y) <float[1] w = {0}> {
        m = MatMul(x, w)
        n = SimplifiedLayerNormalization(m, w)
        y = If(c) <then_branch = t () => (float[N,64] u) <float[1] k = {0}> { u = MatMul(m, k) },
                   else_branch = e () => (float[N,64] v) <float[1] k = {0}> { v = MatMul(n, k) }> }""")
    for graph in model.graphs():
        for value in graph.initializers.values():
            value.const_value = ir.tensor(np.ones((64, 64), np.float32), name=value.name)
            value.shape = value.const_value.shape
    return model


def test_a_model_that_loads_has_no_finding():
    report = pf.check(weighted(), ignore=["duplicate-weights"])
    assert report.findings == report.warnings == report.unproven == []


def test_an_outline_loads_without_the_weights():
    model = weighted()
    proto = outline(model, model.graph, model.graph.outputs, keeps_data=lambda tensor: False)
    assert proto.ByteSize() < 2000 and len(session(proto).get_inputs()) == 5


def test_a_missing_library_is_refused():
    with pytest.raises(pf.InputError, match="does not exist"):
        pf.check(weighted(), custom_ops="absent.so")


def test_a_missing_kernel_is_not_blamed_on_float():
    old = parse("g (float[N] x) => (float[N] y) { y = Add(x, x) }", opset=6, ir_version=3)
    assert "opset 7" in pf.check(old).findings[0].fix
    gpu_only = parse("""g (float[1,4,4,4] x, float[4] s) => (y) {
        y = com.microsoft.GroupNorm<groups=2, activation=0>(x, s, s) }""")
    assert "provider" in pf.check(gpu_only).findings[0].fix


def test_a_list_of_refusals_that_is_cut_short_says_so():
    body = " ".join(f"x{i + 1} = Relu<alpha=1.0>(x{i})" for i in range(9))
    report = pf.check(parse(f"g (float[N] x0) => (x9) {{ {body} }}"))
    assert "more nodes may not load" in report.unproven[0].message


def use_short_parts(monkeypatch):
    for name, size in {"_DEEP": 10, "_LENGTH": 8, "_STEPS": 2}.items():
        monkeypatch.setattr(f"onnx_preflight.checks.stretches.{name}", size)


CLIPS_IN_A_BRANCH = """y = If(c) <else_branch = e () => (double[4] v) { v = Neg(d) },
    then_branch = t () => (double[4] u) { r = Relu(d)  u = Clip(r, low, one) }>"""


@pytest.mark.parametrize(
    ("first", "last"),
    [
        ("r = Relu(d)", "y = Clip(r, one, one)"),
        ("low = Neg(one)", "r = Relu(d)  y = Clip(r, low, one)"),
        ("low = Neg(one)", CLIPS_IN_A_BRANCH),
        ("", "y = Neg(d)  z = Add(x20, three)"),  # only the runtime knows the shape of x20
    ],
)
def test_parts_hide_no_fault_whose_nodes_are_far_apart(first, last, monkeypatch):
    chain = " ".join(f"x{i + 1} = Sin(x{i})" for i in range(20))
    model = parse(f"""g (float[4,4] x, double[4] d, bool c) => (float[?,?] x20, double[4] y)
        <double one = {{1}}, float[3] three = {{1, 2, 3}}> {{
        {first}  t = com.microsoft.Inverse(x)  x0 = Cast<to=1>(t)  {chain}  {last} }}""")
    whole = pf.check(model)
    assert "load" in [found.kind for found in whole.findings]
    use_short_parts(monkeypatch)
    assert pf.check(model).to_json() == whole.to_json()


FAR_SCALES = "s0 = Neg(scales)  s1 = Neg(s0)  s2 = Neg(s1)  s3 = Neg(s2)  s4 = Neg(s3)"


@pytest.mark.parametrize(
    ("default", "first", "last", "blamed"),
    [
        ("float[2] unread = {1, 2}", "", "y = Neg(x20)", "the model"),
        ("float[3] unread = {1, 2, 3}", FAR_SCALES, '[resize] y = Resize(x20, "", s4)', "resize"),
    ],
)
def test_parts_hide_no_fault_in_a_constant(default, first, last, blamed, monkeypatch):
    chain = " ".join(f"x{i + 1} = Sin(x{i})" for i in range(20))
    model = parse(f"""g (float[4] x0, float[3] unread) => (float[?] y)
        <float[1] scales = {{2}}, {default}> {{ {first}  {chain}  {last} }}""")
    whole = pf.check(model)
    assert [found.node for found in whole.findings if found.kind == "load"] == [blamed]
    use_short_parts(monkeypatch)
    assert pf.check(model).to_json() == whole.to_json()


@pytest.mark.parametrize("at", [0, 7, 8, 19, None])
def test_a_deep_graph_is_loaded_in_parts_and_gets_the_same_report(at, monkeypatch):
    lines = [
        f"c{i} = Constant<value_float=1.0>() x{i + 1} = Add(x{i}, {'w' if i % 2 else 'c0'})"
        if i != at
        else f"c{i} = Constant<value_float=1.0>() [bad] x{i + 1} = Relu<alpha=1.0>(x{i})"
        for i in range(20)
    ]
    model = parse(f"""g (float[N] x0, bool c) => (float[N] y) <float[1] w = {{2}}> {{
        {" ".join(lines)}
        y = If(c) <then_branch = t () => (float[N] u) {{ u = Add(x20, x1) }},
                   else_branch = e () => (float[N] v) {{ v = Mul(x20, w) }}> }}""")
    whole = pf.check(model)
    assert [found.node for found in whole.findings] == ([] if at is None else ["bad"])

    use_short_parts(monkeypatch)
    loaded, load = [], Runtime.load

    def counting(runtime, path, mode):
        if mode is Mode.OPTIMIZED:
            loaded.append(len(onnx.load(path).graph.node))
        return load(runtime, path, mode)

    monkeypatch.setattr(Runtime, "load", counting)
    assert pf.check(model).to_json() == whole.to_json()
    assert (max(loaded) == len(model.graph)) == (at is not None)


def test_parts_hide_no_fault_in_a_constant_that_is_listed_as_an_input(monkeypatch):
    chain = " ".join(f"x{i + 1} = Sin(x{i})" for i in range(20))
    text = f"""g (float[4] x0, float[1] scales) => (float[?] y) <float[1] scales = {{2}}> {{
        {FAR_SCALES}  {chain}  [resize] y = Resize(x20, "", s4) }}"""
    use_short_parts(monkeypatch)
    findings = pf.check(parse(text, ir_version=3)).findings
    assert [found.node for found in findings if found.kind == "load"] == ["resize"]
