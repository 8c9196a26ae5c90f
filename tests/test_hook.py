import contextlib
import copy

import numpy as np
import onnx
import onnx_ir as ir
import onnxscript.optimizer
import pytest

import onnx_preflight as pf
from onnx_preflight.onnxscript_hook import optimize
from random_graphs import random_graph
from support import (
    CASES,
    ROOT,
    feeds_at,
    load_case,
    make_feed,
    needs_new_runtime,
    op_types,
    parse,
    run,
    same_bits,
    session,
)
from test_exact import original_session


def case(name):
    return load_case(ROOT / "tests" / "cases" / f"{name}.onnxtxt")


@pytest.mark.parametrize("path", CASES, ids=lambda p: p.stem)
def test_corpus(path):
    model, feeds = load_case(path)
    expected = [run(model, feed) for feed in feeds]
    assert optimize(model) is model
    assert same_bits(expected, [run(model, feed) for feed in feeds])
    onnx.checker.check_model(ir.to_proto(model))


EXACT = sorted((ROOT / "tests" / "graphs" / "exact").glob("*.onnxtxt"))


@needs_new_runtime("lacks some of these ops, and shapes empty results otherwise")
@pytest.mark.parametrize(
    "path", [p for p in EXACT if not p.stem.startswith("fp16")], ids=lambda p: p.stem
)
def test_graphs_that_tempt_a_wrong_rewrite(path):
    model, feeds = load_case(path)
    expected = [original_session(path).run(None, feed) for feed in feeds]
    optimize(model)
    assert same_bits(expected, [run(model, feed) for feed in feeds])


@pytest.mark.parametrize(
    "path", [p for p in EXACT if p.stem.startswith("fp16")], ids=lambda p: p.stem
)
def test_fp16_keeps_its_bits_when_every_op_rounds(path):
    """On the CPU the runtime skips some roundings, by the graph's form. `verify` skips none."""
    model, _ = load_case(path)
    assert pf.verify(path, optimize(model), exact=True).verdict == "identical"


@needs_new_runtime("loads a poisoned annotation")
def test_the_example_breaks_onnxscript_alone():
    proto = ir.to_proto(pf.load(ROOT / "models" / "sentinel_overflow.onnxtxt"))
    feed = {"x": np.ones((5, 8), "f"), "cache": np.ones((6, 8), "f")}
    with pytest.raises(Exception, match=r"(?i)overflow"):
        run(onnxscript.optimizer.optimize(copy.deepcopy(proto)), feed)
    after = optimize(proto, 1, inline=False, input_size_limit=16, verify=True)
    assert isinstance(after, onnx.ModelProto) and run(after, feed)[1].tolist() == [9]


def test_before_weights_are_attached():
    model = parse(
        """g (float[N,2] x) => (float[?,2] y) <float16[2] w = {15360, 14336}, int64[1] s = {1}, int64[1] e = {MAX}>
        { t = Slice(x, s, e)  f = Cast<to=1>(w)  y = Mul(t, f) }"""
    )
    feed, weight = {"x": np.ones((3, 2), "f")}, model.graph.initializers["w"]
    expected, data, weight.const_value = run(model, feed), weight.const_value, None
    optimize(model).graph.initializers["w"].const_value = data
    assert same_bits(expected, run(model, feed))


def agrees(optimizer, proto, feeds):
    """Whether an optimizer's result loads and gives the original's bits."""
    original = session(proto)
    expected = [original.run(None, feed) for feed in feeds]
    try:
        changed = session(optimizer(copy.deepcopy(proto)))
        return same_bits(expected, [changed.run(None, feed) for feed in feeds])
    except Exception:
        return False


RESHAPE = "s = Shape(x) n = Slice(s, zero, one) t = Concat<axis=0>(n, {}) y = Reshape({}, t)"
HALVES = "a = Slice(x, zero, two, one) b = Slice(x, two, end, one) y = Concat<axis=1>(b, a)"
# Wrong rules, which a shape or a constant that our passes find can set off.
EXPOSED = {
    "reshape": (13, 4, RESHAPE.format("two, two", "x")),
    "empty reshape": (13, 4, "e = Slice(x, one, one, one) " + RESHAPE.format("zero", "e")),
    "halves": (17, 4, HALVES),
    "odd halves": (18, 5, HALVES),
    "empty misfit": (18, 0, "e = Slice(x, one, end) y = Concat<axis=1>(e, x)"),
}
# `n` is [4], but only to our folding. `a` is `x`, but only once its sentinel is gone.
FOUR, WHOLE = "s = Shape(x) n = Slice(s, one, end)", "a = Slice(x, zero, end, one)"
EXPOSED |= {
    "clip": (18, 4, FOUR + " k = Div(n, n) t = Concat<axis=0>(k, k, k) c = ConstantOfShape(t) m = Min(x, c) y = Max(m, c)"),
    "old softmax": (12, 4, "t = Concat<axis=0>(one, two, two) c = Expand(two, t) f = Cast<to=1>(c) y = Softmax(f)"),
    "adding scatter": (18, 4, 'u = ReduceSum(x) i = Unsqueeze(zero, one) y = ScatterND<reduction="add">(u, i, u)'),
    "old split": (17, 4, WHOLE + " k = Squeeze(two) i = Squeeze(one) q = SplitToSequence<axis=1>(a, k) y = SequenceAt(q, i)"),
}  # fmt: skip


@pytest.mark.parametrize("name", EXPOSED)
def test_rules_that_our_passes_expose(name):
    opset, width, body = EXPOSED[name]
    model = parse(
        f"""g (float[N,{width}] x) => (float[] y)
        <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] two = {{2}}, int64[1] end = {{MAX}}>
        {{ {body} }}""",
        opset=opset,
    )
    assert agrees(optimize, ir.to_proto(model), list(feeds_at(model, [1, 3])))


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs(seed):
    model = ir.from_onnx_text(random_graph(seed))
    proto, feeds = ir.to_proto(model), []
    for size in (0, 1, 3):
        shapes = {"x": [size, 3], "z": [3], "w": [size, 3]}
        feed = make_feed(model, {**shapes, "k": {"v": [2]}, "flag": {"v": size == 1}})
        with contextlib.suppress(Exception):  # the generator does not track sizes
            run(proto, feed)
            feeds.append(feed)
    assert not feeds or agrees(optimize, proto, feeds)


@pytest.mark.parametrize("dim", ["?", '"?"', "-1"])
def test_axes_that_only_look_alike_stay_apart(dim):
    model = parse(
        f"""g (float[{dim}] x, float[{dim}] z) => (float[rows] y) <float[{dim}] a, float[{dim}] b>
        {{ a = Neg(x) b = Neg(z) s = Shape(b) y = Expand(a, s) }}"""
    )
    before = ir.to_proto(model)
    after = optimize(before)
    assert agrees(optimize, before, [make_feed(model, {"x": [1], "z": [3]})])
    assert (after.graph.input, after.graph.output) == (before.graph.input, before.graph.output)


def test_a_shared_name_is_not_believed():
    model = parse(
        """g (float[seq] x, float[seq] z) => (float[seq] y) <int64[1] zero = {0}, int64[1] one = {1}>
        { s = Shape(z) y = Slice(x, zero, s, zero, one) }"""
    )
    before, feeds = ir.to_proto(model), [make_feed(model, {"x": [5], "z": [3]})]
    assert agrees(optimize, before, feeds)
    assert not agrees(onnxscript.optimizer.optimize, before, feeds)
    assert optimize(before).graph.input == before.graph.input


def test_axes_that_are_proven_equal_need_no_expand():
    model = parse("g (float[?] x) => (float[?] y) { a = Neg(x) s = Shape(x) y = Expand(a, s) }")
    assert op_types(optimize(model)) == ["Neg"]


def fail_midway(proto):
    def should_fold(node):
        raise ZeroDivisionError

    with pytest.raises(ir.passes.PassError):
        optimize(proto, should_fold=should_fold)


@pytest.mark.parametrize(
    "use",
    [
        optimize,
        lambda proto: optimize(proto, verify=True),
        fail_midway,
        pf.analyze,
        pf.check,
        lambda proto: pf.plan(proto, dims={"N": 2}),
        lambda proto: pf.verify(proto, proto),
    ],
)
def test_a_proto_argument_is_untouched(use):
    proto = ir.to_proto(
        parse(
            """g (float[N] x, bool c) => (float[N] y, float[5] v, float[5] u)
            <float[5] w = {2, 3, 4, 5, 6}> { v = Identity(w)  u = Neg(w)
            y = If(c) <then_branch = a () => (float[N] p) <float[1] k = {3}> { p = Mul(x, k) },
                       else_branch = b () => (float[N] q) <float[1] k = {4}> { q = Add(x, k) }> }"""
        )
    )
    before = proto.SerializeToString()
    use(proto)
    assert proto.SerializeToString() == before
