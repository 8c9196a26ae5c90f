"""The cleanup passes: what goes, what stays, and that the proof follows."""

import re

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnx_preflight as pf
from onnx_preflight.copies import inlined
from onnx_preflight.proof import prove
from support import ROOT, load_case, op_types, parse, rewritten

GRAPHS = sorted((ROOT / "tests" / "graphs" / "cleanup").glob("*.onnxtxt"))
CONSTANTS = """<int64[1] a0 = {0}, int64[1] a1 = {1}, int64[1] a2 = {2}, int64[1] flat = {-1},
    int64[2] rows = {0, -1}, int64[3] split = {0, 3, 2}, int64[2] fixed = {-1, 2},
    bool on = {1}, bool off = {0}, float ratio = {0}, float scale = {0.5}, uint8 point = {0}>"""


def cleaned(text, make=pf.pipeline, **options):
    header = {key: options[key] for key in options.keys() & {"opset", "ir_version"}}
    after = rewritten(make(), text, **options)
    assert prove(inlined(parse(text, **header)), inlined(after)).obstacles == ()
    return after


def graph(body, inputs="float[N,2,3] x", outputs="float[] y"):
    return f"g ({inputs}) => ({outputs}) {CONSTANTS} {{ {body} }}"


@pytest.mark.parametrize("path", GRAPHS, ids=lambda path: path.stem)
def test_few_nodes_are_left(path):
    text = path.read_text()
    dims = re.findall(r"--dim (\S+)", text)
    model, feeds = load_case(path)
    after = rewritten(pf.pipeline(dims=dims), model, feeds=feeds)
    onnx.checker.check_model(ir.to_proto(after), full_check=True)
    assert len(list(after.graph.all_nodes())) <= int(re.search(r"# nodes: (\d+)", text)[1])
    assert all(value.uses() for value in after.graph.initializers.values())


BODIES = {
    "a = Transpose<perm=[1,0,2]>(x)  y = Transpose<perm=[0,2,1]>(a)": "Transpose",
    "a = Transpose<perm=[1,2,0]>(x)  b = Transpose<perm=[2,0,1]>(a)  y = Neg(b)": "Neg",
    "a = Transpose<perm=[0,1,2]>(x)  y = Neg(a)": "Neg",
    "a = Unsqueeze(x, a0)  b = Squeeze(a, a0)  y = Neg(b)": "Neg",
    "a = Unsqueeze(x, a0)  b = Unsqueeze(a, a2)  y = Unsqueeze(b, flat)": "Unsqueeze",
    "a = Unsqueeze(x, a0)  y = Transpose<perm=[1,0,2,3]>(a)": "Unsqueeze",
    "a = Flatten(x)  y = Reshape(a, split)": "Reshape",
    "a = Reshape(x, split)  y = Reshape(a, rows)": "Reshape",
    "a = Reshape(x, fixed)  y = Reshape(a, flat)": "Reshape",
    "a = Reshape(x, split)  y = Flatten(a)": "Reshape",
    "a = Reshape(x, fixed)  y = Reshape(a, rows)": "Reshape",
    "a = Concat<axis=1>(x, x)  b = Concat<axis=-2>(a, x)  y = Concat<axis=1>(x, b)": "Concat",
    "a = Concat<axis=1>(x, x)  y = Concat<axis=2>(a, a)": "Concat Concat",
    "e = Slice(x, a0, a0, a1)  a = Concat<axis=1>(e, x, e)  y = Neg(a)": "Neg",
    "a = Cast<to=11>(x)  b = Cast<to=1>(a)  y = Neg(b)": "Neg",
    "a = Cast<to=10>(x)  b = Cast<to=1>(a)  y = Neg(b)": "Cast Cast Neg",
    "a = Cast<to=7>(x)  b = Cast<to=1>(a)  y = Neg(b)": "Cast Cast Neg",
    "a, mask = Dropout(x, ratio, off)  y = Neg(a)": "Neg",
    "a = Dropout(x, ratio, on)  y = Neg(a)": "Dropout Neg",
    "a, mask = Dropout(x)  y = Where(mask, a, x)": "Dropout Where",
    "y = Identity(x)": "Identity",
    "a = Exp(x)  b = Exp(x)  c = Neg(a)  d = Neg(b)  y = Add(c, d)": "Exp Neg Add",
    "a, b = Split<axis=1, num_outputs=2>(x)  c, d = Split<axis=1, num_outputs=2>(x)  y = Add(a, d)": "Split Add",
    "a = LeakyRelu<alpha=0.0>(x)  b = LeakyRelu<alpha=-0.0>(x)  y = Add(a, b)": "LeakyRelu LeakyRelu Add",
    "a = RandomNormalLike<seed=1.0>(x)  b = RandomNormalLike<seed=1.0>(x)  y = Add(a, b)": "RandomNormalLike RandomNormalLike Add",
    "q = QuantizeLinear(x, scale, point)  r = QuantizeLinear(x, scale, point)  a = DequantizeLinear(q, scale, point)"
    "  b = DequantizeLinear(r, scale, point)  y = Add(a, b)": "QuantizeLinear QuantizeLinear DequantizeLinear DequantizeLinear Add",
}  # fmt: skip


SWAP = "Transpose<perm=[0,2,1]>"
LAST, FIRST = "Transpose<perm=[1,2,0]>", "Transpose<perm=[2,0,1]>"
ELEMENTWISE = {
    f"a = {LAST}(x)  b = Relu(a)  y = {FIRST}(b)": "Relu",
    f"a = {LAST}(x)  b = Relu(a)  y = {LAST}(b)": "Transpose Relu Transpose",
    f"a = {SWAP}(x)  b = Add(a, pair)  c = Clip(b, , half)  d = Div(half, c)  y = {SWAP}(d)": "Add Clip Div",
    f"a = {SWAP}(x)  b = PRelu(a, pair)  y = {SWAP}(b)": "PRelu",
    # A residual block, whose sum is read in both layouts.
    f"a = {LAST}(x)  b = Relu(a)  c = {FIRST}(b)  d = Softmax(c)  e = {LAST}(d)  f = Add(b, e)  y = {FIRST}(f)": "Relu Softmax Add",
    f"m = ReduceSum(x, a1)  a = {SWAP}(m)  b = {SWAP}(x)  c = Mul(a, b)  y = {SWAP}(c)": "ReduceSum Mul",
    f"a = {SWAP}(x)  b = Abs(a)  c = {SWAP}(b)  d = Softmax(b)  y = MatMul(c, d)": "Transpose Abs Transpose Softmax MatMul",
    f"a = {SWAP}(x)  s = MatMul(a, x)  t = {SWAP}(s)  b = Abs(t)  c = {SWAP}(b)  d = Sub(b, c)  y = {SWAP}(d)": "Transpose MatMul Transpose Abs Transpose Sub Transpose",
    # Six elements a row leave some after the last vector, which an Elu rounds differently.
    f"a = {LAST}(x)  b = Elu(a)  y = {FIRST}(b)": "Transpose Elu Transpose",
    "a = Mul(ones, x)  b = Div(a, one)  c = Sub(b, zero)  d = Add(minus_zero, c)  y = Neg(d)": "Neg",
    "a = Neg(x)  y = Add(a, zero)": "Neg Add",
    "a = Div(one, x)  y = Sub(zero, a)": "Div Sub",
    "a = ReduceSum(x, a2)  y = Mul(a, ones)": "ReduceSum Mul",
    "a = Abs(x)  b = Div(x, a)  y = Mul(b, ones)": "Abs Div Mul",
}  # fmt: skip


@pytest.mark.parametrize("body", ELEMENTWISE)
def test_elementwise_nodes_left(body):
    constants = """<float[2] pair = {2, -3}, float half = {0.5}, float[3] ones = {1, 1, 1},
        float one = {1}, float zero = {0}, float minus_zero = {-0.0}, int64[1] a1 = {1}, int64[1] a2 = {2}>"""
    values = np.array([-0.0, 0.3, -1.7, 2, 0, -0.01, 5], np.float32)
    feeds = [{"x": np.resize(values, (size, 2, 3))} for size in (0, 1, 2, 5)]
    after = cleaned(f"g (float[N,2,3] x) => (float[] y) {constants} {{ {body} }}", feeds=feeds)
    assert op_types(after) == ELEMENTWISE[body].split()


def test_an_activation_keeps_its_name_when_its_transposes_go():
    text = f"""g (float[N,2,16] x) => (float[N,2,16] y)
        {{ a = {SWAP}(x)  [act] b = Elu(a)  y = {SWAP}(b) }}"""
    values = np.random.default_rng(0).normal(size=(3, 2, 16)).astype(np.float32)
    after = cleaned(text, feeds=[{"x": values[:size]} for size in (0, 1, 3)])
    assert [node.name for node in after.graph] == ["act"]


@pytest.mark.parametrize("body", BODIES)
def test_nodes_left(body):
    assert op_types(cleaned(graph(body))) == BODIES[body].split()


def test_axes_are_attributes_in_old_opsets():
    text = """g (float[N,2] x) => (float[] y)
        { a = Unsqueeze<axes=[0]>(x)  y = Unsqueeze<axes=[2]>(a) }"""
    assert op_types(cleaned(text, opset=11, ir_version=3)) == ["Unsqueeze"]


def test_equal_outputs_are_computed_once_and_keep_their_names():
    text = graph("y = Exp(x)  z = Exp(x)", outputs="float[N,2,3] y, float[N,2,3] z")
    assert op_types(cleaned(text)) == ["Exp", "Identity"]


def test_a_false_output_shape_is_not_passed_on_to_other_users():
    text = graph("a = Exp(x)  y = Identity(a)  z = Shape(a)", outputs="float[1,2,3] y, int64[3] z")
    assert "Identity" in op_types(rewritten(pf.SimplifyGraphPass(), text))


def test_a_branch_shares_with_its_graph_but_not_with_the_other_branch():
    body = """a = Exp(x)  y = If(c) <
        then_branch = p () => (float[] u) { e = Exp(x)  n = Neg(a)  u = Add(e, n) },
        else_branch = q () => (float[] v) { m = Neg(a)  dead = Abs(x)  v = Identity(m) }>"""
    feeds = [{"x": [2, 2, 3], "c": {"v": flag}} for flag in (True, False)]
    after = cleaned(graph(body, "float[N,2,3] x, bool c"), feeds=feeds)
    assert sorted(op_types(after)) == ["Add", "Exp", "If", "Neg", "Neg"]


def test_a_name_that_a_body_reuses_is_not_captured():
    body = """a = Identity(x)  y = Loop(n, on, x) <body = b (int64 i, bool go, float[N,2,3] x)
        => (bool more, float[N,2,3] r) { more = Identity(go)  r = Add(x, a) }>"""
    rewritten(pf.pipeline(), graph(body, "float[N,2,3] x, int64 n"), feeds=[{"x": [1, 2, 3], "n": {"v": 3}}])  # fmt: skip


@pytest.mark.parametrize("dtype", ["float", "int32", "int64"])
def test_a_concat_stays_narrow_enough_for_webgpu(dtype):
    body = "a = Concat<axis=1>(x, x, x, x, x, x)  y = Concat<axis=1>(a, x, x)"
    text = f"g ({dtype}[N,2] x) => ({dtype}[N,16] y) {{ {body} }}"
    assert op_types(cleaned(text)) == ["Concat", "Concat"]


def test_unused_functions_and_opsets_go_and_defaults_stay():
    text = """<ir_version: 10, opset_import: ["": 18, "lab": 1, "ai.onnx.ml": 3]>
        g (float[N] x, float[1] d) => (float[N] y) <float[1] d = {1}, float[1] w = {2}>
        { y = lab.Outer(x)  dead = lab.Spare(w) }
        <domain: "lab", opset_import: ["": 18, "lab": 1]> Outer (a) => (b) { b = lab.Inner(a) }
        <domain: "lab", opset_import: ["": 18]> Inner (a) => (b) { dead = Exp(a)  b = Neg(a) }
        <domain: "lab", opset_import: ["": 18]> Spare (a) => (b) { b = Abs(a) }"""
    after = cleaned(text, pf.RemoveUnusedPass)
    assert {f.name: len(f) for f in after.functions.values()} == {"Outer": 1, "Inner": 1}
    assert set(after.opset_imports) == {"", "lab"} and list(after.graph.initializers) == ["d"]


@pytest.mark.parametrize(("ir_version", "constants"), [(3, 3), (10, 1)])
def test_constants_become_initializers_where_those_are_no_inputs(ir_version, constants):
    text = """g (float[N] x) => (float[N] y, float k) { a = Constant<value_float=2.0>()
        b = Constant<value=float[1] {3}>()  k = Constant<value_float=4.0>()
        s = Mul(x, a)  y = Add(s, b) }"""
    after = rewritten(pf.LiftConstantsPass(), text, opset=13, ir_version=ir_version)
    assert len(after.graph) == 2 + constants


# Weights

TABLE = np.random.default_rng(0).standard_normal((40, 16)).astype(np.float32)


def with_weights(text, **arrays):
    """A model in whose text `W` stands for an initializer's type and name, as in `<W a>`."""

    def literal(match):
        array = arrays[match[1]]
        kind = ir.DataType.from_numpy(array.dtype).name.lower()
        numbers = array.view(np.uint16) if array.dtype == np.float16 else array
        return f"{kind}{list(array.shape)} {match[1]} = {{{str(numbers.ravel().tolist())[1:-1]}}}"

    return re.sub(r"\bW (\w+)", literal, text)


def weights(model):
    graphs = (model.graph, *model.graph.subgraphs())
    return [v.name for g in graphs for v in g.initializers.values() if v.const_value.size > 100]


def test_equal_weights_are_stored_once_unless_a_caller_may_override_them():
    text = """g (float[N,40] x, float[40,16] d) => (float[N,16] y) <W a, W b, W c, W d>
        { p = MatMul(x, a)  n = Neg(x)  q = MatMul(n, b)  r = MatMul(x, c)  s = MatMul(x, d)
          y = Sum(p, q, r, s) }"""
    other = TABLE.copy()
    other[20, 8] += 1
    after = cleaned(with_weights(text, a=TABLE, b=TABLE, c=other, d=TABLE))
    assert weights(after) == ["a", "c", "d"]


def test_equal_weights_of_two_branches_move_out():
    text = """g (float[N,40] x, bool c) => (float[N,16] y) { y = If(c) <
        then_branch = p () => (float[N,16] u) <W a> { u = MatMul(x, a) },
        else_branch = q () => (float[N,16] v) <W a> { m = MatMul(x, a)  v = Neg(m) }> }"""
    feeds = [{"x": [2, 40], "c": {"v": flag}} for flag in (True, False)]
    after = cleaned(with_weights(text, a=TABLE), feeds=feeds)
    assert weights(after) == list(after.graph.initializers) and len(weights(after)) == 1


def test_weights_that_a_quantizer_transposes_stay_apart():
    text = """g (float[N,16] x) => (float[N,40] y) <W a, W b> { n = Neg(x)  c = Identity(a)
        p = Gemm<transB=1>(x, a)  q = Gemm<transB=1>(n, b)  r = Gemm<transB=1>(n, c)
        y = Sum(p, q, r) }"""
    after = cleaned(with_weights(text, a=TABLE, b=TABLE))
    assert len({node.inputs[1] for node in after.graph if node.op_type == "Gemm"}) == 3


TIED = """g (int64%s ids) => (float[] y) <W table, W head>
    { rows = Gather(table, ids)  h = Tanh(rows)  y = MatMul(h, head) }"""


def merging_tied():
    return pf.pipeline(merge_tied=True)


@pytest.mark.parametrize("dims", ["[T]", "[B,T]"])
def test_a_tied_table_is_stored_once_on_request(dims):
    text = with_weights(TIED % dims, table=TABLE, head=TABLE.T)
    assert weights(cleaned(text)) == ["table", "head"]
    assert weights(cleaned(text, merging_tied)) == ["head"]


def test_a_table_that_is_nearly_tied_stays():
    head = TABLE.T.copy()
    head[3, 5] += 1
    text = with_weights(TIED % "[T]", table=TABLE, head=head)
    assert len(weights(cleaned(text, merging_tied))) == 2


@pytest.mark.parametrize("strategy", ["precast", "lazy", "keep"])
@pytest.mark.parametrize(
    "lookup",
    [
        "t = Cast<to=1>(table)  rows = Gather(t, ids)",
        "r = Gather(table, ids)  rows = Cast<to=1>(r)",
    ],
)
def test_tied_16_bit_weights(lookup, strategy):
    text = f"""g (int64[B,T] ids) => (float[B,T,40] y) <W table, W head>
        {{ {lookup}  h = Tanh(rows)  w = Cast<to=1>(head)  y = MatMul(h, w) }}"""
    half = TABLE.astype(np.float16)
    text = with_weights(text, table=half, head=half.T)
    after = cleaned(text, lambda: pf.pipeline(weights=strategy, merge_tied=True))
    assert len(weights(after)) == (2 if strategy == "keep" and lookup.startswith("t") else 1)


def test_a_tied_table_stays_where_its_lookup_can_be_fused():
    text = """g (int64[B,T] ids, int64[B,T] at) => (float[B,T,40] y) <W table, W head, W places>
        { a = Gather(table, ids)  b = Gather(places, at)  h = Add(a, b)  y = MatMul(h, head) }"""
    after = cleaned(with_weights(text, table=TABLE, head=TABLE.T, places=-TABLE), merging_tied)
    assert len(weights(after)) == 3


def test_a_concat_of_very_many_operands_is_cleaned_and_stays_one_node():
    count = 1100
    copies = "  ".join(f"c{i} = Identity({'x' if i % 50 else 'n'})" for i in range(count))
    joined = ", ".join(f"c{i}" for i in range(count))
    body = f"n = Neg(x)  {copies}  [join] y = Concat<axis=1>({joined})"
    after = cleaned(graph(body), sizes=[0, 2])
    assert [(node.op_type, len(node.inputs)) for node in after.graph] == [
        ("Neg", 1),
        ("Concat", count),
    ]
    assert after.graph[1].name == "join" and len(after.graph[0].outputs[0].uses()) == count // 50


def test_the_calls_of_one_function_get_numbered_names():
    model = parse(
        """g (float[N] x) => (float[N] y) { a = lab.F(x)  b = lab.F(a)  y = lab.F(b) }
        <domain: "lab", opset_import: ["": 18]> F (p) => (q) { t = Neg(p)  q = Abs(t) }"""
    )
    names = [node.outputs[0].name for node in inlined(model).graph]
    assert names == ["t", "a", "t_2", "b", "t_3", "y"]
    assert [node.outputs[0].name for node in model.functions["lab", "F", ""]] == ["t", "q"]
