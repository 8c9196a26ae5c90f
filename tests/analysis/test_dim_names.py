"""Axes that share a name, and names that spell an expression."""

import pytest

import onnx_preflight as pf
from onnx_preflight.analysis import evaluate
from onnx_preflight.dims import METADATA_KEY, input_axes, resolve_dims, store_dims
from support import make_feed, parse, rewritten, run

APART = "g (float[N] x, float[N] z) => (float[?] a, float[?] b) { a = Neg(x) b = Neg(z) }"
TIED = "g (float[N] x, float[N] z) => (float[?] a) { a = Add(x, z) }"
MASKED = """g (float[P] past, float[T] x, float["{}"] mask) => (float[?] y)
    {{ keys = Concat<axis=0>(past, x)  y = {} }}"""


def declared(model):
    return [input_axes(value) for value in model.graph.inputs]


@pytest.mark.parametrize(
    ("body", "equal"),
    [
        ("t = Transpose(x)  y = MatMul(t, z)", True),
        ("a = Concat<axis=0>(x, k)  b = Concat<axis=0>(z, k)  t = Transpose(a)  y = MatMul(t, b)", True),
        ("y = Add(x, z)", False),  # either may have one row
        ("y = Concat<axis=1>(x, z)", False),  # either may be empty
        ("t = Transpose(x)  unused = MatMul(t, z)  y = Neg(x)", False),
        ("y = If(c) <then_branch = t () => (p) { t = Transpose(x) p = MatMul(t, z) }, else_branch = f () => (q) { q = Neg(x) }>", False),
    ],
)  # fmt: skip
def test_axes_with_one_name_are_equal_only_where_a_kernel_refuses_the_rest(body, equal):
    model = parse(
        f"g (float[N,2] x, float[N,2] z, float[K,2] k, bool c) => (float[?,?] y) {{ {body} }}"
    )
    facts = pf.analyze(model)
    assert [axis.dim for axis in facts.input_axes] == ["N", "z:0", "K"]
    assert (facts["x"].dims == facts["z"].dims) == equal
    assert facts.as_declared()["x"].dims == facts.as_declared()["z"].dims


def test_a_broadcast_of_namesakes_is_exact():
    (size,) = pf.analyze(parse(TIED))["a"].dims
    for x, z, result in [(4, 4, 4), (1, 4, 4), (4, 1, 4), (0, 1, 0), (1, 0, 0), (1, 1, 1)]:
        assert evaluate(size, {"N": x, "z:0": z}) == result


def test_a_reshape_shows_more_once_a_later_node_refuses_an_empty_batch():
    model = parse("""g (float[B,T,4] x) => (float[?,?,?,?] y)
        <int64[2] flat = {-1, 4}, int64[4] heads = {0, 0, -1, 2}> {
        s = Shape(x)  rows = Reshape(x, flat)  back = Reshape(rows, s)  y = Reshape(back, heads) }""")
    assert str(pf.analyze(model)["y"].dims) == "(B, T, 2, 2)"


def test_the_sum_of_two_namesakes_does_not_inherit_their_name():
    text = """g (float[N,2] x, float[N,2] z) => (float[?,?] y) {
        a = Neg(x)  b = ReduceSum(a)  c = Add(x, z)  d = Neg(c)  y = Mul(b, d) }"""
    feeds = [{"x": [1, 2], "z": [4, 2]}, {"x": [4, 2], "z": [1, 2]}]
    model = rewritten(pf.pipeline(), text, feeds=feeds[1:])
    (total,) = (node for node in model.graph if node.op_type == "Add")
    assert total.outputs[0].shape[0].value not in (None, "N")
    assert run(model, make_feed(model, feeds[0]))[0].shape == (4, 2)


@pytest.mark.parametrize(
    ("body", "rank"),
    [
        ("y = Mul(x, n)", None),
        ("e = Unsqueeze(n, zero)  y = Slice(x, zero, e)", 0),  # which takes only a vector
        ("e = Unsqueeze(n, zero)  unused = Slice(x, zero, e)  y = Neg(x)", None),
    ],
)
def test_a_declared_scalar_has_rank_0_only_if_a_kernel_needs_it(body, rank):
    facts = pf.analyze(
        parse(f"g (int64[N] x, int64 n) => (y) <int64[1] zero = {{0}}> {{ {body} }}")
    )
    assert facts["n"].dims == (None if rank is None else ())
    assert facts.as_declared()["n"].dims == ()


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


def test_an_expression_is_believed_only_by_a_report():
    model = parse(MASKED.format("P + T", "Add(keys, mask)"))
    assert pf.analyze(model)["mask"].dims != pf.analyze(model)["keys"].dims
    assert pf.analyze(model, ["P=3", "T=2"])["mask"].dims != (5,)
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


RESIDUAL = """g (float[B,T,2] x, float[B,T,2] z) => (float[?,?,2] y)
    <float[2] g = {1, 2}, float[B,T,2] a, float[B,T,2] b, float[B,T,2] c, float[B,T,2] s> {
    c = Abs(z)  a = Neg(x)  b = Neg(c)  s = Add(a, b)  y = LayerNormalization(s, g) }"""


def test_a_shared_name_from_the_exporter_stays_only_where_a_fusion_needs_it():
    model = rewritten(pf.pipeline(), RESIDUAL, sizes=(1, 3))
    names = {v.name: str(v.shape[0]) for node in model.graph for v in node.outputs}
    assert names["a"] == names["b"] == "B"
    assert len({"B", "None", names["c"], names["s"]}) == 4


@pytest.mark.parametrize(
    ("shape", "op", "dims"), [("4,3", "Gemm", (None, 3)), ("3,4,1", "Conv", (None, 3, None))]
)
def test_a_kernel_that_fixes_the_rank_ends_the_doubt_about_a_scalar(shape, op, dims):
    rows = "B,4" + ",T" * (op == "Conv")
    text = (
        f"g (float[{rows}] x, float t, float[{shape}] w) => (y) {{ m = Mul(x, t) y = {op}(m, w) }}"
    )
    found = pf.analyze(parse(text))["y"].dims
    assert tuple(dim if isinstance(dim, int) else None for dim in found) == dims
