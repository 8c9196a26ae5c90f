"""The passes for WebGPU: exact under ONNX Runtime, and proven. No browser is needed here."""

import json

import numpy as np
import onnx_ir as ir
import pytest

import onnx_preflight as pf
from onnx_preflight.analysis import analyze
from onnx_preflight.dims import resolve_dims
from onnx_preflight.graph import is_size_guard
from onnx_preflight.onnxscript_hook import optimize
from onnx_preflight.proof import prove
from onnx_preflight.rewrites import TARGET_PASSES
from onnx_preflight.targets import TARGETS
from support import command, make_feed, op_types, parse, rewritten, run, same_bits, static_check

PASSES = {kind.name: kind for kind in TARGET_PASSES}
COUNT = "s = Shape(x)  n = Squeeze(s)  r = Range(zero, n, one)"
NUMBERS = "int64 zero = {0}, int64 one = {1}, int64 k = {1000}, int64[1] a0 = {0}, int64[1] a1 = {1}, int64[1] m1 = {-1}"


def graph(body, output="float[?] y", inputs="float[N] x"):
    return f"g ({inputs}) => ({output}) <{NUMBERS}> {{ {body} }}"


def is_proven(a, b, dims=None):
    return prove(a, b, resolve_dims(a, dims) or None).proven


def mended(name, text, dims=None, **options):
    """The model after a pass, which must be exact and proven, and the pass's remarks."""
    step = PASSES[name](TARGETS["webgpu"], dims)
    after = rewritten(step, text, **options)
    assert is_proven(parse(text), after, dims)
    return after, step.remarks


def int32_ops(model):
    facts = analyze(model)
    return [
        node.op_type
        for node in model.graph.all_nodes()
        if node.op_type != "Cast" and not is_size_guard(node)
        if any(facts[v].dtype == ir.DataType.INT32 for v in node.inputs)
    ]


SCALED = graph(f"{COUNT}  m = Mul(r, k)  y = Cast<to=1>(m)")
NARROWED = {
    "positions": (SCALED, ["Range", "Mul"]),
    "an int64 output": (graph(f"{COUNT}  y = Add(r, k)", "int64[?] y"), ["Range", "Add"]),
    "a causal mask": (
        graph(f"{COUNT}  u = Unsqueeze(r, a0)  v = Unsqueeze(r, a1)  y = LessOrEqual(u, v)", "bool[?,?] y"),
        ["Range", "Unsqueeze", "Unsqueeze", "LessOrEqual"],
    ),
    "indices": (graph(f"{COUNT}  i = Div(r, k)  y = Gather(x, i)"), ["Range", "Div", "Gather"]),
    "a choice": (
        graph(f"{COUNT}  c = Less(r, one)  m = Neg(r)  w = Where(c, k, m)  y = Cast<to=1>(w)"),
        ["Range", "Less", "Neg", "Where"],
    ),
    "moves": (
        graph(f"{COUNT}  c = Concat<axis=0>(r, r)  t = Slice(c, a1, m1)  y = Cast<to=1>(t)"),
        ["Range", "Concat", "Slice"],
    ),
}  # fmt: skip


@pytest.mark.parametrize("case", NARROWED)
def test_work_is_narrowed_within_the_ranges(case):
    text, ops = NARROWED[case]
    after, remarks = mended("narrow-integers", text, ["N=0..512"])
    assert int32_ops(after) == ops
    assert [r.message for r in remarks if r.warning] == ["the model now fails if N > 512"]
    assert not is_proven(parse(text), after)


@pytest.mark.parametrize("later", [lambda model: None, pf.pipeline(strip=True), optimize])
def test_a_narrowed_model_fails_beyond_its_range_and_check_knows(later):
    text = graph(f"{COUNT}  q = Mul(r, r)  m = Mul(q, k)  y = Cast<to=1>(m)", inputs="float[N] x, float[B] unrelated")  # fmt: skip
    model = pf.pipeline(target="webgpu", dims=["N=1..512", "B=1..2"])(parse(text)).model
    later(model)
    for size in (0, 512):
        feed = make_feed(model, {"x": [size], "unrelated": [3]})
        assert same_bits(run(model, feed), run(parse(text), feed))
    with pytest.raises(Exception, match="N_must_be_at_most_512"):
        run(model, make_feed(model, {"x": [513], "unrelated": [1]}))
    assert static_check(model, dims=["N=1..512"]).ok
    (finding,) = static_check(model, dims=["N=1..30000"]).findings
    assert "N works up to 512" in finding.message


def test_each_axis_of_a_shared_name_is_guarded():
    body = "s = Shape(z)  n = Squeeze(s)  r = Range(zero, n, one)  m = Mul(r, k)  y = Cast<to=1>(m)"
    after, _ = mended("narrow-integers", graph(body, inputs="float[N] x, float[N] z"), ["N=0..9"])
    with pytest.raises(Exception, match="must_be_at_most_9"):
        run(after, make_feed(after, {"x": [1], "z": [10]}))


def test_a_concat_that_is_too_wide_for_a_shader_is_not_narrowed():
    body = f"{COUNT}  a = Add(r, k)  m = Mul(a, k)  c = Concat<axis=0>(m, m, m, m, m, m, m, m)  y = Cast<to=1>(c)"
    assert "Concat" not in int32_ops(mended("narrow-integers", graph(body), ["N=0..9"])[0])


def test_work_on_small_types_needs_no_range():
    text = graph("c = Cast<to=7>(x)  m = Mul(c, k)  y = Cast<to=1>(m)", inputs="uint8[N] x")
    after, remarks = mended("narrow-integers", text, ["N=0..512"])
    assert int32_ops(after) == ["Mul"]
    assert not any(remark.warning for remark in remarks)


def test_work_inside_a_branch_is_narrowed():
    inner = "then_branch = t () => (float[?] p) { m = Mul(r, k)  a = Add(m, k)  p = Cast<to=1>(a) }"
    text = graph(f"{COUNT}  c = Less(one, n)  y = If<{inner}, else_branch = e () => (float[?] q) {{ q = Neg(x) }}>(c)")  # fmt: skip
    after, _ = mended("narrow-integers", text, ["N=0..512"])
    assert int32_ops(after) == ["Mul", "Add"]


@pytest.mark.parametrize(
    ("text", "dims"),
    [
        (SCALED, None),
        (SCALED, ["N=0..2147485"]),
        (graph("m = Mul(x, k)  a = Add(m, k)  y = Cast<to=1>(a)", inputs="int64[N] x"), ["N=0..9"]),
        (graph("c = Cast<to=7>(x)  m = Neg(c)  y = Cast<to=1>(m)", inputs="int32[N] x"), ["N=0..9"]),
        (graph(f"{COUNT}  y = Less(r, x)", "bool[?] y", "int64[N] x"), ["N=0..9"]),
    ],
    ids=["no range", "one too many", "values of an input", "the least int32", "it does not pay"],
)  # fmt: skip
def test_work_stays_wide(text, dims):
    after, remarks = mended("narrow-integers", text, dims)
    assert int32_ops(after) == []
    assert remarks and not any(remark.applied for remark in remarks)


def test_the_largest_range_that_fits_is_narrowed_and_a_larger_one_is_not_proven():
    after, _ = mended("narrow-integers", SCALED, ["N=0..2147484"], sizes=[2147484])
    assert int32_ops(after) == ["Range", "Mul"]
    assert not is_proven(parse(SCALED), after, ["N=0..2147485"])


GATHER_ND = "g (float[N,2] x) => (float[?] y) {{ n = NonZero(x)  i = Transpose(n)  {} }}"
SCATTER = "g (float[N] x, int64[K,1] i, float[K] u) => (float[N] y) {{ {} }}"
CONV = "g (float[1,1,N] x) => (float[1,1,?] y) <float[1,1,2] w = {{1, 2}}> {{ y = Conv<{}>(x, w) }}"
NARROW = "x32 = Cast<to=6>(x)  k32 = Cast<to=6>(k)"
UNEQUAL = {
    "a comparison of wrapped inputs": [
        graph(body, "bool[N] y", "int64[N] x") for body in ("y = Less(x, k)", f"{NARROW}  y = Less(x32, k32)")
    ],
    "wrapped indices": [
        graph(f"{index}  y = Gather(t, i)", inputs="int64[N] x, float[9] t")
        for index in ("i = Div(x, k)", f"{NARROW}  i = Div(x32, k32)")
    ],
    "a product that wraps": [
        graph(body, "int64[N] y", "int32[N] x")
        for body in ("w = Cast<to=7>(x)  y = Mul(w, k)", f"{NARROW}  m = Mul(x, k32)  y = Cast<to=7>(m)")
    ],
    "another op in int32": [
        graph(f"w = Cast<to=7>(x)  {body}", "int64[N] y", "uint8[N] x")
        for body in ("y = Add(w, k)", f"{NARROW}  m = Sub(x32, k32)  y = Cast<to=7>(m)")
    ],
    "a sum in double": [
        SCATTER.format(body)
        for body in (
            'y = ScatterND<reduction="add">(x, i, u)',
            'a = Cast<to=11>(x)  b = Cast<to=11>(u)  c = ScatterND<reduction="add">(a, i, b)  y = Cast<to=1>(c)',
        )
    ],
    "a stride that is no default": [CONV.format("group=1"), CONV.format("strides=[2]")],
    "a kernel that the weights do not have": [CONV.format("group=1"), CONV.format("kernel_shape=[3]")],
    "pads beside auto_pad": [CONV.format('auto_pad="VALID"'), CONV.format('auto_pad="VALID", pads=[0,0]')],
}  # fmt: skip


@pytest.mark.parametrize("case", UNEQUAL)
def test_is_not_proven(case):
    a, b = map(parse, UNEQUAL[case])
    assert not is_proven(a, b)


@pytest.mark.parametrize("attributes", ["strides=[2]", 'auto_pad="SAME_UPPER"', "pads=[1,0]"])
def test_conv_gets_its_defaults(attributes):
    after, _ = mended("conv-defaults", CONV.format(attributes))
    assert after.graph[0].attributes.get_ints("kernel_shape") == (2,)
    assert ("pads" in after.graph[0].attributes) == ("auto_pad" not in attributes)


@pytest.mark.parametrize("ends", ["e = Constant<value_ints=[3,2]>()", "e = Shape(x)"])
def test_slice_axes_are_sorted(ends):
    text = f"g (float[A,B] x) => (float[?,?] y) <int64[2] s = {{1,0}}, int64[2] a = {{-1,0}}> {{ {ends}  y = Slice(x, s, e, a) }}"
    after, _ = mended("sort-slice-axes", text)
    assert analyze(after)[after.graph[-1].inputs[3]].constant == (0, -1)


def test_omitted_slice_axes_are_written_out():
    text = "g (float[A,B] x) => (float[?,?] y) <int32[1] s = {1}, int32[1] e = {3}> { y = Slice(x, s, e) }"
    after, _ = mended("sort-slice-axes", text)
    assert analyze(after)[after.graph[-1].inputs[3]].constant == (0,)


def test_indices_that_the_data_choose_pick_positions():
    text = GATHER_ND.format("g = GatherND(x, i)  m = Neg(g)  s = ScatterND(x, i, m)  y = GatherND(s, i)")  # fmt: skip
    feeds = [{"x": np.array(x, np.float32)} for x in ([[0, 0]], [[0, 1e-45], [np.nan, -np.inf]])]
    feeds.append({"x": np.ones((0, 2), np.float32)})
    after = rewritten(PASSES["through-double"](TARGETS["webgpu"]), text, feeds=feeds)
    facts = analyze(after)
    copies = [node for node in after.graph if node.op_type.endswith("ND")]
    assert [facts[node.outputs[0]].dtype for node in copies] == [ir.DataType.INT64] * 3


def test_a_scatter_that_adds_is_left():
    text = GATHER_ND.format('g = GatherND(x, i)  s = ScatterND<reduction="add">(x, i, g)  y = ReduceMax<keepdims=0>(s)')  # fmt: skip
    step = PASSES["through-double"](TARGETS["webgpu"])
    rewritten(step, text.replace("float[?] y", "float y"), sizes=[2])
    assert [r.message for r in step.remarks if not r.applied] == [
        "it has a reduction, so it does not just copy elements"
    ]


def test_a_narrowed_reversal_is_proven():
    text = "g (float[N] x) => (float[?] y) <int64[1] s = {-1}, int64[1] e = {MIN}, int64[1] a = {0}> { y = Slice(x, s, e, a, s) }"
    after = rewritten(pf.pipeline(target="webgpu", dims=["N=0..99"]), text)
    assert "Slice" not in op_types(after) and "Gather" in int32_ops(after)
    assert is_proven(parse(text), after, ["N=0..99"])


def test_the_summary_names_the_ranges_and_the_data_file(tmp_path):
    weights = ir.tensor(np.ones((512, 1024), np.float16), name="w")
    model = parse(graph(f"{COUNT}  m = Mul(r, k)  c = Cast<to=1>(m)  f = Cast<to=1>(w)  t = ReduceMax(f)  y = Mul(c, t)", "float[1,?] y", "float[N] x, float16[512,1024] w"))  # fmt: skip
    value = model.graph.inputs.pop()
    value.const_value = weights
    model.graph.register_initializer(value)
    ir.save(model, tmp_path / "a.onnx", external_data="a.data")
    done = command("rewrite", "a.onnx", "-o", "b.onnx", "--target", "webgpu", "--dim", "N=1..512", "--prove-only", cwd=tmp_path)  # fmt: skip
    assert done.returncode == 0, done.stderr
    said = " ".join(done.stdout.split())
    assert "fails if N > 512" in said and "proven for every size with N=1..512" in said
    (data,) = (json.dumps(file.name) for file in tmp_path.glob("b.*data"))
    assert f"externalData: [{{ path: {data}, data: {data} }}]" in done.stdout.splitlines()
