"""The passes that mend hazards are exact and provable. targets/ shows that they do mend them."""

import itertools

import numpy as np
import onnx_ir as ir
import pytest

import onnx_preflight as pf
from onnx_preflight.proof import prove
from support import CASES, load_case, needs_new_runtime, op_types, parse, rewritten, static_check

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
@needs_new_runtime("leaves a Pad unwritten that crops a whole axis")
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
@needs_new_runtime("leaves a Pad unwritten that crops a whole axis")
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


@needs_new_runtime("leaves a Pad unwritten that crops a whole axis")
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


def names(count):
    return ", ".join(f"o{index}" for index in range(count))


@pytest.mark.parametrize(
    ("split", "x", "opset"),
    [
        ("Split<axis=1, num_outputs=9>(x)", "float[N,17]", 18),
        ("Split<axis=-1, num_outputs=9>(x)", "float[2,N]", 18),
        ("Split<axis=1>(x)", "float[2,N]", 11),
        ("Split<axis=1>(x, l)", "float[N,17]", 13),
        ("Split<axis=1>(x, m)", "float[2,N]", 18),
    ],
)
def test_a_wide_split_becomes_slices(split, x, opset):
    lengths = "s = Shape(x)  n = Gather(s, one)  r = Sub(n, eight)  m = Concat<axis=0>(ones, r)"
    constants = {"l": [1, 0, 2, 2, 2, 2, 2, 2, 4], "one": [1], "eight": [8], "ones": [1] * 8}
    body = f"{lengths}  {names(9)} = {split}  y = Concat<axis=1>(o8, o0, o3, o1)"
    ops = op_types(mended(graph(body, constants, x, opset), [0, 8, 9, 17, 18], "webgpu"))
    assert "Split" not in ops and "Slice" in ops


def test_a_split_on_a_negative_axis_states_its_lengths():
    model = graph(
        "a, b = Split<axis=-1, num_outputs=2>(x)  y = Concat<axis=1>(b, a)", x="float[N,5]"
    )
    split = mended(model, target="webgpu").graph[0]
    assert split.inputs[1].const_value.numpy().tolist() == [3, 2]


@pytest.mark.parametrize("count", [8, 15, 50])
def test_a_wide_concat_becomes_a_tree(count):
    chain = "  ".join(f"o{index + 1} = Add(o{index}, x)" for index in range(count - 1))
    after = mended(
        graph(f"o0 = Neg(x)  {chain}  y = Concat<axis=-1>({names(count)})"), target="webgpu"
    )
    assert max(len(node.inputs) for node in after.graph) == 7


@pytest.mark.parametrize(
    ("node", "opset"),
    [
        ("Slice<starts=[1, 1], ends=[3, 2], axes=[0, 1]>(t)", 9),
        ("Slice(t, s, e)", 11),
        ("Slice(t, s, n, a, k)", 18),
    ],
)
def test_after_a_transpose_each_axis_is_sliced_alone(node, opset):
    constants = {"s": [1, 1], "e": [3, 2], "a": [1, 0], "k": [1, 2]}
    model = graph(f"t = Transpose(x)  n = Shape(x)  y = {node}", constants, "float[M,N]", opset)
    assert op_types(mended(model, [0, 1, 2, 5], "webgpu")).count("Slice") == 2


@pytest.mark.parametrize("skip", [[], ["fold-constants"]])
@pytest.mark.parametrize(("channels", "bias"), [(6, ""), (129, ", b")])
def test_a_spare_filter_changes_no_bit(channels, bias, skip):
    model = graph(f"y = Conv<pads=[1, 1]>(x, w{bias})", x=f"float[2,{channels},N]", constants={"w": [0], "b": [0]})  # fmt: skip
    for name, shape in {"w": (8, channels, 3), "b": (8,)}.items():
        value, array = model.graph.initializers[name], np.random.default_rng(0).normal(size=shape)
        value.const_value = ir.tensor(array.astype(np.float32), name=name)
        value.dtype, value.shape = ir.DataType.FLOAT, ir.Shape(shape)
    after = mended(model, [1, 2, 7, 8, 9, 300], "webgpu", skip=skip)
    assert op_types(after)[-2:] == ["Conv", "Slice"] and static_check(after, target="webgpu").ok


@pytest.mark.parametrize(
    ("body", "x", "opset"),
    [
        ("y = ReduceSum<noop_with_empty_axes=1>(x, a)", "float[2,N]", 13),
        ('y = Pad(x, p, "", a)', "float[2,N]", 18),
        ("y = Softmax(x)", "float[N,3,1,1]", 11),
        ("y = Softmax(x)", "float[N,3,2]", 11),
        ("y = Softmax<axis=1>(x)", "float[2,N,3]", 11),
    ],
)
def test_a_plainer_spelling_ends_the_hazard(body, x, opset):
    model = graph(body, {"a": [-1], "p": [2, 1]}, x, opset)
    assert not static_check(model, target="webgpu", strict=True).ok
    assert static_check(mended(model, target="webgpu"), target="webgpu", strict=True).ok


@pytest.mark.parametrize("outputs", ["y, h, c", "y", '"", y'])
def test_an_lstm_gets_its_weights_late_and_all_outputs(outputs):
    model = parse(f"""g (float[T,1,1] x, float[1,1,1] s) => (float[] y) <float[1,4,1] w = {{0.1, -0.2, 0.3, 0.4}}>
        {{ {outputs} = LSTM<hidden_size=1>(x, w, w, "", "", s, s) }}""")
    after = mended(model, [1, 2, 5], "mnn")
    assert op_types(after)[-2:] == ["Gather", "LSTM"]
    assert static_check(after, target="mnn", strict=True).ok


def test_an_old_softmax_is_not_proven_equal_to_one_of_another_axis():
    a, b = (graph(f"y = Softmax<axis={axis}>(x)", x="float[N,3,2]", opset=11) for axis in (1, 2))
    assert not prove(a, b).proven
