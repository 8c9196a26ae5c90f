"""A lazy weight is known by its structure, whatever its nodes are called."""

import onnx_ir as ir
import pytest

import onnx_preflight as pf
from onnx_preflight.analysis import is_lazy_weight_gate
from support import op_types, parse, renamed, rewritten, static_check
from weight_support import halves, proto

# The form that every release so far has written.
LAZY = """g (float[N,3] x) => (float[?,?] y)
    <float16[3,2] w = {15360, 16384, 16896, 17408, 17664, 17920}, int64[2] dims = {3, 2}> {
    total = ReduceSum<keepdims=0>(x)  truth = Cast<to=9>(total)  flag = Cast<to=7>(truth)
    target = Mul(flag, dims)  [pf_wait] held = Reshape(w, target)
    wide = Cast<to=1>(held)  y = MatMul(x, wide) }"""


def waits(model):
    return sum(map(is_lazy_weight_gate, model.graph.all_nodes()))


def cast_findings(model):
    return [finding for finding in static_check(model).findings if finding.kind == "cast-weights"]


@pytest.mark.parametrize("text", [LAZY, LAZY.replace("flag, dims", "dims, flag")])
@pytest.mark.parametrize("rename", [renamed, lambda model: model], ids=["renamed", "as written"])
def test_every_pass_and_check_know_a_lazy_weight(text, rename):
    model = rename(parse(text))
    ops = op_types(model)
    assert cast_findings(model) == []
    assert op_types(rewritten(pf.pipeline(weights="lazy"), model)) == ops
    assert not model.graph[-1].inputs[1].shape or not model.graph[-1].inputs[1].shape.is_static()
    assert op_types(rewritten(pf.PrecastWeightsPass(), model)) == ["MatMul"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("dims = {3, 2}", "dims = {2, 3}"),
        ("Reshape(", "Reshape<allowzero=1>("),
        ("Cast<to=9>", "Cast<to=6>"),
        ("Mul(flag", "Add(flag"),
        ("<keepdims=0>", ""),
        ("<keepdims=0>", "<keepdims=0, noop_with_empty_axes=1>"),
        ("(x)  truth", "(x, dims)  truth"),
        ("float[N,3] x", "float[N,3] x, int64[2] dims"),
    ],
)
def test_a_reshape_that_could_change_the_weight_stays(old, new):
    assert old in LAZY
    model = parse(LAZY.replace(old, new))
    assert waits(model) == 0 and len(cast_findings(model)) == 1
    assert "Reshape" in op_types(pf.PrecastWeightsPass()(model).model)


@pytest.mark.parametrize(
    "activation",
    [
        "a = Identity(x)",
        "s = Shape(x)  a = Cast<to=1>(s)",
        "s = Shape<start=1>(x)  a = Cast<to=1>(s)",
        "s = Shape(x)  a = ConstantOfShape(s)",
    ],
)
def test_the_other_passes_leave_a_wait_recognizable(activation):
    text = f"""g (float[N,2] x) => (float[?,2] y, float[?,2] z) {{ {activation}
        f = Cast<to=1>(w)  h = Cast<to=1>(v)  y = Add(a, f)  z = Mul(a, h) }}"""
    model = ir.from_proto(proto(text, w=halves(2, 2), v=halves(2, 2, seed=1)))
    after = rewritten(pf.pipeline(weights="lazy"), model, sizes=(1, 2))
    assert waits(after) == op_types(after).count("Reshape")


def test_before_ir_4_and_opset_9():
    text = """g (float[N,4] x, float16[4,4] w) => (float[N,4] y)
        { f = Cast<to=1>(w)  y = MatMul(x, f) }"""
    model = ir.from_proto(proto(text, opset=7, ir_version=3, w=halves(4, 4)))
    model = renamed(rewritten(pf.pipeline(weights="lazy"), model))
    assert waits(model) == 1
    assert op_types(rewritten(pf.PrecastWeightsPass(), model)) == ["MatMul"]
