"""An overlay follows edits, and nothing changes the analysis that `analyze` hands to everyone."""

import numpy as np
import onnx_ir as ir

import onnx_preflight as pf
from onnx_preflight.analysis import Need, Overflow, evaluate_call, evaluate_node, slice_bounds
from support import parse

FUNCTIONS = """<ir_version: 10, opset_import: ["": 18, "lab": 1]>
    g (float[2] a, float[3] b) => (y, z) { y = lab.F(a) z = lab.F(b) }
    <domain: "lab", opset_import: ["": 13]> F (p) => (q) { q = Neg(p) }"""


def appended(model, op, *inputs):
    node = ir.node(op, inputs)
    model.graph.append(node)
    return node


def test_a_new_node_is_known_to_its_overlay_alone():
    model = parse("g (float[N] x) => (y) { y = Neg(x) }")
    shared = pf.analyze(model)
    first, second = shared.overlay(), shared.overlay()
    node = appended(model, "NonZero", model.graph.inputs[0])
    assert first.update(node)
    assert shared[node.outputs[0]] == second[node.outputs[0]] == pf.Fact()
    second.update(node)  # and the symbol's name is still free
    assert first[node.outputs[0].name].dims == second[node.outputs[0]].dims
    assert first[node.outputs[0]].dims[0] == 1


def test_an_update_keeps_the_symbol_that_later_facts_use():
    model = parse("g (float[N] x) => (y) { t = NonZero(x) y = Neg(t) }")
    facts = pf.analyze(model).overlay()
    assert not facts.update(model.graph[0])
    assert facts["t"].dims == facts["y"].dims


def test_an_update_narrows_no_input():
    model = parse("g (float[N] x, float[4] w) => (y) { y = Neg(x) }")
    facts = pf.analyze(model).overlay()
    facts.update(appended(model, "MatMul", *model.graph.inputs))
    assert str(facts["x"].dims) == "(N,)" and not facts.requirements


def test_updating_one_call_leaves_a_body_true_for_all():
    model = ir.from_onnx_text(FUNCTIONS)
    facts = pf.analyze(model).overlay()
    facts.update(model.graph[0])
    (function,) = model.functions.values()
    assert facts["y"].dims == (2,)
    assert not isinstance(facts[function.outputs[0]].dims[0], int)


def test_each_call_owns_its_frame():
    model = ir.from_onnx_text(FUNCTIONS)
    facts, (function,) = pf.analyze(model), model.functions.values()
    inner = facts.call(function[0])
    facts.call(model.graph[0])
    assert inner.opset == 13


def test_reading_a_call_invents_no_lasting_symbol():
    model = parse("g (float[N] x, int64[?] s, int64[1] e) => (y) { y = Slice(x, s, e) }")
    facts = pf.analyze(model)
    assert slice_bounds(facts.call(model.graph[0])) == slice_bounds(facts.call(model.graph[0]))


def test_a_rule_applies_to_a_node_of_another_model():
    facts = pf.analyze(parse("g (float[N] x) => (y) { y = NonZero(x) }")).overlay()
    other = parse("g (float[?] a, float[4] b) => (y) { y = NonZero(a) z = MatMul(a, b) }")
    found = facts.infer(other.graph[0], [facts["x"]], {"": 18})
    assert found.outputs[0].dims[1] != facts["y"].dims[1]
    found = facts.infer(other.graph[1], [facts["x"], pf.Fact(ir.DataType.FLOAT, (4,))], {"": 18})
    assert [(r.need, str(r.left), r.right) for r in found.requirements] == [(Need.EQUAL, "N", 4)]
    assert str(facts["x"].dims) == "(N,)" and not facts.requirements


def test_evaluation_reports_the_exact_value_of_an_overflow():
    model = parse("g (int32[2] a) => (y) { y = Add(a, a) }")
    facts, node = pf.analyze(model).overlay(), model.graph[0]
    arrays = [np.array([1, 2**31 - 1], np.int32)] * 2
    inferred = facts.infer(node, [facts["a"]] * 2, {"": 18})
    for found in (
        evaluate_node(facts, node, arrays),
        evaluate_call(inferred.call, inferred.outputs[0], arrays),
    ):
        assert found.array.tolist() == [2, -2]
        assert found.overflow == Overflow(exact=2**32 - 2, wrapped=-2)
