"""What kernels take besides their results, against ONNX Runtime."""

import sys

import onnx
import pytest

import onnx_preflight as pf
from onnx_preflight.cli import main
from support import needs_new_runtime

OPSETS = '"": 21, "com.microsoft": 1, "ai.onnx.ml": 3, "acme": 1'
# In each, the estimate would be far too low without the scratch memory.
KERNELS = {
    "einsum": """(float[400,64] a, float[400,64] b) => (float[64] y)
        { y = Einsum<equation="ad,bd,ae,be->d">(a, b, a, b) }""",
    "einsum_transposed": """(float[32,512,512] a, float[16,512] b) => (float[32,512,16] y)
        { y = Einsum<equation="kj,...j->...k">(b, a) }""",
    "top_k": """(float[4000000] x) => (float[?] y, int64[?] i) <int64[1] k = {100000}>
        { y, i = TopK(x, k) }""",
    "unique": "(float[200000] x) => (float[?] y) { y = Unique(x) }",
    "gather_nd": """(float[4] x, int64[4000000,1] i) => (float[?] y) { y = GatherND(x, i) }""",
    "resize_audio": """(float[1,1,1000000] x) => (float[1,1,?] y) <float[3] s = {1, 1, 2}>
        { y = Resize<mode="linear">(x, , s) }""",
    "resize_cubic": """(float[1,1,800,800] x) => (float[1,1,?,?] y) <float[4] s = {1, 1, 1.1, 1.3}>
        { y = Resize<mode="cubic">(x, , s) }""",
    "grid_sample": """(float[1,1,8,8] x, float[1,1000,1000,2] g) => (float[1,1,?,?] y)
        { y = GridSample(x, g) }""",
    "odd_dft": "(float[1,140000,1] x) => (float[1,?,2] y) { y = DFT(x) }",
    "tiny_matrices": "(float[500000,2,2] x) => (float[?,2,2] y) { y = MatMul(x, x) }",
}


def graph(text):
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{OPSETS}]> g {text}")


@pytest.mark.skipif(sys.platform != "linux", reason="the estimate models Linux")
@pytest.mark.parametrize("name", KERNELS)
@needs_new_runtime("has other kernels")
def test_the_estimate_includes_it(name):
    plan = pf.plan(graph(KERNELS[name]), measure=True)
    assert not plan.unmodelled_ops
    assert 0.85 <= plan.ort_peak_bytes / plan.measured_bytes <= 1.3


def test_a_few_of_many_need_no_table():
    text = (
        "(float[8000000] x) => (float[?] y, int64[?] i) <int64[1] k = {%d}> { y, i = TopK(x, k) }"
    )
    assert pf.plan(graph(text % 10), budget="50MiB").within_budget
    assert not pf.plan(graph(text % 4_000_000), budget="100MiB").within_budget


@pytest.mark.parametrize("op", ["acme.Conv", "com.microsoft.DynamicTimeWarping", "Mystery"])
def test_no_budget_passes_on_an_unknown_op(op, tmp_path, capsys):
    model = graph(f"(float[N,4] x) => (float[?,?] y) {{ y = {op}(x) }}")
    onnx.save(model, path := tmp_path / "m.onnx")
    bounds = [f"{name}=..64" for name in ["N", *pf.plan(model, dims=["N=4"]).unbounded]]
    plan = pf.plan(model, dims=bounds, budget="1GiB", fit="N")
    assert (plan.unbounded, plan.unmodelled_ops) == ([], [op])
    assert plan.within_budget is False and plan.fit == {}
    assert main(["plan", str(path), "--budget=1GiB", *(f"--dim={b}" for b in bounds)]) == 1
    assert f"cannot pass on an estimate of {op};" in " ".join(capsys.readouterr().out.split())


def test_no_budget_passes_if_a_shape_that_decides_it_is_unknown():
    model = graph(
        """(float[] x) => (float y) { y = Einsum<equation="ad,bd,ae,be->">(x, x, x, x) }"""
    )
    plan = pf.plan(model, dims=["x=..1000000", "y=..4"], budget="1GiB")
    assert (plan.unbounded, plan.unmodelled_ops, plan.within_budget) == ([], ["Einsum"], False)


def test_an_unknown_op_in_a_branch_that_is_not_taken_does_not_matter():
    model = graph("""(float[4] x) => (float[4] y) <bool c = {0}> {
        y = If(c) <then_branch = a () => (float[4] u) { u = acme.Op(x) },
                   else_branch = b () => (float[4] v) { v = Neg(x) }> }""")
    assert pf.plan(model, budget="1GiB").within_budget


def test_a_measurement_that_failed_passes_no_budget():
    model = graph("""(float[4] x) => (float[1] y) <float[1] big = {99}>
        { a = Abs(x)  b = Add(a, big)  i = Cast<to=7>(b)  y = Gather(x, i) }""")
    assert pf.plan(model, budget="1GiB").within_budget
    plan = pf.plan(model, budget="1GiB", measure=True)
    assert plan.measure_error and plan.to_json()["within_budget"] is False
