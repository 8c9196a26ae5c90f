"""Axes that share a name, and names that spell an expression."""

import pytest

import onnx_preflight as pf
from onnx_preflight.dims import METADATA_KEY, input_axes, resolve_dims, store_dims
from support import parse, rewritten

APART = "g (float[N] x, float[N] z) => (float[?] a, float[?] b) { a = Neg(x) b = Neg(z) }"
TIED = "g (float[N] x, float[N] z) => (float[?] a) { a = Add(x, z) }"
MASKED = """g (float[P] past, float[T] x, float["{}"] mask) => (float[?] y)
    {{ keys = Concat<axis=0>(past, x)  y = {} }}"""


def declared(model):
    return [input_axes(value) for value in model.graph.inputs]


@pytest.mark.parametrize(
    ("body", "tied"),
    [
        ("y = Add(x, z)", True),
        ("y = Concat<axis=1>(x, z)", True),
        ("t = Transpose(x)  y = MatMul(t, z)", True),
        ("a = Concat<axis=0>(x, k)  b = Concat<axis=0>(z, k)  y = Add(a, b)", True),
        ("a = Add(x, k)  y = Add(a, z)", True),
        ("y = Concat<axis=0>(x, z)", False),
        ("unused = Add(x, z)  y = Neg(x)", False),
        ("a = Add(x, k)  b = Add(z, k)  y = Concat<axis=0>(a, b)", False),  # K may be 1
        ("a = Slice(x, one, e)  b = Slice(z, one, e)  y = Add(a, b)", False),  # 2 and 5 run
        ("a = Slice(x, o, e, o, two)  b = Slice(z, o, e, o, two)  y = Add(a, b)", False),
        ("y = If(c) <then_branch = t () => (p) { p = Add(x, z) }, else_branch = f () => (q) { q = Neg(x) }>", False),
        ("y = If(c) <then_branch = t () => (p) { p = Add(x, z) }, else_branch = f () => (q) { q = Sub(z, x) }>", True),
    ],
)  # fmt: skip
def test_a_shared_name_is_believed_where_the_graph_ties_the_axes(body, tied):
    model = parse(
        f"""g (float[N,2] x, float[N,2] z, float[K,2] k, bool c) => (float[?,?] y)
        <int64[1] o = {{0}}, int64[1] one = {{1}}, int64[1] two = {{2}}, int64[1] e = {{MAX}}>
        {{ {body} }}"""
    )
    facts = pf.analyze(model)
    assert [axis.dim for axis in facts.input_axes] == ["N", "N" if tied else "z:0", "K"]
    assert (facts["x"].dims == facts["z"].dims) == tied
    assert tied != ("z:0" in facts.input_dims)
    assert not tied or "z:0" not in str([(r.left, r.right, r.guards) for r in facts.requirements])


def test_a_tie_inside_a_branch_holds_only_there():
    model = parse(
        """g (float[N] x, float[N] z, bool c) => (float[?] y, float[?] after) {
        y = If(c) <then_branch = t () => (p) { early = Neg(z)  p = Add(x, early) },
                   else_branch = f () => (q) { q = Neg(z) }>
        after = Neg(z) }"""
    )
    shapes = pf.analyze(model).shapes
    assert [str(shapes[name][0]) for name in ("early", "q", "after")] == ["N", "z:0", "z:0"]


def test_a_late_tie_still_decides_a_loops_state():
    model = parse(
        """g (float[N] x, float[N] z, int64 n) => (float[?] y) {
        s = Loop(n, "", x) <body = b (int64 i, bool go, float[?] v) => (bool on, float[?] w)
                          { on = Identity(go)  w = Neg(z) }>
        t = Add(x, z)  y = Concat<axis=0>(s, t) }"""
    )
    assert str(pf.analyze(model).shapes["y"]) == "(2*N,)"


@pytest.mark.parametrize(
    ("text", "dims", "shapes"),
    [
        (APART, ["N=3"], [(3,), (3,)]),
        (APART, ["x:0=3"], [(3,), ("N",)]),
        (APART, ["z:0=3"], [("N",), (3,)]),
        (APART, ["N=3", "z:0=5"], [(3,), (5,)]),
        (TIED, ["z:0=3"], [(3,), (3,)]),
        (TIED, ["N=3", "z:0=1"], [(3,), (1,)]),
    ],
)
def test_a_name_pins_all_its_axes_and_a_label_one_dim(text, dims, shapes):
    model = parse(text)
    pf.pipeline(dims=dims)(model)
    assert declared(model) == shapes


def test_sizes_by_name_and_by_label():
    facts = pf.analyze(parse(APART))
    assert facts.at({"N": 3}).shapes["b"] == (3,)
    assert facts.at({"N": 3, "z:0": 5}).input_dims == {"N": 3, "z:0": 5}
    assert facts.shapes_at({"x": (3,)})["b"] == (None,)
    ranged = pf.analyze(parse(APART), ["N=..9", "z:0=..20"])
    assert [ranged.range(ranged.shapes[name][0]) for name in "ab"] == [(0, 9), (0, 20)]


def test_a_plan_sizes_all_axes_of_a_name_but_those_given_apart():
    model = parse(APART)
    assert pf.plan(model, dims=["N=100"]).sizes == {"N": 100}
    assert pf.plan(model, dims=["N=100", "x:0=7"]).sizes == {"x:0": 7, "N": 100}
    store_dims(model, resolve_dims(model, ["N=..100", "z:0=..7"]))
    assert "z:0" in model.metadata_props[METADATA_KEY]
    assert pf.plan(model).sizes == {"N": 100, "z:0": 7}
    assert pf.plan(model, dims=["N=50"]).sizes == {"N": 50}


def test_an_invented_name_is_never_the_models():
    model = parse('g (float[?] x, float["x:0"] z) => (float[?] y) { y = Concat<axis=0>(x, z) }')
    assert list(pf.analyze(model).input_dims) == ["x:0_", "x:0"]
    assert pf.analyze(model, ["x:0_=2", "x:0=5"]).shapes["y"] == (7,)


def test_a_default_keeps_its_own_size():
    text = """g (float[N] w, float[N] x) => (float[?] y, int64[1] s) <float[1] w = {2}>
        { y = Mul(x, w)  s = Shape(w) }"""
    assert list(pf.analyze(parse(text)).input_dims) == ["w:0", "N"]
    pinned = rewritten(pf.pipeline(dims=["N=5"]), text, feeds=[{"x": [5]}, {"x": [5], "w": [5]}])
    assert declared(pinned)[1] == (5,)
    with pytest.raises(pf.InputError, match="the default of input w has size 1"):
        pf.pipeline(dims=["w:0=5"])(parse(text))


@pytest.mark.parametrize(
    ("name", "result", "size"),
    [
        ("P + T", "Add(keys, mask)", 5),
        ("P + T", "Concat<axis=0>(keys, mask)", 5),
        ("floor(P/2) + 2*T", "Concat<axis=0>(keys, mask)", 5),
        ("P + 1", "Add(keys, mask)", "P + 1"),
        ("P + Q", "Add(keys, mask)", "P + Q"),
    ],
)
def test_pins_close_a_name_that_spells_an_expression_if_the_graph_agrees(name, result, size):
    model = parse(MASKED.format(name, result))
    pf.pipeline(dims=["P=3", "T=2"])(model)
    assert declared(model)[2] == (size,)


def test_an_expression_is_a_fact_only_where_the_graph_ties_it():
    tied = pf.analyze(parse(MASKED.format("P + T", "Add(keys, mask)")))
    assert tied["mask"].dims == tied["keys"].dims
    model = parse(MASKED.format("P + T", "Concat<axis=0>(keys, mask)"))
    assert pf.analyze(model)["mask"].dims != pf.analyze(model)["keys"].dims
    assert pf.plan(model, dims=["P=3", "T=2"]).sizes["P + T"] == 5


@pytest.mark.parametrize(
    ("text", "dims"),
    [
        (APART, ["z:0=3"]),
        (APART, ["x:0=3"]),
        (APART, ["N=2", "z:0=3"]),
        (TIED, ["z:0=3"]),
        (MASKED.format("P + T", "Concat<axis=0>(keys, mask)"), ["P=3", "T=2"]),
    ],
)
def test_such_pins_are_verified(text, dims, tmp_path):
    pf.save(parse(text), tmp_path / "in.onnx")
    assert pf.rewrite(tmp_path / "in.onnx", tmp_path / "out.onnx", dims=dims).verification.ok


def test_check_takes_namesakes_as_equal_unless_the_model_cannot_run_so():
    text = """g (float[N,1] x, float[N,1] z) => (float[?,?] y) {{ a = Concat<axis=0>({}) {} }}"""
    doubled = pf.check(parse(text.format("x, x", "t = Transpose(z)  y = MatMul(t, a)")))
    assert not doubled.findings and "z:0" in doubled.requirements[0].message
    summed = pf.check(parse(text.format("x, z", "b = Concat<axis=0>(x, x)  y = Add(a, b)")))
    assert not summed.findings and not summed.requirements


def test_a_concat_ties_once_a_later_tie_shows_that_its_operands_are_not_empty():
    model = parse("""g (float[B,16] x, float[B,16] m, float[B,2,8] past) => (float[?,?,?] y, float[?,?] z)
        <int64[2] heads = {-1, 8}> {
        n = Shape<end=1>(m)  target = Concat<axis=0>(n, heads)  new = Reshape<allowzero=1>(x, target)
        y = Concat<axis=1>(past, new)  z = Add(x, m) }""")
    assert list(pf.analyze(model).input_dims) == ["B"]
