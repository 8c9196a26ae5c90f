"""`--outputs` with parts and inner values. The right answer is NumPy's index of the original's."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnx_preflight as pf
from onnx_preflight.cli import main
from onnx_preflight.pieces import CUT_KEY, without_cuts
from support import ROOT, op_types, parse, run, same_bits, session

HEAD = """g (float[B,T,24] x, float[B,U,24] extra) => (float[B,T,40] y, float[B,T,24] mixed)
    <float[24,40] w = {%s}, float[24] gain = {%s}> {
    mixed = Softmax<axis=1>(x)
    sum = Add(mixed, extra)
    norm = LayerNormalization(sum, gain)
    [head] z = MatMul(norm, w)
    y = Tanh(z) }"""
RNG = np.random.default_rng(0)
HEAD %= tuple(", ".join(f"{x:.4f}" for x in RNG.normal(0, 0.2, n)) for n in (24 * 40, 24))
POINTWISE = """g (float[B,T,3] x) => (float[T,B,3] y)
    { a = Relu(x) b = Transpose<perm=[1,0,2]>(a) y = Mul(b, b) }"""


def specialized(text, outputs, **options):
    model = parse(text)
    with pf.collect_remarks() as remarks:
        pf.pipeline(outputs=outputs, **options)(model)
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    return model, " ".join(each.message for each in remarks if each.pass_name == "hoist-slices")


def assert_is_part(text, model, index, shapes):
    whole, part = session(parse(text)), session(model)
    for each in shapes:
        feed = {name: RNG.normal(size=shape).astype("f") for name, shape in each.items()}
        expected = eval(f"y[{index}]", {"y": whole.run(["y"], feed)[0]})
        assert same_bits(part.run(["y"], feed), [np.asarray(expected)]), each


def is_proven(text, model, outputs):
    return pf.verify(parse(text), model, outputs=outputs, prove_only=True).proven


@pytest.mark.parametrize(
    ("index", "passed"),
    [
        (":, -1:", "4 nodes compute only [-"),
        (":, -4:-1", "4 nodes compute only [-4:]"),
        (":, :1", "4 nodes compute only [:"),
        (":, 2:5:2", "4 nodes compute only [:5]"),
        (":, 3:", "1 node computes only [3:]"),
        ("..., -1:, 5:9", "4 nodes"),
    ],
)
def test_a_part_has_the_originals_bits_at_every_size(index, passed):
    model, said = specialized(HEAD, f"y[{index}],mixed")
    assert passed in said and is_proven(HEAD, model, [f"y[{index}]", "mixed"])
    lengths = [(t, t) for t in (0, 1, 2, 3, 4, 6, 50)] + [(7, 1), (1, 7), (0, 1)]
    shapes = [{"x": (b, t, 24), "extra": (b, u, 24)} for b in (1, 2) for t, u in lengths]
    assert_is_part(HEAD, model, index, shapes)


@pytest.mark.parametrize("index", ["1:", "::2", "-2:1", ":, 1:-1, 0", "..., -1"])
@pytest.mark.parametrize("dims", [None, {"B": 4, "T": 5}])
def test_the_slice_itself_moves_where_no_kernel_rounds(index, dims):
    if dims and index == "-2:1":
        index = "-2:4"
    model, _ = specialized(POINTWISE, [f"y[{index}]"], dims=dims)
    assert op_types(model).index("Slice") < op_types(model).index("Relu")
    sizes = [(4, 5)] if dims else [(b, t) for b in (0, 1, 4) for t in (0, 1, 2, 5)]
    assert_is_part(POINTWISE, model, index, [{"x": (b, t, 3)} for b, t in sizes])
    assert pf.verify(parse(POINTWISE), model, dims=dims, prove_only=True).proven


@pytest.mark.parametrize(
    ("body", "why"),
    [
        ("y = Softmax<axis=0>(x)", "may need the whole axis"),
        ("h = Cast<to=10>(x) s = Softmax<axis=0>(h) y = Cast<to=1>(s)", "float16 is rounded"),
        ("e = Softmax<axis=0>(x) m = ReduceMax(e) y = Sub(e, m)", "also needed whole"),
    ],
)
def test_it_says_where_it_stops(body, why):
    text = f"g (float[N,4] x) => (float[N,4] y) {{ {body} }}"
    model, said = specialized(text, ["y[-1:]"])
    assert why in said
    assert_is_part(text, model, "-1:", [{"x": (n, 4)} for n in (1, 2, 9)])


@pytest.mark.parametrize("opset", [8, 10, 13])
def test_old_opsets(opset):
    text = f'<ir_version: 3, opset_import: ["": {opset}]>\n{POINTWISE}'
    assert_is_part(text, specialized(text, ["y[-1]"])[0], "-1", [{"x": (2, 5, 3)}])


def test_a_part_that_is_a_constant():
    text = "g (float[N,4] x) => (int64[2] y) { y = Shape(x) }"
    assert_is_part(text, specialized(text, ["y[1:]"])[0], "1:", [{"x": (3, 4)}])


def test_a_cut_in_the_wrong_place_is_not_proven():
    right, _ = specialized(HEAD, ["y[:, -1:]", "mixed"])

    def tampered(edit):
        model = right.clone()
        cut = next(node for node in model.graph if CUT_KEY in node.metadata_props)
        edit(model, cut)
        return model

    def before_the_softmax(model, cut):
        softmax = ir.node("Softmax", cut.outputs, {"axis": 1})
        cut.outputs[0].replace_all_uses_with(softmax.outputs[0])
        softmax.replace_input_with(0, cut.outputs[0])
        cut.replace_input_with(0, model.graph.inputs[0])
        cut.append(softmax)

    def other_start(model, cut):
        start = ir.node("Constant", [], {"value_ints": [-3]})
        cut.prepend(start)
        cut.replace_input_with(1, start.outputs[0])

    def left_out(model, cut):
        cut.outputs[0].replace_all_uses_with(cut.inputs[0])

    assert without_cuts(tampered(lambda *_: None)) is not None
    for edit in (before_the_softmax, other_start, left_out):
        assert without_cuts(tampered(edit)) is None


def test_files_with_a_part_and_an_inner_value(tmp_path):
    a, b = str(tmp_path / "a.onnx"), str(tmp_path / "b.onnx")
    pf.save(parse(HEAD), a)
    flags = ["--outputs", "z[:, :4, 3],sum"]
    assert main(["rewrite", a, "-o", b, "--strip", *flags]) == 0
    feed = {name: RNG.normal(size=(2, 5, 24)).astype("f") for name in ("x", "extra")}
    z, total = run(b, feed)
    assert same_bits([total], [run(a, feed)[1] + feed["extra"]]) and z.shape == (2, 4)
    assert np.tanh(z) == pytest.approx(run(a, feed)[0][:, :4, 3], abs=1e-6)
    assert pf.verify(a, b, outputs=flags[1], prove_only=True).proven
    assert pf.verify(a, a, outputs=flags[1], prove_only=True).proven
    assert pf.verify(a, b, outputs="z[:, :4, 2],sum").verdict == "different"


def test_post_processing_is_cut_off(tmp_path):
    source = ROOT / "tests" / "graphs" / "outputs" / "cut_at_inner_value.onnxtxt"
    report = pf.rewrite(source, tmp_path / "cut.onnx", outputs=["px"])
    model, feed = pf.load(tmp_path / "cut.onnx"), {"box": RNG.normal(size=(1, 4, 3)).astype("f")}
    assert report.verification.proven and op_types(model) == ["Sigmoid", "Mul"]
    assert str(model.graph.outputs[0].shape) == "[1,4,N]"
    assert same_bits(run(model, feed), run(pf.load(source), feed))


def test_only_the_part_is_compared():
    a = parse("g (float[N,2] x) => (float[N,2] y) { y = Identity(x) }")
    b = parse("g (float[N,2] x) => (float[N,2] y) <float[2] k = {1, 2}> { y = Mul(x, k) }")
    assert pf.verify(a, b, outputs=["y[:, 0]"]).first_difference is None
    assert pf.verify(a, b, outputs=["y[:, 1]"]).verdict == "different"


def test_an_inner_value_of_b_does_not_stand_for_a_lost_output():
    a = parse("g (float[N] x) => (float[N] y) { y = Relu(x) }")
    b = parse("g (float[N] x) => (float[N] z) { y = Relu(x) z = Neg(y) }")
    assert "B has no output y" in str(pf.verify(a, b, outputs=["y"]))


def test_a_folder_is_cut_twice_in_the_same_place(tmp_path):
    (source := tmp_path / "in").mkdir()
    pf.save(parse(POINTWISE), source / "one.onnx")
    for _ in range(2):
        assert main(["rewrite", str(source), "-o", str(tmp_path / "out"), "--outputs", "a[0]"]) == 0
    assert [value.name for value in pf.load(tmp_path / "out" / "one.onnx").graph.outputs] == ["a"]


def test_a_name_with_brackets_is_a_name():
    text = 'g (float[N] x) => (float[N] y, float[N] "y[0]") { y = Relu(x) "y[0]" = Neg(x) }'
    assert op_types(specialized(text, ["y[0]"])[0]) == ["Neg"]


@pytest.mark.parametrize(
    ("outputs", "words"),
    [
        ("y[::-1]", "positive step"),
        ("y[a]", "cannot read"),
        ("y[..., 1, ...]", "cannot read"),
        ("y[1:2:3:4]", "cannot read"),
        ("y[:, :, :, :]", "its rank is 3"),
        ("y[..., 40]", "40 elements, and none"),
        ("y[0],y[1]", "y twice"),
        ("head", "is a node; name its result, z"),
        ("nrom[0]", "no output nrom; choose from y, mixed, or an inner value such as norm"),
    ],
)
def test_a_bad_entry_is_explained(outputs, words):
    with pytest.raises(pf.InputError, match=words):
        specialized(HEAD, outputs)
