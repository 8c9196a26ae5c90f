"""The proof: what it sees through, and above all what it refuses."""

import logging
import os
import random

import numpy as np
import onnx_ir as ir
import pytest

import onnx_preflight as pf
from common import same_bits
from onnx_preflight.copies import inlined
from onnx_preflight.dims import DimRange
from onnx_preflight.proof import prove
from onnx_preflight.proof.contents import Contents
from random_graphs import random_graph
from support import CASES, ROOT, load_case, make_feed, parse, run, session

SEEDS = 60 * int(os.environ.get("PREFLIGHT_SCALE", "1"))
UNRUNNABLE = ROOT / "tests" / "graphs" / "unrunnable"
CONSTANTS = """<int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] back = {-1},
    int64[1] top = {MAX}, int64[1] bottom = {MIN}, int64 z = {0}, int64 o = {1}, int64 t = {2},
    float16[2,2] half = {15360, 16384, 16896, 17408}, float[2,2] full = {1, 2, 3, 4},
    float[2,2] turned = {1, 3, 2, 4}>"""


def model(body, inputs="float[N,4] x, float[K,4] w, int64[M] i, bool c", output="float"):
    return parse(f"g ({inputs}) => ({output}[] y) {CONSTANTS} {{ {body} }}")


def branches(then, otherwise):
    return f"""y = If(c) <then_branch = p () => (float[] u) {{ {then} }},
        else_branch = q () => (float[] v) {{ {otherwise} }}>"""


def loop(step):
    return f"""y = Loop(t, c, x) <body = b (int64 n, bool go, float[] s) => (bool on, float[] r)
        {{ on = Identity(go)  {step} }}>"""


EQUAL = {
    "an end that is the dim": ("y = Slice(x, one, top)", "n = Shape<end=1>(x)  y = Slice(x, one, n)"),
    "a reversal": ("y = Slice(x, back, bottom, zero, back)", "n = Shape<end=1>(x)  e = Sub(back, n)  y = Slice(x, back, e, zero, back)"),
    "a stride as a Gather": ("y = Slice(x, one, top, zero, two)", "s = Shape(x)  n = Gather(s, z)  r = Range(o, n, t)  y = Gather(x, r)"),
    "a constant target": ("n = Shape<end=1>(x)  s = Concat<axis=0>(n, two, two)  y = Reshape(x, s)", "s = Concat<axis=0>(back, two, two)  y = Reshape(x, s)"),
    "no-ops": ("a = Transpose(x)  b = Transpose(a)  d = Slice(b, zero, top)  y = Neg(d)", "y = Neg(x)"),
    "nested Concats": ("a = Concat<axis=0>(x, w)  y = Concat<axis=0>(a, x)", "y = Concat<axis=-2>(x, w, x)"),
    "a wider type and back": ("a = Cast<to=11>(x)  b = Cast<to=1>(a)  y = Neg(b)", "y = Neg(x)"),
    "a cast weight": ("a = Transpose(half)  y = Cast<to=1>(a)", "y = Identity(turned)"),
    "cast rows": ("a = Cast<to=1>(half)  y = Gather(a, i)", "a = Gather(half, i)  y = Cast<to=1>(a)"),
    "rows of a cast table": ("a = Gather(half, i)  y = Cast<to=1>(a)", "y = Gather(full, i)"),
    "columns of the transpose": ("y = Gather(full, i)", "a = Gather<axis=1>(turned, i)  y = Transpose(a)"),
    "a Reshape that may fail, in both": ("s = Concat<axis=0>(zero, back)  a = Unsqueeze(x, two)  y = Reshape(a, s)", "s = Concat<axis=0>(zero, back)  y = Reshape(x, s)"),
    "rounded float math": ("a = Mul(full, full)  y = Sqrt(a)", "y = Identity(full)"),
    "a scale that takes its type from data": ("a = CastLike(two, x)  r = Sqrt(a)  y = Mul(x, r)", "r = Constant<value_floats=[1.4142135381698608]>()  y = Mul(x, r)"),
    "a default written out": ("y = Softmax(x)", "y = Softmax<axis=-1>(x)"),
    "lengths from equal data": ("a = NonZero(x)  b = NonZero(x)  s = Shape(b)  y = ConstantOfShape(s)", "a = NonZero(x)  s = Shape(a)  y = ConstantOfShape(s)"),
    "a Slice to a length from equal data": ("a = NonZero(x)  b = NonZero(x)  n = Shape<start=1>(b)  s = Slice(a, zero, n, one)  y = Cast<to=1>(s)", "a = NonZero(x)  y = Cast<to=1>(a)"),
    "a random draw": ("a = Identity(x)  y = RandomNormalLike(a)", "y = RandomNormalLike(x)"),
    "after a custom op": ("a = lab.Op(x)  y = Slice(a, one, top, one)", "a = lab.Op(x)  s = Shape(a)  n = Gather(s, one)  y = Slice(a, one, n, one)"),
    "in a branch": (branches("u = Slice(x, one, top)", "v = Neg(x)"), branches("n = Shape<end=1>(x)  u = Slice(x, one, n)", "v = Neg(x)")),
    "in a loop": (loop("r = Slice(s, one, top)"), loop("n1 = Shape<end=1>(s)  r = Slice(s, one, n1)")),
}  # fmt: skip
UNEQUAL = {
    "another tensor's dim": ("y = Slice(x, one, top)", "n = Shape<end=1>(w)  y = Slice(x, one, n)"),
    "a reversal that ends at the dim": ("y = Slice(x, back, bottom, zero, back)", "n = Shape<end=1>(x)  y = Slice(x, back, n, zero, back)"),
    "a -1 beside a dim that may be 0": ("y = Identity(x)", "s = Concat<axis=0>(zero, back)  y = Reshape(x, s)"),
    "an Expand that may not broadcast": ("y = Identity(x)", "k = Shape<end=1>(w)  y = Expand(x, k)"),
    "a narrower type and back": ("a = Cast<to=10>(x)  y = Cast<to=1>(a)", "y = Identity(x)"),
    "a transposed weight": ("y = Cast<to=1>(half)", "y = Identity(turned)"),
    "columns of the table itself": ("y = Gather(full, i)", "a = Gather<axis=1>(full, i)  y = Transpose(a)"),
    "columns that are not turned back": ("y = Gather(full, i)", "y = Gather<axis=1>(turned, i)"),
    "a Reshape that only A may skip": (branches("s = Concat<axis=0>(zero, back)  u = Reshape(x, s)", "v = Neg(x)"), "s = Concat<axis=0>(zero, back)  a = Reshape(x, s)  " + branches("u = Identity(a)", "v = Neg(x)")),
    "a 0 that copies another dim": ("s = Concat<axis=0>(zero, back)  a = Unsqueeze(x, zero)  y = Reshape(a, s)", "s = Concat<axis=0>(zero, back)  y = Reshape(x, s)"),
    "float math that depends on the kernel": ("a = Log(full)  y = Exp(a)", "y = Identity(full)"),
    "the sign of a zero": ("k = Constant<value_float=0.0>()  y = Div(x, k)", "k = Constant<value_float=-0.0>()  y = Div(x, k)"),
    "two draws as one": ("a = RandomNormalLike(x)  b = RandomNormalLike(x)  y = Sub(a, b)", "a = RandomNormalLike(x)  y = Sub(a, a)"),
    "a draw moved out of a loop": (loop("a = RandomNormalLike(x)  r = Add(s, a)"), "a = RandomNormalLike(x)  " + loop("r = Add(s, a)")),
    "another body": (loop("r = Add(s, x)"), loop("r = Add(s, s)")),
    "swapped branches": (branches("u = Abs(x)", "v = Neg(x)"), branches("u = Neg(x)", "v = Abs(x)")),
    "a node moved out of its branch": (branches("u = Gather(x, i)", "v = Neg(x)"), "a = Gather(x, i)  " + branches("u = Identity(a)", "v = Neg(x)")),
    "a tensor made only to be measured": ("s = Shape(i)  y = ConstantOfShape(s)", "a = Gather(x, i)  s = Shape<end=1>(a)  y = ConstantOfShape(s)"),
    "an unused node that may fail": ("y = Neg(x)", "a = MatMul(x, w)  y = Neg(x)"),
    "a division by a dim": ("y = Neg(x)", "n = Shape(i)  a = Div(one, n)  y = Neg(x)"),
    "a flag that is neither 0 nor 1": ("y = Neg(x)", "a = Mod<fmod=2>(two, one)  y = Neg(x)"),
    "index types that clash": ("y = Slice(x, one, two)", "e = Cast<to=6>(two)  y = Slice(x, one, e)"),
}  # fmt: skip


@pytest.mark.parametrize("name", EQUAL)
def test_equal_forms_are_proven(name):
    assert prove(*map(model, EQUAL[name])).obstacles == ()


@pytest.mark.parametrize("dims", [(3, 400_001), (400_001, 3)])
def test_large_weights_are_compared_to_their_last_bit(tmp_path, dims):
    def saved(name, body, array):
        made = parse(f"g () => (float[] y) <float[1] w = {{0}}> {{ {body} }}")
        made.graph.initializers["w"].const_value = ir.tensor(np.ascontiguousarray(array), name="w")
        ir.save(made, tmp_path / name)
        return pf.load(tmp_path / name)

    table = np.random.default_rng(0).random(dims, np.float32)
    near = table.T.copy()
    near[-1, -1] = np.nextafter(near[-1, -1], 2, dtype=np.float32)
    a = saved("a.onnx", "y = Transpose(w)", table)
    assert prove(a, saved("b.onnx", "y = Identity(w)", table.T)).proven
    assert not prove(a, saved("c.onnx", "y = Identity(w)", near)).proven


@pytest.mark.parametrize("name", UNEQUAL)
def test_unequal_forms_are_not(name):
    a, b = UNEQUAL[name]
    assert not prove(model(a), model(b)).proven
    assert prove(model(a), model(a)).proven


@pytest.mark.parametrize(
    "path", [*CASES, *(ROOT / "models").glob("*.onnxtxt")], ids=lambda p: p.stem
)
def test_our_rewrites_are_proven(path):
    for weights in ("precast", "lazy"):
        after = pf.pipeline(weights=weights)(pf.load(path)).model
        assert prove(inlined(pf.load(path)), inlined(after)).obstacles == ()


def test_b_may_fix_only_a_pinned_dim():
    a, b = (model("y = Neg(x)", f"float[{dim},4] x") for dim in ("N", 3))
    assert "input x" in prove(a, b).obstacles[0]
    assert prove(a, b, {"N": DimRange(3, 3, pinned=True)}).proven
    assert prove(b, a).proven


def test_a_default_must_stay():
    text = "g (float[1] w) => (float[1] y) <float[1] w = {%d}> { y = Neg(w) }"
    assert "another default" in prove(parse(text % 1), parse(text % 2)).obstacles[0]


@pytest.mark.parametrize("stated", ["float[N]", "float[3]", "float[?,?]", "double[?]"])
def test_a_false_annotation_of_b_is_an_obstacle(stated):
    text = "g (float[N] x) => (float[?] y) <int64[1] s = {1}, int64[1] e = {MAX}, %s a> { a = Slice(x, s, e)  y = Neg(a) }"
    assert "annotates a" in prove(parse(text % "float[?]"), parse(text % stated)).obstacles[0]


def test_mismatches_are_the_changed_nodes_alone():
    text = (
        "a = {}(x)  b = MatMul(a, full)  d = Relu(b)  e = MatMul(d, turned)  f = {}(e)  y = Tanh(f)"
    )
    a, b = (model(text.format(*ops), "float[N,2] x") for ops in (("Neg", "Exp"), ("Abs", "Sin")))
    found = prove(a, b).mismatches
    assert [[node.op_type for node in (*m.a.nodes, *m.b.nodes)] for m in found] == [
        ["Neg", "Abs"],
        ["Exp", "Sin"],
    ]


@pytest.mark.parametrize("perm", [(0, 2, 1), (1, 0, 2), (2, 0, 1), (2, 1, 0)])
def test_a_streamed_transpose_is_numpys(perm):
    array = np.arange(5 * 300 * 101, dtype=np.float32).reshape(5, 300, 101)
    streamed = Contents.of(ir.Tensor(array)).transposed(perm)
    assert np.array_equal(streamed.array(), array.transpose(perm))


def mutate(graph, rng):
    """Change one constant, attribute, operand or op, without a thought for what that does."""
    node = rng.choice(list(graph.all_nodes()))
    inputs = [index for index, value in enumerate(node.inputs) if value is not None]
    numbers = [a for a in node.attributes.values() if a.type is ir.AttributeType.INT]
    kind = rng.choice(["constant", "constant", "attribute", "operand", "bypass", "op"])
    if kind == "attribute" and numbers:
        attr = rng.choice(numbers)
        node.attributes.add(ir.AttrInt64(attr.name, attr.value + rng.choice([-1, 1])))
    elif kind == "operand" and inputs:
        earlier = [v for n in node.graph for v in n.outputs][: list(node.graph).index(node)]
        node.replace_input_with(rng.choice(inputs), rng.choice([*earlier, *graph.inputs]))
    elif kind == "bypass" and node.inputs and node.inputs[0] is not None:
        for user, index in node.outputs[0].uses():
            user.replace_input_with(index, node.inputs[0])
    elif kind == "op" and node.op_type in ("Add", "Sub", "Mul", "Div", "Min", "Max", "Mod"):
        node.op_type = rng.choice(["Add", "Sub", "Mul", "Div", "Min", "Max"])
    elif inputs:
        index = rng.choice(inputs)
        tensor = ir.convenience.get_const_tensor(node.inputs[index])
        if tensor is not None and tensor.size and tensor.dtype == ir.DataType.INT64:
            array = tensor.numpy().copy()
            array.flat[rng.randrange(array.size)] = rng.choice(
                [-2, -1, 0, 1, 2, 3, 2**31 - 1, 2**63 - 1, -(2**63)]
            )
            constant = ir.node(
                "Constant", [], {"value": ir.Tensor(array)}, outputs=[ir.Value(name="mutated")]
            )
            node.prepend(constant)
            node.replace_input_with(index, constant.outputs[0])


def results(model, rng):
    """What the model gives on feeds of many sizes, where it runs."""
    running, found = session(model), []
    for _ in range(24):
        a, b, c = (rng.choice([0, 1, 1, 2, 3, 4, 7]) for _ in range(3))
        literals = {"k": {"v": [rng.randint(-2, 4)]}, "flag": {"v": rng.random() < 0.5}}
        feed = make_feed(model, {"x": [a, b], "z": [c], "w": [a, 3], **literals})
        try:
            found.append((feed, running.run(None, feed)))
        except Exception:  # these sizes do not fit the graph
            continue
    return found


def test_no_mutant_that_differs_is_proven(caplog):
    caplog.set_level(logging.ERROR)
    proven = refused = 0
    for seed in range(SEEDS):
        rng, original = random.Random(seed), ir.from_onnx_text(random_graph(seed))
        try:
            expected = results(original, rng)
        except Exception:  # the generator does not track sizes, so some graphs do not load
            continue
        rewritten = inlined(pf.pipeline()(ir.from_onnx_text(random_graph(seed))).model)
        original = inlined(original)
        for number in range(8 if expected else 0):
            mutant = (rewritten if number % 2 else original).clone()
            mutate(mutant.graph, rng)
            if not prove(original, mutant).proven:
                refused += 1
                continue
            proven += 1
            try:
                running = session(mutant)
            except Exception as error:
                raise AssertionError(f"seed {seed}:\n{ir.to_onnx_text(mutant)}") from error
            for feed, wanted in expected:
                assert same_bits(wanted, running.run(None, feed)), (
                    f"seed {seed}:\n{ir.to_onnx_text(mutant)}"
                )
    assert proven > SEEDS and refused > SEEDS


@pytest.mark.parametrize(
    "node",
    [
        "a = Flatten<axis=5>(x)",
        "d = Concat<axis=0>(zero, zero)  a = Unsqueeze(x, d)",
        'd = Concat<axis=0>(zero, zero)  a = Pad<mode="other">(i, d)',
        "d = Concat<axis=0>(zero, zero)  a = Pad(i, d, d)",
        "a = Identity(nowhere)",
        "a = If(o) <then_branch = p () => (float[] u) { u = Identity(x) },"
        " else_branch = q () => (float[] v) { v = Identity(x) }>",
        "a = If(c) <then_branch = p () => (float[] u) { u = Identity(x) },"
        " else_branch = q () => (int64[] v) { v = Shape(x) }>",
    ],
)
def test_an_invalid_node_in_b_is_not_proven(node):
    assert not prove(model("y = Neg(x)"), model(f"{node}  y = Neg(x)")).proven


@pytest.mark.parametrize("path", sorted(UNRUNNABLE.glob("*_B.onnxtxt")), ids=lambda p: p.stem)
def test_a_rewrite_that_cannot_run_is_not_proven(path):
    a, (feed,) = load_case(path.with_stem(path.stem.removesuffix("_B")))
    b, _ = load_case(path)
    run(a, feed)
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run(b, feed)
    assert prove(a, b).unproven_nodes


@pytest.mark.parametrize(
    "text",
    [
        "g (optional(float[%s]) x) => (float[?] y) { y = OptionalGetElement(x) }",
        "g (seq(float[%s]) x, int64 i) => (int64[1] y) { a = SequenceAt(x, i)  y = Shape(a) }",
        """g (float[N] x, int64 i) => (int64[1] y) <seq(float[%s]) s>
            { s = SequenceConstruct(x)  a = SequenceAt(s, i)  y = Shape(a) }""",
    ],
)
def test_a_shape_inside_a_container_must_be_true(text):
    assert prove(parse(text % "N"), parse(text % "N")).proven
    assert not prove(parse(text % "N"), parse(text % 2)).proven


def test_b_may_not_measure_a_value_whose_annotation_is_false_in_both():
    text = """g (float[N] x) => (float[?] u, int64[1] y) <float[5] t>
        { t = Neg(x)  u = Abs(t)  y = Shape(%s) }"""
    assert prove(parse(text % "x"), parse(text % "x")).proven
    assert not prove(parse(text % "x"), parse(text % "t")).proven


def test_the_body_of_a_function_that_a_kernel_replaces_proves_nothing():
    a = parse("""<ir_version: 10, opset_import: ["": 18, "com.microsoft": 1]>
        g (float[N] x) => (float[N] y) { y = com.microsoft.Gelu(x) }
        <domain: "com.microsoft", opset_import: ["": 18]> Gelu (a) => (b) { b = Relu(a) }""")
    b = parse("g (float[N] x) => (float[N] y) { y = Relu(x) }")
    assert not pf.verify(a, b, prove_only=True).proven
