import gc
import weakref

import numpy as np
import onnx_ir as ir
import pytest

import onnx_preflight as pf
from onnx_preflight.analysis.call import RULES
from shape_truth import all_values, tracing_session, wrong_claims
from support import CASES, load_case, parse, run

TAIL = """g (float[B,T] x) => (float[?,?] y) <int64[1] s = {2}, int64[1] e = {MAX}, int64[1] a = {1}>
    { t = Slice(x, s, e, a)  y = NonZero(t) }"""


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_no_claim_about_the_corpus_is_wrong(path):
    model, feeds = load_case(path)
    traced = tracing_session(ir.to_proto(model))
    for feed in feeds:
        assert not wrong_claims(model, pf.analyze(model), feed, all_values(traced, feed))


def test_expressions_ranges_and_concrete_shapes():
    analysis = pf.analyze(parse(TAIL))
    assert str(analysis.shapes["t"]) == "(B, max(T - 2, 0))"
    assert analysis.range(analysis["t"].dims[1]) == (0, None)
    found = analysis.shapes_at({"x": (2, 33)})
    assert (found["t"], found["y"]) == ((2, 31), (2, None))
    bounded = pf.analyze(parse(TAIL), ["B=1..2", "T=5..10"])
    assert bounded.range(bounded["y"].dims[1]) == (0, 16)


@pytest.mark.parametrize(
    ("shapes", "message"), [({"q": (1,)}, "no input q"), ({"x": (1,)}, "cannot be")]
)
def test_shapes_that_do_not_suit_the_model(shapes, message):
    with pytest.raises(pf.InputError, match=message):
        pf.analyze(parse(TAIL)).shapes_at(shapes)


def test_a_length_from_data_is_one_symbol_that_flows_on():
    model = parse(
        """g (int64 n) => (y) <int64 z = {0}, int64 o = {1}>
        { steps = Range(z, n, o)  again = Range(z, n, o)  y = Concat<axis=0>(steps, again) }"""
    )
    assert str(pf.analyze(model).as_declared()["y"].dims) == "(2*steps,)"
    assert pf.analyze(model).shapes_at({}, values={"n": 4})["y"] == (8,)


def test_what_a_branch_implies_stays_inside_it():
    model = parse(
        """g (float[N] x, bool c) => (y, z) <float[2] w = {1, 2}> {
        y = If(c) <then_branch = a () => (p) { p = MatMul(x, w) }, else_branch = b () => (q) { q = ReduceSum<keepdims=0>(x) }>
        z = Neg(x) }"""
    )
    assert str(pf.analyze(model)["z"].dims) == "(N,)"


def test_loop_state_that_grows_by_a_fixed_amount():
    model = parse(
        """g (float[N] x) => (y) <bool go = {1}, float[2] two = {1, 2}> { n = Size(x)
        y = Loop(n, go, x) <body = b (int64 i, bool c, float[?] s) => (bool d, float[?] t)
            { d = Identity(c) t = Concat<axis=0>(s, two) }> }"""
    )
    assert str(pf.analyze(model)["y"].dims) == "(3*N,)"


def test_concrete_sizes_resolve_what_grew_too_large():
    steps = " ".join(
        f"a{i} = Mul(n{i}, n{i}) b{i} = Add(a{i}, n0) n{i + 1} = Mod(b{i}, k)" for i in range(30)
    )
    model = parse(
        f"g (float[N] x) => (y) <int64[1] k = {{97}}> {{ n0 = Shape(x) {steps} y = ConstantOfShape(n30) }}"
    )
    expected = 5
    for _ in range(30):
        expected = (expected**2 + 5) % 97
    assert len(str(pf.analyze(model)["y"].dims)) < 2000
    assert pf.analyze(model).shapes_at({"x": (5,)})["y"] == (expected,)


def test_users_can_register_a_rule():
    model = parse("g (float[N] x) => (y) { t = lab.Double(x) y = Neg(t) }")
    assert pf.analyze(model)["y"].dims is None
    pf.register_rule("Double", domain="lab")(lambda call: call.result([2 * call.shape()[0]]))
    try:
        assert pf.analyze(model).shapes_at({"x": (4,)})["y"] == (8,)
    finally:
        del RULES["lab", "Double"]


def _write_in_place(model):
    model.graph.initializers["s"].const_value.numpy()[0] = 3


@pytest.mark.parametrize(
    "change",
    [
        _write_in_place,
        lambda m: setattr(m.graph.initializers["s"], "const_value", ir.tensor(np.array([3]))),
        lambda m: m.graph[0].replace_input_with(1, m.graph.initializers["a"]),
        lambda m: setattr(m.graph.inputs[0], "shape", ir.Shape(["B", 9])),
        lambda m: m.graph.inputs.append(m.graph.initializers["s"]),
        lambda m: setattr(m.graph[0], "op_type", "Gather"),
    ],
)
def test_an_analysis_is_reused_until_anyone_changes_the_model(change):
    model = parse(TAIL)
    model.graph.initializers["s"].const_value = ir.tensor(np.array([2]))
    first = pf.analyze(model)
    assert pf.analyze(model) is first
    change(model)
    assert pf.analyze(model)["t"].dims != first["t"].dims


def test_an_analysis_does_not_keep_its_model_alive():
    model = parse(TAIL)
    gone = weakref.ref(pf.analyze(model))
    del model
    gc.collect()
    assert gone() is None


def test_numbers_inside_a_dim_stay_small():
    # x -> x//2 + N stays below 2*N, but its closed form gains a bit with every step.
    steps = " ".join(
        f"s{i} = Slice(x{i}, one, end, zero, two) x{i + 1} = Concat<axis=0>(s{i}, x0)"
        for i in range(600)
    )
    model = parse(f"""g (float[N] x0) => (float[?] x600)
        <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] two = {{2}}, int64[1] end = {{MAX}}>
        {{ {steps} }}""")
    facts = pf.analyze(model)
    assert max(len(str(dims)) for dims in facts.shapes.values()) < 400
    (result,) = run(model, {"x0": np.zeros(37, np.float32)})
    assert facts.shapes_at({"x0": (37,)})["x600"] == result.shape


def test_what_a_branch_needs_of_a_length_does_not_hold_outside_it():
    model = parse("""g (int64 k, bool flag) => (int64[?] y, int64[?] z) <int64 zero = {0}, int64 one = {1}> {
        y = If(flag) <then_branch = t () => (int64[?] a) {
            inner = Range(zero, k, one) pads = Constant<value=int64[2] {-3, 0}>() a = Pad(inner, pads)
        }, else_branch = e () => (int64[?] b) { b = Constant<value=int64[1] {1}>() }>
        z = Range(zero, k, one) }""")
    feed = {"k": np.array(1), "flag": np.array(False)}
    values = all_values(tracing_session(ir.to_proto(model)), feed)
    assert not wrong_claims(model, pf.analyze(model), feed, values)


def test_split_sizes_in_an_attribute_count_like_those_in_an_input():
    facts = pf.analyze(parse("g (float[N] x) => (y, z) { y, z = Split<split=[2, 3]>(x) }", 11))
    assert (facts["x"].dims, facts["y"].dims, facts["z"].dims) == ((5,), (2,), (3,))


@pytest.mark.parametrize("rule", [lambda call: None, lambda call: call.shape()])
def test_a_rule_that_returns_no_fact_is_named(rule, monkeypatch):
    monkeypatch.setitem(RULES, ("lab", "Op"), rule)
    with pytest.raises(TypeError, match="the rule for Op returned"):
        pf.analyze(parse("g (float[N] x) => (y) { y = lab.Op(x) }"))
