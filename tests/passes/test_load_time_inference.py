"""No pass shows ONNX Runtime's load-time inference what it would refuse or misjudge."""

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

import onnx_preflight as pf
from support import make_feed, needs_new_runtime, op_types, parse, rewritten, run

pytestmark = needs_new_runtime("infers otherwise at load")

UNTAKEN = """g (float[T,4] x, bool flag) => (float[?,?] y, int64[2] dims)
    <float[2,4] w = {{1,2,3,4,5,6,7,8}}> {{
    y = If(flag) <then_branch = p () => (float[?,?] u) {{ u = {op} }},
                  else_branch = q () => (float[?,?] v) {{ v = Neg(x) }}>
    dims = Shape(x) }}"""
LOOP = """g (float[T,4] x, int64 n) => ({result} y) <bool go = {{1}}, float[2,4] w = {{1,2,3,4,5,6,7,8}}> {{
    {outputs} = Loop(n, go, x) <body = b (int64 i, bool c, float[?,?] s)
        => (bool d, float[?,?] t{row}) {{ d = Identity(c) {body} }}> }}"""
ROWS = LOOP.format(
    result="float[?,?,?]", outputs="last, y", row=", float[?,?] r", body="t = Neg(s) r = Neg(x)"
)
OTHER_BRANCH = [{"x": [3, 4], "flag": {"v": False}}]
NO_TRIP = [{"x": [3, 4], "n": {"v": 0}}]
PINNED = {
    "add in a branch": (UNTAKEN.format(op="Add(x, w)"), 18, OTHER_BRANCH),
    "gemm in a branch": (UNTAKEN.format(op="Gemm<transA=1>(x, w)"), 18, OTHER_BRANCH),
    "unlike branches": (UNTAKEN.format(op="Neg(w)"), 10, OTHER_BRANCH),
    "unlike branches, opset 7": (UNTAKEN.format(op="Neg(w)"), 7, OTHER_BRANCH),
    "loop state": (
        LOOP.format(result="float[?,?]", outputs="y", row="", body="e = Add(s, w) t = Mul(e, x)"),
        18,
        NO_TRIP,
    ),
    "loop rows": (ROWS, 18, [*NO_TRIP, {"x": [3, 4], "n": {"v": 2}}]),
    "empty operand": (
        "g (float[T,4] x, float[2,0] e) => (float[?,?] y) { y = Concat<axis=1>(x, e) }",
        18,
        [{"x": [3, 4], "e": [2, 0]}],
    ),
    "dropped window": (
        """g (float[1,1,T] x) => (float[?,?,?] y) {
        p = MaxPool<kernel_shape=[2], strides=[2], pads=[1,1], ceil_mode=1>(x)
        s = Shape(p)  y = Expand(p, s) }""",
        18,
        [{"x": [1, 1, 3]}],
    ),
    "in a function": (
        """g (float[T,4] x, float[2,0] e) => (float[?,?] y) { y = lab.join(x, e) }
        <domain: "lab", opset_import: ["": 18]> join (a, b) => (c) { c = Concat<axis=1>(a, b) }""",
        18,
        [{"x": [3, 4], "e": [2, 0]}],
    ),
}


@pytest.mark.parametrize("name", PINNED)
def test_a_pinned_model_loads_and_keeps_its_results(name):
    text, opset, feeds = PINNED[name]
    after = rewritten(pf.pipeline(dims={"T": 3}), text, opset=opset, feeds=feeds)
    assert after.graph.inputs[0].shape.is_static()
    onnxruntime.InferenceSession(ir.to_proto(after).SerializeToString())  # optimizations on


def test_the_rest_of_a_pinned_model_is_still_folded():
    text, _, feeds = PINNED["add in a branch"]
    after = rewritten(pf.pipeline(dims={"T": 3}), text, feeds=feeds)
    assert after.graph.outputs[1].producer().op_type == "Constant"


def test_a_pin_that_suits_both_branches_hides_nothing():
    feeds = [{"x": [2, 4], "flag": {"v": flag}} for flag in (False, True)]
    after = rewritten(pf.pipeline(dims={"T": 2}), UNTAKEN.format(op="Add(x, w)"), feeds=feeds)
    assert op_types(after) == ["If", "Add", "Neg"]


def test_nothing_stays_hidden_once_the_branch_is_gone():
    text = """g (float[T,4] x) => (float[?,?] y) <float[2,4] w = {1,2,3,4,5,6,7,8}, int64[1] two = {2}> {
        n = Shape<end=1>(x)  flag = Equal(n, two)
        y = If(flag) <then_branch = p () => (float[?,?] u) { u = Add(x, w) },
                      else_branch = q () => (float[?,?] v) { v = Neg(x) }> }"""
    assert op_types(rewritten(pf.pipeline(dims={"T": 3}), text, feeds=[{"x": [3, 4]}])) == ["Neg"]


@pytest.mark.parametrize("between", ["Identity", "Neg"])
@pytest.mark.parametrize(
    "op",
    [
        'ConvTranspose<auto_pad="SAME_UPPER", output_padding=[1], strides=[3]>(x, w)',
        "MaxPool<kernel_shape=[2], strides=[2], pads=[1,1], ceil_mode=1>(x)",
    ],
)
def test_a_true_size_is_not_folded_beside_a_misjudged_one(op, between):
    text = f"""g (float[1,1,3] x) => (float[?,?] y) <float[1,1,3] w = {{1,2,3}}, int64[1] rest = {{-1}}> {{
        p = {op}  q = {between}(p)  n = Shape<start=2>(p)
        s = Concat<axis=0>(rest, n)  y = Reshape(q, s) }}"""
    after = rewritten(pf.pipeline(), text, feeds=[{"x": [1, 1, 3]}])
    assert "Shape" in op_types(after)


def test_a_misjudged_size_is_followed_out_of_a_function():
    text = """g (float[1,1,3] x) => (float[?,?] y) <int64[1] rest = {-1}> {
        p = lab.pool(x)  n = Shape<start=2>(p)  s = Concat<axis=0>(rest, n)  y = Reshape(p, s) }
        <domain: "lab", opset_import: ["": 18]> pool (a) => (b) {
        b = MaxPool<kernel_shape=[2], strides=[2], pads=[1,1], ceil_mode=1>(a) }"""
    assert "Shape" in op_types(rewritten(pf.pipeline(), text, feeds=[{"x": [1, 1, 3]}]))


def test_a_rank_that_only_onnx_refuses_stops_no_rewrite():
    model = parse(
        """g (float[B,N] x) => (float[?,?,?,?] y) <int64 hop = {2}, int64 frame = {4}> {
        s = Shape(x)  r = Reshape(x, s)  y = STFT(r, hop, , frame) }"""
    )
    assert op_types(rewritten(pf.pipeline(), model, feeds=[{"x": [2, 9]}])) == ["STFT"]


def test_a_loop_that_never_runs_keeps_the_dims_that_a_rewrite_hides():
    # The runtime infers float[3,2] for the row, and cannot once the weight waits.
    text = """g (float[3,2] x, int64 n) => (float[?,?,?] y)
        <bool go = {1}, float16[2,2] w = {15360,16384,16896,17408}> {
        y = Loop(n, go) <body = b (int64 i, bool c) => (bool d, float[?,?] r) {
            d = Identity(c)  wide = Cast<to=1>(w)  r = MatMul(x, wide) }> }"""
    feeds = [{"x": [3, 2], "n": {"v": n}} for n in (0, 2)]
    assert "ReduceSum" in op_types(rewritten(pf.LazyWeightsPass(), text, feeds=feeds))


def test_a_float16_no_op_keeps_its_rounding():
    text = """g (float16[N] x) => (float[?] y) <float16 tenth = {11878}, int64[1] z = {0}, int64[1] e = {MAX}> {
        m = Mul(x, tenth)  q = Slice(m, z, e)  r = Cast<to=1>(q)  y = Neg(r) }"""
    assert "Slice" not in op_types(rewritten(pf.pipeline(), text, sizes=[50]))


def test_a_folded_target_survives_the_optimizer_on_an_empty_tensor():
    text = """g (float[A,B,3] x) => (float[?,?,?] y) <int64[1] copy = {0}> {
        b = Shape<start=1, end=2>(x)  s = Shape(x)  two = Constant<value_ints=[2]>()  c = Gather(s, two)
        target = Concat<axis=0>(copy, b, c)  y = Reshape(x, target) }"""
    after = rewritten(pf.GuardedFoldConstantsPass(), text)
    assert op_types(after) == ["Reshape"]
    optimized = onnxruntime.InferenceSession(ir.to_proto(after).SerializeToString())
    assert optimized.run(None, make_feed(after, {"x": [0, 2, 3]}))[0].shape == (0, 2, 3)


def test_a_pin_is_hidden_from_a_slice_that_inference_misreads():
    model = parse(
        """g (float[N] x) => (int64[1] y)
        <int64[1] start = {-1}, int64[1] end = {2147483647}, int64[1] axis = {0}>
        { r = Slice(x, start, end, axis, start)  y = Shape(r) }"""
    )
    feed = {"x": np.zeros(3, np.float32)}
    expected = run(model, feed)
    pf.pipeline(dims={"N": 3})(model)
    optimized = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString())
    assert optimized.run(None, feed) == expected == [3]
