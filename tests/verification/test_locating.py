import numpy as np
import onnx_ir as ir
import pytest

from onnx_preflight.verification import verify
from support import parse

HEAD = """g (float[B,T] x) => (float[B,T] y)
<float third = {0.33333334}, float three = {3}, float big = {1e6}, float one = {1}>"""


def difference(a, b, **options):
    report = verify(parse(f"{HEAD} {{ {a} }}"), parse(f"{HEAD} {{ {b} }}"), **options)
    assert report.verdict == "different"
    return report.first_difference


def test_the_first_node_is_named_at_the_smallest_sizes():
    a = "p = Neg(x) [bug] q = Softmax<axis=1>(p) r = Exp(q) y = Add(r, p)"
    found = difference(a, a.replace("axis=1", "axis=0"))
    assert (found.node, found.value, found.op_type, found.cause) == ("bug", "q", "Softmax", "jump")
    assert sorted(found.dims.values()) == [1, 2]


def test_the_smallest_failing_size_is_exact():
    text = "g (float[N] x) => (float[?] y) <int64[1] s = {0}, int64[1] k = {%d}> { %s }"
    body = "n = Shape(x) m = Div(n, k) e = Sub(n, m) y = Slice(x, s, e)"
    report = verify(parse(text % (10**8, body)), parse(text % (777, body)))
    assert (report.first_difference.dims, report.first_difference.value) == ({"N": 777}, "m")


def test_a_reused_name_pairs_nothing():
    found = difference(
        "p = Neg(x) q = Exp(p) r = Sin(q) y = Abs(r)", "q = Neg(x) r = Exp(q) p = Cos(r) y = Abs(p)"
    )
    assert found.value == "r"


def test_a_part_that_b_computes_otherwise_is_not_blamed():
    found = difference(
        "m = Neg(x) n = Neg(m) s = Sin(n) e = Exp(x) t = Tanh(e) y = Add(t, s)",
        "m = Abs(x) s = Sin(x) e = Exp(x) t = Sigmoid(e) y = Add(s, t)",
    )
    assert found.value == "t"


def test_a_jump_is_told_from_earlier_rounding_that_is_amplified():
    a = "p = Div(x, three) q = Mul(p, big) r = Sin(q) s = Add(r, one) y = Tanh(s)"
    rounds = a.replace("Div(x, three)", "Mul(x, third)")
    found = difference(a, rounds)
    assert (found.cause, found.value) == ("rounding", "p") and "Sin(r)" in found.detail
    found = difference(a, rounds.replace("Add(r, one)", "Add(r, three)"))
    assert (found.cause, found.value) == ("jump", "s")


def chaotic(ending, rounding="Div(p, three)"):
    """Prepacking changes how the MatMul rounds, and the Sin makes that a different result."""
    model = parse(f"""g (float[N,512] x) => (float[N,64] y)
    <float w = {{0}}, float third = {{0.33333334}}, float three = {{3}}, float big = {{1e5}}>
    {{ p = MatMul(x, w) d = {rounding} q = Mul(d, big) r = Sin(q) y = {ending} }}""")
    weight = model.graph.initializers["w"]
    array = np.random.default_rng(0).normal(size=(512, 64)).astype("f")
    weight.const_value, weight.shape = ir.tensor(array, name="w"), ir.Shape(array.shape)
    return model


def test_a_noisy_model_neither_fails_a_right_rewrite_nor_hides_a_bug():
    report = verify(chaotic("Neg(r)"), chaotic("Neg(r)", "Mul(p, third)"))
    if report.noise == 0:
        pytest.skip("optimizations do not change the rounding on this processor")
    assert (report.verdict, report.first_difference.cause) == ("unverified", "rounding")
    report = verify(chaotic("Neg(r)"), chaotic("Abs(r)", "Mul(p, third)"))
    assert (report.verdict, report.first_difference.value) == ("different", "y")


def test_the_cause_of_a_failure_is_named_and_not_its_place():
    text = """g (float[N] x) => (float[N] y) <int64[1] k = {7}>
    { s = Shape(x) n = Neg(x) y = Reshape(n, s) }"""
    found = verify(parse(text), parse(text.replace("Shape(x)", "Identity(k)"))).first_difference
    assert found.value == "s" and "B fails where A runs" in found.message


def test_a_node_inside_a_branch():
    text = """g (float[N] x, bool c) => (float[N] y) {
      z = If(c) <then_branch = t () => (float[N] a) { u = Neg(x) a = Exp(u) },
                 else_branch = e () => (float[N] b) { u = Sin(x) [bug] v = Abs(u) b = Exp(v) }>
      y = Neg(z) }"""
    found = verify(parse(text), parse(text.replace("Abs", "Relu"))).first_difference
    assert found.node == "bug" and not found.inputs["c"]


def test_a_loop_is_named_whole():
    text = """g (float[N] x) => (float[N] y) <int64 n = {3}> { e = Exp(x)
      [turns] z = Loop(n, "", x) <body = b (int64 i, bool c, float[N] s) => (bool d, float[N] t)
        { d = Identity(c) t = Add(s, e) }>
      y = Neg(z) }"""
    assert verify(parse(text), parse(text.replace("Add", "Sub"))).first_difference.node == "turns"
    assert verify(parse(text), parse(text.replace("Exp", "Sin"))).first_difference.value == "e"


@pytest.mark.parametrize("seed", range(6))
def test_a_random_graph_with_shuffled_names(seed):
    rng = np.random.default_rng(seed)
    count, names = 150, [f"v{i}" for i in range(150)]
    ops = [("Add", "Sub")[rng.integers(2)] if i % 2 else "Sin" for i in range(count)]
    others, bug = [int(rng.integers(max(i, 1))) for i in range(count)], int(rng.integers(count))

    def build(names, ops):
        lines = []
        for i, op in enumerate(ops):
            operands = [names[i - 1] if i else "x"] + [names[others[i]]] * (i % 2)
            lines.append(f"{names[i]} = {op}({', '.join(operands)})")
        total = f"y = Sum({', '.join(names)})"
        return parse(f"g (float[N] x) => (float[N] y) {{ {' '.join(lines)} {total} }}")

    broken = [*ops[:bug], "Max" if bug % 2 else "Cos", *ops[bug + 1 :]]
    report = verify(build(names, ops), build(list(rng.permutation(names)), broken))
    assert report.first_difference.value == names[bug]
