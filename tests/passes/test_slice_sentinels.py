import itertools

import numpy as np
import onnx_ir as ir
import pytest

import onnx_preflight as pf
from onnx_preflight import ReplaceSliceSentinelsPass
from support import op_types, parse, rewritten, static_check

I32, I64 = 2**31 - 1, 2**63 - 1


def one_slice(start, end, step=1, dim="N", dtype="int64"):
    return f"""g (float[{dim}] x) => (float[?] y)
        <{dtype}[1] s = {{{start}}}, {dtype}[1] e = {{{end}}}, {dtype}[1] a = {{0}}, {dtype}[1] p = {{{step}}}>
        {{ y = Slice(x, s, e, a, p) }}"""


def kinds(model):
    return [finding.kind for finding in static_check(model).findings]


def test_end_becomes_the_dim():
    after = rewritten(ReplaceSliceSentinelsPass(), one_slice(1, I64))
    assert op_types(after) == ["Shape", "Slice"]


def test_static_dim_becomes_a_constant():
    after = rewritten(ReplaceSliceSentinelsPass(), one_slice(-1, -I64, -1, dim=5))
    assert op_types(after) == ["Slice"]
    assert after.graph[0].inputs[2].const_value.numpy().tolist() == [-10]


@pytest.mark.parametrize("opset", [10, 12, 21])
@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_every_kind_of_bound_is_replaced_exactly(step, opset):
    bounds = [0, -2, I64, I64 - 1, I32, 10**9, -(10**9), -I64 - 1]
    for start, end, dim in itertools.product(bounds, bounds, ["N", 3]):
        text = one_slice(start, end, step, dim)
        after = rewritten(ReplaceSliceSentinelsPass(), text, sizes=[0, 1, 4], opset=opset)
        assert kinds(after) == ["ambiguous-slice"] * (step < 0 and end in (I32, I64)), text


@pytest.mark.parametrize(
    ("start", "end", "step", "dtype"),
    [
        (1, 10**9, 1, "int64"),
        (1, I32, 1, "int32"),
        (-1, -(10**9), -1, "int32"),
        (-I32, I64, 1, "int64"),
    ],
)
def test_exact_for_an_axis_longer_than_the_bound(start, end, step, dtype):
    text = one_slice(start, end, step, "N,0", dtype).replace("float[?]", "float[?,0]")
    feeds = [{"x": np.zeros((n, 0), np.float32)} for n in (3, 10**9 + 7, 2**31 + 9, 2**33)]
    assert kinds(rewritten(ReplaceSliceSentinelsPass(), text, feeds=feeds)) == []


def test_slices_of_one_tensor_share_a_shape():
    after = rewritten(
        ReplaceSliceSentinelsPass(),
        """g (float[N,K] x) => (float[?,?] a, float[?,?] b)
        <int64[2] s = {1, 1}, int64[2] e = {MAX, MAX}, int64[2] ax = {-1, 0}>
        { a = Slice(x, s, e)  b = Slice(x, s, e, ax) }""",
    )
    assert op_types(after).count("Shape") == 1
    assert op_types(after).count("Gather") == 2


def test_a_bound_given_at_run_time_is_kept_beside_the_dim():
    after = rewritten(
        ReplaceSliceSentinelsPass(),
        """g (float[N,K] x, int32[1] k) => (float[?,?] y) <int32[2] s = {0, 1}, int32[1] m = {2147483647}>
        { e = Concat<axis=0>(k, m)  y = Slice(x, s, e) }""",
        feeds=[{"x": [3, 4], "k": {"v": [k]}} for k in (-1, 0, 2, 9)],
    )
    assert kinds(after) == []


def test_a_slice_that_takes_everything_goes():
    text = one_slice(0, I64).replace("y = Slice(x, s, e, a, p)", "t = Slice(x, s, e) y = Neg(t)")
    assert op_types(rewritten(ReplaceSliceSentinelsPass(), text)) == ["Neg"]


@pytest.mark.parametrize(("dim", "ends", "left"), [(5, [5], False), ("N", [I64], True)])
def test_attribute_bounds(dim, ends, left):
    rewrite = ReplaceSliceSentinelsPass()
    text = f"g (float[{dim}] x) => (float[?] y) {{ y = Slice<starts=[1], ends=[MAX]>(x) }}"
    after = rewritten(rewrite, text, opset=7, ir_version=3)
    assert list(after.graph[0].attributes["ends"].value) == ends
    assert any("opset 10" in remark.message for remark in rewrite.remarks) == left


def test_an_ambiguous_slice_stays_with_a_warning():
    rewrite = ReplaceSliceSentinelsPass()
    rewritten(rewrite, one_slice(-1, I64, -1))
    assert [(r.applied, r.warning) for r in rewrite.remarks] == [(False, True)]


def test_inside_a_function_that_is_called_with_two_ranks():
    after = rewritten(
        ReplaceSliceSentinelsPass(),
        """g (float[N] x, float[N,K] z) => (float[?] a, float[?,?] b) { a = lab.Tail<end=[MAX]>(x) b = lab.Tail<end=[MAX]>(z) }
        <domain: "lab", opset_import: ["": 18]> Tail <end> (t) => (u) {
            s = Constant<value_ints=[1]>() e = Constant<value_ints: ints = @end>() a = Constant<value_ints=[-1]>()
            u = Slice(t, s, e, a) }""",
    )
    assert kinds(after) == []


def test_a_bound_that_differs_between_calls_is_not_baked_in():
    rewritten(
        pf.pipeline(),
        """g (float[N] x) => (float[?] a, float[?] b) { a = lab.Tail<end=[MAX]>(x) b = lab.Tail<end=[2]>(x) }
        <domain: "lab", opset_import: ["": 18]> Tail <end> (t) => (u) {
            s = Constant<value_ints=[1]>() e = Constant<value_ints: ints = @end>() u = Slice(t, s, e) }""",
    )


def test_new_names_avoid_those_in_subgraphs():
    model = parse(
        """g (float[N] x, bool c) => (float[?] y) <int64[1] s = {1}, int64[1] e = {MAX}> {
            t = Slice(x, s, e)
            y = If(c) <then_branch = a () => (float[?] pf_shape) { pf_shape = Neg(t) },
                       else_branch = b () => (float[?] q) { q = Slice(t, s, e) }> }"""
    )
    after = rewritten(
        ReplaceSliceSentinelsPass(), model, feeds=[{"x": [4], "c": {"v": c}} for c in (0, 1)]
    )
    names = [
        value.name
        for node in ir.traversal.RecursiveGraphIterator(after.graph)
        for value in node.outputs
    ]
    assert len(names) == len(set(names))


@pytest.mark.parametrize(
    ("start", "end", "ops"),
    [
        ("0, 3", "2, MIN", ["Slice"]),
        ("0, MAX", "MAX, -1000000000", ["Slice"]),
        ("1, -1", "MAX, MIN", ["Slice", "Shape", "Gather", "Slice"]),
    ],
)
def test_reversal_of_a_dynamic_axis_keeps_its_end(start, end, ops):
    text = f"""g (float[B,N] x) => (float[?,?] y)
        <int64[2] s = {{{start}}}, int64[2] e = {{{end}}}, int64[2] t = {{1, -1}}>
        {{ y = Slice(x, s, e, "", t) }}"""
    rewrite = ReplaceSliceSentinelsPass()
    after = rewritten(rewrite, text)
    assert op_types(after) == ops
    reversal = next(node for node in after.graph if node.op_type == "Slice")
    assert reversal.inputs[2].const_value.numpy()[-1] <= -1_000_000_000
    assert any("reversal" in remark.message for remark in rewrite.remarks if not remark.applied)
    assert not static_check(after).findings
    assert pf.verify(parse(text), after, prove_only=True).proven
