"""The passes that mend hazards are exact and provable. targets/ shows that they do mend them."""

import itertools

import onnx_ir as ir
import pytest

import onnx_preflight as pf
from onnx_preflight.proof import prove
from support import CASES, load_case, op_types, parse, rewritten, static_check

SIZES = [0, 1, 2, 3, 4, 5, 8]


def graph(body, constants="", x="float[2,N]", opset=18):
    listed = [
        f"int64[{len(v)}] {k} = {{{', '.join(map(str, v))}}}" for k, v in dict(constants).items()
    ]
    return parse(f"g ({x} x) => (float[] y) <{', '.join(listed)}> {{ {body} }}", opset=opset)


def slicing(start, end, step, axes=(1,), **header):
    constants = {"s": start, "e": end, "a": axes, "k": step}
    return graph("y = Slice(x, s, e, a, k)", constants, **header)


def padding(pads, mode="constant", **header):
    return graph(f'y = Pad<mode="{mode}">(x, p)', {"p": pads}, **header)


def mended(model, sizes=SIZES, target="tract", **options):
    original = model.clone()
    after = rewritten(pf.pipeline(target=target, **options), model, sizes=sizes)
    assert prove(original, after).proven
    return after


@pytest.mark.parametrize("step", [2, 3, -1, -2])
def test_a_stepped_slice_becomes_a_gather(step):
    for start, end in itertools.product([0, 3, -1, -3], ["MAX" if step > 0 else "MIN", 4, -2]):
        assert "Slice" not in op_types(mended(slicing([start], [end], [step]))), (start, end)


@pytest.mark.parametrize("opset", [11, 18])
def test_other_axes_stay_sliced(opset):
    model = slicing(
        [1, -1, 0], [3, "MIN", "MAX"], [1, -1, 2], (0, 1, 2), x="float[4,N,5]", opset=opset
    )
    assert op_types(mended(model)).count("Slice") == 1


def test_a_reversal_that_ends_at_a_computed_bound():
    body = "n = Shape<start=1>(x)  e = Sub(m, n)  y = Slice(x, s, e, a, m)"
    after = mended(graph(body, {"m": [-1], "s": [3], "a": [1]}), target="openvino")
    assert op_types(after)[-1] == "Gather"


def test_an_ambiguous_reversal_is_left():
    assert op_types(mended(slicing([-1], ["MAX"], [-1]), sizes=[3])) == ["Slice"]


@pytest.mark.parametrize("pads", [[0, 1, 0, -1], [0, -1, 0, 0], [1, -3, 0, 5], [0, -1, 0, -2]])
def test_a_cropping_pad_becomes_a_slice(pads):
    assert op_types(mended(padding(pads)))[-1] == "Slice"


@pytest.mark.parametrize("mode", ["edge", "reflect"])
def test_a_pad_that_repeats_elements_needs_enough_of_them(mode):
    assert op_types(mended(padding([0, 2, 0, -1], mode, x="float[N,4]"), [1, 2])) == [
        "Pad",
        "Slice",
    ]
    assert op_types(mended(padding([0, 2, 0, -3], mode), [8])) == ["Pad"]


@pytest.mark.parametrize("opset", [7, 9, 10])
@pytest.mark.parametrize("pads", ["0, 2, 0, -1", "0, -2, 0, 1", "0, -1, 0, -1"])
def test_a_pad_whose_amounts_are_an_attribute(opset, pads):
    model = graph(f"y = Pad<pads=[{pads}], value=1.5>(x)", opset=opset)
    assert op_types(mended(model, target="mnn"))[-1] == "Slice"


def test_the_proof_reads_the_value_of_an_old_pad():
    a = graph("y = Pad<pads=[0, 2, 0, -1], value=1.5>(x)", opset=9)
    sliced = "y = Slice<starts=[0], ends=[-1], axes=[1]>(p)"
    for value in (1.5, 0.0):
        b = graph(f"p = Pad<pads=[0, 2, 0, 0], value={value}>(x)  {sliced}", opset=9)
        assert prove(a, b).proven == (value == 1.5)


def test_a_slice_is_left_where_the_opset_has_no_range():
    assert op_types(mended(slicing([-1], ["MIN"], [-1], opset=10))) == ["Slice"]
    assert op_types(mended(slicing([-1], ["MIN"], [-1], x="float[N,4]", opset=10), target="webgpu")) == ["Gather"]  # fmt: skip
    for x in ("float[2,N]", "float[N,2]"):
        model = graph("y = Slice<starts=[0, -3], ends=[1, 9], axes=[0, 1]>(x)", x=x, opset=9)
        assert op_types(mended(model, target="mnn")) == ["Slice"]


def test_a_hazard_that_nothing_reads_is_only_a_warning():
    report = static_check(graph("unread = Bernoulli(x)  y = Neg(x)"), target="tract")
    assert report.ok and "no Bernoulli" in report.warnings[0].message


def test_a_pad_to_a_fixed_length():
    body = "n = Shape<start=1>(x)  d = Sub(six, n)  p = Mul(d, last)  y = Pad(x, p)"
    assert op_types(mended(graph(body, {"six": [6], "last": [0, 0, 0, 1]}))) == ["Pad", "Slice"]


@pytest.mark.parametrize("where", [[0, 1, 0, 1], [0, 0, 0, 1], [0, 1, 0, 0]])
def test_a_pad_that_crops_at_some_sizes(where):
    body = "n = Shape<start=1>(x)  d = Sub(n, three)  p = Mul(d, where)  y = Pad(x, p)"
    after = mended(graph(body, {"three": [3], "where": where}), target="mnn")
    assert op_types(after)[-1] == "Slice" and not pf.check(after, target="mnn").warnings


def test_pads_that_crop_more_than_there_is():
    for before, after in [(4, -3), (-3, 4), (-2, -2), (2, -4)]:
        mended(padding([0, before, 0, after]), target="mnn")


@pytest.mark.parametrize("target", ["tract", "mnn"])
def test_the_corpus_stays_exact(target):
    for path in CASES:
        model, feeds = load_case(path)
        rewritten(pf.pipeline(target=target), model, feeds=feeds)


def test_a_dim_of_a_wide_input_fits_in_int32():
    body = "n = Shape<end=1>(x)  y = Cast<to=6>(n)"
    for width, fits in [(2048, True), (512, False)]:
        facts = pf.analyze(parse(f"g (float[N,{width}] x) => (int32[1] y) {{ {body} }}"))
        assert (facts["y"].elements == facts["n"].elements) == fits


def test_input_dims_get_plain_names():
    after = mended(graph("y = Neg(x)", x="float[?,x_0,?]"), [2])
    assert after.graph.inputs[0].shape == ir.Shape(["x_0_", "x_0", "x_2"])


STFT = 'y = STFT({}, hop, "", n)'
CONSTANTS = """<int64[1] one = {1}, int64[1] two = {2}, int64[1] back = {-1}, int64[1] top = {MAX},
    int64[1] bottom = {MIN}, int64 z = {0}, int64 o = {1}, int64 m = {-1}, int64 hop = {2}, int64 n = {4},
    int64[4] shift = {0, 1, 0, -1}, int64[4] front = {0, 1, 0, 0}, int64[4] rear = {0, 0, 0, 1},
    int64[1] zero = {0}, int64[3] uneven = {0, 2, 3}, int64[3] column = {-1, 2, 1}, float half = {0.5},
    float whole = {1}, float[1,1,1] boxed = {0.5}>"""
REVERSED = "s = Shape(x)  d = Gather(s, o)  r = Range(z, d, o)  q = Mul(r, m)"
UNEQUAL = {
    "a reversal that starts one off": ("y = Slice(x, back, bottom, one, back)", f"{REVERSED}  i = Add(q, d)  y = Gather<axis=1>(x, i)"),
    "a reversal from 0": ("y = Slice(x, back, bottom, one, back)", f"{REVERSED}  y = Gather<axis=1>(x, q)"),
    "a stride on another axis": ("y = Slice(x, zero, top, one, two)", "s = Shape(x)  d = Gather(s, o)  r = Range(z, d, hop)  y = Gather(x, r)"),
    "uneven indices": ("y = Slice(x, zero, top, zero, two)", "y = Gather(x, uneven)"),
    "a shift the other way": ("y = Pad(x, shift)", "p = Pad(x, rear)  y = Slice(p, one, top, one)"),
    "the other end cropped": ("y = Pad(x, shift)", "p = Pad(x, front)  y = Slice(p, one, top, one)"),
    "another filling": ("y = Pad(x, shift)", "p = Pad(x, front, half)  y = Slice(p, zero, back, one)"),
    "another mode": ("y = Pad(x, shift)", 'p = Pad<mode="edge">(x, front)  y = Slice(p, zero, back, one)'),
    "a Pad that may fail": ("p = Pad(x, front)  y = Slice(p, zero, back, one)", "y = Pad(x, shift)"),
    "a number that gives the rank": ("y = Sub(boxed, x)", "y = Sub(half, x)"),
    "another number": ("u = Unsqueeze(x, two)  y = Sub(boxed, u)", "u = Unsqueeze(x, two)  y = Sub(whole, u)"),
    "a regrouped signal": (STFT.format("x"), "u = Reshape(x, column)  " + STFT.format("u")),
}  # fmt: skip


@pytest.mark.parametrize("name", UNEQUAL)
def test_the_proof_refuses(name):
    a, b = (
        parse(f"g (float[5,N] x) => (float[] y) {CONSTANTS} {{ {body} }}") for body in UNEQUAL[name]
    )
    assert not prove(a, b).proven


def test_a_boxed_number_becomes_a_scalar():
    model = parse(
        f"g (float[1,1,N] x) => (float[] y) {CONSTANTS} {{ c = Conv(x, boxed)  y = Sub(boxed, c) }}"
    )
    assert mended(model, target="mnn").graph[-1].inputs[0].shape.rank() == 0


def test_the_proof_sees_through_the_rank_of_a_signal():
    model = parse(
        f"g (float[B,N] x) => (float[] y) {CONSTANTS} {{ a = Neg(x) {STFT.format('a')} }}"
    )
    assert op_types(mended(model, [1, 4, 9])) == ["Neg", "Unsqueeze", "STFT"]
