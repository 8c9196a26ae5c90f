"""`rewrite --budget`, with peaks measured in a process of the test's own."""

import json

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

import onnx_preflight as pf
from common import same_bits
from memory_cases import MIB, measure
from onnx_preflight.cli import main
from onnx_preflight.pieces import piece_loops, put_in_branch
from support import feeds_at, op_types, parse, run

ATTENTION = """g (float[B,T,16] q, float[B,16,T] k, float[B,T,16] v) => (float[B,T,16] y) {
    scores = MatMul(q, k) weights = Softmax(scores) y = MatMul(weights, v) }"""
# Each step reads all of the one before, so nothing can be computed in pieces.
MIXING = """g (float[N] x) => (float y) <int64 axis = {0}> {
    a = CumSum(x, axis) b = Softmax(a) c = CumSum(b, axis) d = Add(a, c) e = Softmax(d)
    y = ReduceMax<keepdims=0>(e) }"""


def saved(folder, text, opset=18, **weights):
    model = parse(text, opset=opset)
    rng = np.random.default_rng(0)
    for value in [value for value in model.graph.inputs if value.name in weights]:
        value.const_value = ir.tensor(rng.standard_normal(weights[value.name], np.float32))
        model.graph.inputs.remove(value)
        model.graph.register_initializer(value)
    pf.save(model, folder / "in.onnx")
    return folder / "in.onnx"


def random_feed(path, sizes):
    rng = np.random.default_rng(1)
    return {
        value.name: rng.random([sizes.get(str(dim), dim) for dim in value.shape], np.float32)
        for value in pf.load(path).graph.inputs
    }


def peak_at(path, sizes):
    np.savez(path.with_suffix(".npz"), **random_feed(path, sizes))
    return measure(path, path.with_suffix(".npz"))["peak"]


def assert_fits(source, bounds, mebibytes, other_sizes):
    result = source.with_name("out.onnx")
    dims = {name: (1, size) for name, size in bounds.items()}
    report = pf.rewrite(source, result, dims=dims, budget=mebibytes * MIB)
    assert report.verification.proven
    assert report.budget.before.peak_bytes > 1.3 * mebibytes * MIB
    assert peak_at(result, bounds) <= 1.05 * mebibytes * MIB
    for sizes in [bounds, *other_sizes]:
        feed = random_feed(source, bounds | sizes)
        assert same_bits(run(source, feed), run(result, feed)), sizes
    return pf.load(result)


def test_attention_runs_by_query_rows_at_every_size(tmp_path):
    others = [{"T": size} for size in (0, 1, 7, 1001, 2500)] + [{"B": 0}, {"B": 3, "T": 900}]
    result = assert_fits(saved(tmp_path, ATTENTION), {"B": 1, "T": 2048}, 24, others)
    (loop,) = piece_loops(result)
    assert "Softmax" in [node.op_type for node in loop.attributes["body"].as_graph()]


def test_a_feed_forward_block_leaves_its_weights_and_a_reduction_outside(tmp_path):
    text = """g (float[T,32] x, float[32,2048] up, float[2048,32] down) => (float[T,32] y)
        <int64[1] rows = {0}> { wide = MatMul(x, up) active = Tanh(wide) out = MatMul(active, down)
        mean = ReduceMean(out, rows) y = Sub(out, mean) }"""
    source = saved(tmp_path, text, up=(32, 2048), down=(2048, 32))
    result = assert_fits(source, {"T": 4000}, 30, [{"T": 1}, {"T": 4999}])
    assert {"up", "down"} <= result.graph.initializers.keys()
    assert "ReduceMean" in [node.op_type for node in result.graph]


def test_convolutions_run_in_overlapping_bands(tmp_path):
    text = """g (float[1,1,H,W] x, float[32,1,3,3] a, float[32,32,3,3] b, float[1,32,3,3] c)
        => (float[1,1,?,?] y) { p = Conv<pads=[1,1,1,1]>(x, a) q = Relu(p)
        r = Conv<pads=[1,1,1,1], strides=[2,2]>(q, b) y = Conv<pads=[1,1,1,1]>(r, c) }"""
    source = saved(tmp_path, text, a=(32, 1, 3, 3), b=(32, 32, 3, 3), c=(1, 32, 3, 3))
    assert_fits(source, {"H": 640, "W": 512}, 36, [{"H": 1, "W": 1}, {"H": 701, "W": 33}])


def test_a_graph_runs_as_a_branch_where_no_pieces_help_and_a_second_rewrite_keeps_that(tmp_path):
    sizes, source = {"N": 6_000_000}, saved(tmp_path, MIXING)
    mebibytes = int(0.75 * peak_at(source, sizes) / MIB)
    result = assert_fits(source, sizes, mebibytes, [{"N": 1}])
    assert result.graph[-1].op_type == "If"
    again = pf.rewrite(tmp_path / "out.onnx", tmp_path / "again.onnx")
    assert again.verification.proven
    assert peak_at(tmp_path / "again.onnx", sizes) <= 1.05 * mebibytes * MIB


def test_a_model_that_fits_gets_nothing_more(tmp_path, capsys):
    common = ["rewrite", str(saved(tmp_path, ATTENTION)), "--dim=B=1..2", "--dim=T=1..64", "--json"]
    assert main([*common, "-o", str(tmp_path / "a.onnx"), "--budget", "100MiB"]) == 0
    assert json.loads(capsys.readouterr().out)["budget"]["steps"] == []
    assert main([*common, "-o", str(tmp_path / "b.onnx")]) == 0
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()


def test_a_model_that_cannot_fit_is_not_written_and_the_size_that_would_does(tmp_path):
    source, result = saved(tmp_path, MIXING), tmp_path / "out.onnx"
    with pytest.raises(pf.BudgetError, match=r"least that can be reached is .* whole") as raised:
        pf.rewrite(source, result, dims="N=1..6000000", budget="40MiB")
    assert raised.value.exit_status == 1 and not result.exists()
    fitting = str(raised.value).rpartition("N up to ")[2].rstrip(".").replace(",", "")
    pf.rewrite(source, result, dims=f"N=1..{fitting}", budget="40MiB", verify=False)
    assert peak_at(result, {"N": int(fitting)}) <= 1.05 * 40 * MIB


@pytest.mark.parametrize("dim", ["T=..20000", "T=20000"])
def test_the_size_that_would_fit_is_near_the_largest_though_it_needs_other_blocks(tmp_path, dim):
    text = """g (float[T,16] x, float[16,512] up, float[512,128] down) => (float[T,128] y) {
        wide = MatMul(x, up) active = Tanh(wide) y = MatMul(active, down) }"""
    source, result = saved(tmp_path, text, up=(16, 512), down=(512, 128)), tmp_path / "out.onnx"
    with pytest.raises(pf.BudgetError) as raised:
        pf.rewrite(source, result, dims=dim, budget="22MiB")
    assert "pf_" not in str(raised.value)
    size = int(str(raised.value).split()[-1].rstrip(".").replace(",", ""))
    assert size > 4000  # the output alone would pass the budget at 22,000, and it exists thrice
    pf.rewrite(source, result, dims=dim.replace("20000", str(size)), budget="22MiB", verify=False)
    assert peak_at(result, {"T": size}) <= 1.05 * 22 * MIB


def test_an_empty_batch_runs_with_the_runtimes_optimizer_on(tmp_path):
    text = """g (float[B,T,16] x, float[16,1024] up, float[1024,16] down) => (float[B,T,16] y) {
        wide = MatMul(x, up) active = Tanh(wide) y = MatMul(active, down) }"""
    source, result = saved(tmp_path, text, up=(16, 1024), down=(1024, 16)), tmp_path / "out.onnx"
    pf.rewrite(source, result, dims=["B=..1", "T=..4000"], budget="24MiB", verify=False)
    assert piece_loops(pf.load(result))
    (y,) = ort.InferenceSession(result).run(None, random_feed(source, {"B": 0, "T": 3000}))
    assert y.shape == (0, 3000, 16)


def test_a_lower_budget_cuts_the_result_of_a_higher_one_anew(tmp_path):
    source, first = saved(tmp_path, ATTENTION), tmp_path / "first.onnx"
    pf.rewrite(source, first, dims=["B=1", "T=..2048"], budget="40MiB", verify=False)
    assert piece_loops(pf.load(first))
    assert pf.rewrite(first, tmp_path / "out.onnx", budget="15MiB", prove_only=True).files
    assert peak_at(tmp_path / "out.onnx", {"T": 2048}) <= 1.05 * 15 * MIB


def test_the_scores_inside_an_attention_node_count(tmp_path):
    text = "g (float[1,2,T,8] q, float[1,2,T,8] k) => (float[1,2,T,8] y) { y = Attention(q, k, k) }"
    assert_fits(saved(tmp_path, text, opset=23), {"T": 2048}, 24, [{"T": 1}, {"T": 301}])


def test_a_target_without_loops_gets_none(tmp_path):
    options = {"dims": ["B=1", "T=2048"], "budget": "24MiB", "target": "tract", "verify": False}
    with pytest.raises(pf.BudgetError, match="tract cannot run"):
        pf.rewrite(saved(tmp_path, ATTENTION), tmp_path / "out.onnx", **options)


def test_an_unbounded_dim_is_a_usage_error(tmp_path, capsys):
    source = saved(tmp_path, ATTENTION)
    assert main(["rewrite", str(source), "-o", str(source), "--dim=B=1", "--budget=1GiB"]) == 2
    assert "--dim T=" in capsys.readouterr().err


def test_a_branch_keeps_outputs_that_are_inputs_or_repeated():
    model = parse(
        "g (float[N] x) => (float[N] y, float[N] x, bool[N] z) { y = Neg(x) z = IsNaN(y) }"
    )
    model.graph.outputs.append(model.graph.outputs[0])
    put_in_branch(branched := model.clone())
    assert op_types(branched).count("If") == 1
    for feed in feeds_at(model, [0, 3]):
        assert same_bits(run(model, feed), run(branched, feed))
    assert pf.verify(model, branched, prove_only=True).ok


@pytest.mark.parametrize("place", [0, 1, -3])
def test_a_branch_whose_scaffold_does_not_load_is_not_proven(place):
    model = parse("g (float[N] x) => (float[N] y) { y = Neg(x) }")
    put_in_branch(branched := model.clone())
    never = branched.graph[-1].attributes["else_branch"].as_graph()
    node = never[place] if place >= 0 else branched.graph[place]
    node.attributes.add(ir.AttrInt64("no_such_attribute", 1))
    with pytest.raises(Exception, match="no_such_attribute"):
        run(branched, {"x": np.ones(2, "f")})
    assert not pf.verify(model, branched, prove_only=True).ok
