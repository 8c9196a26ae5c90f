"""The passes and the proof share the shape rules. With a wrong one, no wrong model is written."""

import onnx_ir as ir
import pytest

import onnx_preflight as pf
from common import same_bits
from onnx_preflight.analysis import Need, evaluate
from onnx_preflight.analysis.call import RULES
from onnx_preflight.analysis.symbolic import minimum
from onnx_preflight.runtime import FailureKind, RunError, Runtime
from onnx_preflight.sizes import RegionSizes
from support import make_feed, parse, run

CONSTANTS = """<int64[1] zero = {0}, int64[1] one = {1}, int64[1] crop = {48000},
    int64[1] rate = {16000}, int64[1] three = {3}, int64[1] top = {MAX}, int64[1] last = {-48000},
    int64[2] none = {0, 0}, int64[2] shift = {1, -1}, int64 z = {0}, int64 o = {1}>"""
MEASURED = "n = Shape(c)  f = Cast<to=1>(n)  y = Div(x, f)"


def keeps_its_shape(call):
    return call.result(call.shape(0))


def is_its_first_operand(call):
    return call.fact(0)


def crops_one_later(call):
    return call.result([minimum(call.shape(0)[0], 48001)])


def is_zero(call):
    return call.fact(0)._replace(elements=(0,))


def refuses_long_inputs(call):
    call.require(Need.AT_LEAST, 48000, call.shape(0)[0])
    return call.result(call.shape(0))


# The op, its wrong rule, and a graph on which the rule is right up to 48,000 samples.
CASES = {
    "a crop": ("Slice", keeps_its_shape, "c = Slice(x, zero, crop)  n = Shape(c)  y = Slice(x, zero, n)"),
    "a crop that is measured": ("Slice", keeps_its_shape, f"c = Slice(x, zero, crop)  {MEASURED}"),
    "a crop from the end": ("Slice", keeps_its_shape, f"c = Slice(x, last, top)  {MEASURED}"),
    "a computed crop": ("Slice", keeps_its_shape, f"e = Mul(rate, three)  c = Slice(x, zero, e)  {MEASURED}"),
    "a crop that is off by one": ("Slice", crops_one_later, "c = Slice(x, zero, crop)  e = Add(crop, one)  d = Slice(x, zero, e)  s = Shape(d)  n = Shape(c)  y = Slice(x, n, s)"),
    "a Min of sizes": ("Min", is_its_first_operand, "n = Shape(x)  e = Min(n, crop)  y = Slice(x, zero, e)"),
    "a remainder": ("Mod", is_its_first_operand, "n = Shape(x)  e = Mod(n, crop)  y = Slice(x, zero, e)"),
    "a count of chunks": ("Div", is_zero, "n = Shape(x)  s = Div(n, crop)  y = Slice(x, s, top)"),
    "a Pad that crops": ("Pad", keeps_its_shape, f"s = Shape(x)  d = Sub(crop, s)  m = Min(d, zero)  p = Concat<axis=0>(zero, m)  c = Pad(x, p)  {MEASURED}"),
    "a Pad that is said to fail": ("Pad", refuses_long_inputs, "p = Pad(x, shift)  c = Slice(x, zero, crop)  y = Concat<axis=0>(p, c)"),
    "a branch on a length": ("Greater", lambda call: pf.Fact(ir.DataType.BOOL, (1,), (0,)), "n = Shape(x)  c = Greater(n, crop)  y = If(c) <then_branch = p () => (float[] u) { u = Neg(x) }, else_branch = q () => (float[] v) { v = Abs(x) }>"),
}  # fmt: skip


def saved(tmp_path, body):
    ir.save(parse(f"g (float[N] x) => (float[?] y) {CONSTANTS} {{ {body} }}"), tmp_path / "a.onnx")
    return tmp_path / "a.onnx", tmp_path / "b.onnx"


def agree(a, b):
    feeds = (make_feed(ir.load(a), {"x": [size]}) for size in (5, 48000, 48001, 100_000))
    return all(same_bits(run(a, feed), run(b, feed)) for feed in feeds)


@pytest.mark.parametrize("name", CASES)
def test_a_wrong_rule_publishes_no_wrong_model(name, tmp_path, monkeypatch):
    op, rule, body = CASES[name]
    a, b = saved(tmp_path, body)
    monkeypatch.setitem(RULES, ("", op), rule)
    pf.rewrite(a, tmp_path / "unchecked.onnx", verify=False)
    assert not agree(a, tmp_path / "unchecked.onnx"), "the rule must mislead the passes"
    with pytest.raises(pf.VerificationError):
        pf.rewrite(a, b)
    assert not b.exists()


@pytest.mark.parametrize("name", ["a crop", "a Pad that is said to fail"])
def test_nor_does_it_when_spare_workers_run_the_regions(name, tmp_path, monkeypatch):
    monkeypatch.setattr("onnx_preflight.runtime.ahead._LEAST_BYTES", 0)
    test_a_wrong_rule_publishes_no_wrong_model(name, tmp_path, monkeypatch)


def test_nor_does_it_when_the_ends_of_the_ranges_stall(tmp_path, monkeypatch):
    op, rule, body = CASES["a Pad that is said to fail"]
    text = f"g (float[N] x, float[K] k, float[M] m) => (float[?] y) {CONSTANTS} {{ {body} }}"
    ir.save(parse(text), tmp_path / "a.onnx")
    monkeypatch.setitem(RULES, ("", op), rule)
    results = Runtime.results

    def stalling(runtime, feed, time_limit):
        if any(value.size == 9999 for value in feed.values()):
            raise RunError("it did not finish", FailureKind.TIME)
        return results(runtime, feed, time_limit)

    monkeypatch.setattr(Runtime, "results", stalling)
    with pytest.raises(pf.VerificationError):
        pf.rewrite(tmp_path / "a.onnx", tmp_path / "b.onnx", dims=["K=1..9999", "M=1..9999"])


@pytest.mark.parametrize("name", CASES)
def test_the_right_rule_is_not_contradicted(name, tmp_path):
    a, b = saved(tmp_path, CASES[name][2])
    assert pf.rewrite(a, b).verification.proven
    assert agree(a, b)


def test_only_a_search_that_ends_rules_out_the_sizes_of_a_contradiction():
    text = """g (float[N] x, float[M] m) => (float[?,?] a, float[?,?] b)
        <int64[2] s = {-1, 1031}, int64[2] t = {-1, 1033}> { a = Reshape(m, s) b = Reshape(m, t) }"""
    sizes = RegionSizes(pf.analyze(parse(text)))
    assert sizes.completed({"N": 7})["N"] == 7  # it never gets to M = 1031 * 1033
    sizes = RegionSizes(pf.analyze(parse(text.replace("1033", "1"))))
    assert sizes.completed({"M": 7}) is None


def test_a_rule_is_not_held_to_what_a_later_node_shows():
    """The size for -1 is too long to write down, and only the MatMul says that it is 4."""
    names = [f"x{index}" for index in range(40)]
    inputs = ", ".join(f"float[N{name}] {name}" for name in names)
    model = parse(f"""g ({inputs}, float[M] m, float[4,1] w) => (float[?,1] y)
        <int64[1] rest = {{-1}}> {{
        joined = Concat<axis=0>({", ".join(names)})  rows = Shape(m)
        target = Concat<axis=0>(rows, rest)  r = Reshape<allowzero=1>(joined, target)
        y = MatMul(r, w) }}""")
    facts, reshape = pf.analyze(model), model.graph[-2]
    found = facts.overlay().infer(reshape, [facts[x] for x in reshape.inputs], {"": 18})
    assert found.outputs[0].dims[1] == 4
    assert evaluate(found.stated[0].dims[1], {"M": 2} | {f"N{name}": 1 for name in names}) == 20
