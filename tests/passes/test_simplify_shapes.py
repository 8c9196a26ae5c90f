import pytest

import onnx_preflight as pf
from onnx_preflight import SimplifyShapesPass
from support import ROOT, op_types, rewritten

CONSTANTS = """<int64 i0 = {0}, int64 i1 = {1}, int64[1] z = {0}, int64[1] one = {1}, int64[1] m = {-1},
    int64[1] four = {4}, int64[2] halves = {2, 2}, int64[6] none = {0,0,0,0,0,0}>"""


def simplified(outputs, body, rewrite=None):
    text = f"g (float[B,T,4] x) => ({outputs}) {CONSTANTS} {{ {body} }}"
    return rewritten(rewrite or SimplifyShapesPass(), text, sizes=[0, 1, 2, 3])


def target(model):
    (node,) = [node for node in model.graph if node.op_type in ("Reshape", "Expand")]
    return pf.analyze(model)[node.inputs[1]].constant


def test_a_size_is_read_once_and_from_the_input():
    after = simplified(
        "int64 n, float[B,T,4] b",
        "a = Neg(x) b = Abs(a) sa = Shape(a) sb = Shape(b) p = Gather(sa, i1) q = Gather(sb, i1) n = Mul(p, q)",
    )
    (shape,) = [node for node in after.graph if node.op_type == "Shape"]
    assert shape.inputs[0].name == "x" and op_types(after).count("Gather") == 1


@pytest.mark.parametrize(
    ("parts", "rank", "expected"),
    [
        ("b, t, halves", 4, (0, 0, 2, 2)),
        ("bt, four", 2, (-1, 4)),
        ("b, t4", 2, None),  # [0, -1] fails when B is 0
        ("t, b, four", 3, None),
    ],
)
def test_reshape_targets(parts, rank, expected):
    after = simplified(
        f"float[{','.join('?' * rank)}] y",
        f"""s = Shape(x) b = Gather(s, z) t = Gather(s, one) bt = Mul(b, t) t4 = Mul(t, four)
        to = Concat<axis=0>({parts}) y = Reshape<allowzero=1>(x, to)""",
    )
    assert target(after) == expected


@pytest.mark.parametrize(
    "body",
    [
        "s = Shape(x) t = Reshape(x, s)",
        "s = Shape(x) t = Expand(x, s)",
        "t = Cast<to=1>(x)",
        "t = Pad(x, none)",
        "s = Shape<end=1>(x) t = Slice(x, z, s)",
        "s = Shape(x) c = Equal(s, m) w = Where(c, one, s) t = Expand(x, w)",
    ],
)
def test_what_does_nothing_goes(body):
    assert op_types(simplified("float[B,T,4] y", f"{body} y = Neg(t)")) == ["Neg"]


def test_masks_are_shared_between_layers():
    def layer(n, source):
        return f"""s{n} = Shape({source}) t{n} = Gather(s{n}, i1) r{n} = Range(i0, t{n}, i1)
            u{n} = Unsqueeze(r{n}, one) f{n} = Cast<to=1>(u{n}) h{n} = Add({source}, f{n}) """

    after = simplified("float[B,T,4] h2", layer(1, "x") + layer(2, "h1"))
    assert op_types(after) == ["Shape", "Gather", "Range", "Unsqueeze", "Cast", "Add", "Add"]


def test_random_nodes_and_signed_zeros_are_not_shared():
    after = simplified(
        "float[B,T,4] y, float[B,T,4] w",
        """s = Shape(x) p = ConstantOfShape<value=float[1] {0.0}>(s) q = ConstantOfShape<value=float[1] {-0.0}>(s)
        a = RandomUniformLike<seed=1.0>(p) b = RandomUniformLike<seed=1.0>(p) y = Add(a, b) w = Div(x, q)""",
    )
    assert (
        op_types(after).count("RandomUniformLike") == op_types(after).count("ConstantOfShape") == 2
    )


def test_a_tensor_is_not_computed_for_its_shape_alone():
    after = simplified("int64[3] s", "t = Transpose(x) e = Exp(t) s = Shape(e)")
    assert not {"Exp", "Transpose"} & set(op_types(after))


def test_a_shape_keeps_its_place():
    """ONNX Runtime runs the later of two operands first, so an earlier Shape would hold `t` longer."""
    after = simplified(
        "int64[3] s, float y",
        "t = Concat<axis=1>(x, x) a = Exp(t) b = Neg(a) y = ReduceSum<keepdims=0>(b) s = Shape(t)",
    )
    assert op_types(after) == ["Concat", "Exp", "Neg", "ReduceSum", "Shape"]


def encoder():
    return pf.load(ROOT / "models" / "streaming_encoder.onnxtxt")


def test_pinned_dims_leave_no_shape_work():
    feeds = [{"chunk": [1, 4, 16], "cache": [1, 8, 16]}]
    after = rewritten(pf.pipeline(dims={"B": 1, "chunk:1": 4}), encoder(), feeds=feeds)
    assert not {"Shape", "Gather", "Range", "Cast"} & set(op_types(after))
    assert all(
        value.shape.is_static() for node in after.graph for value in (*node.inputs, *node.outputs)
    )


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        (["Q=1"], "no dim Q; its dims are N44, N48"),
        (["N44=441", "audio_44k:0=882"], "conflict"),
        (["N44=16000", "N48=16000"], "cannot run at N44=16000, N48=16000: at stack, 5,440"),
    ],
)
def test_a_bad_pin_is_refused_and_changes_nothing(dims, message):
    model = pf.load(ROOT / "models" / "mixed_rate_batch.onnxtxt")
    with pytest.raises(pf.InputError, match=message):
        pf.PinDimsPass(dims)(model)
    assert model.graph.inputs[0].shape[0] == "N44"


def test_a_range_changes_nothing():
    assert not pf.PinDimsPass(["T=4..4"])(encoder()).modified


def test_a_constant_does_not_give_way_to_a_computed_size():
    after = rewritten(
        pf.SimplifyShapesPass(),
        """g (float[1,N] x) => (int64[1] rows, float[?,?] y) <int64[1] z = {0}> {
        rows = Shape<end=1>(x)  one = Constant<value=int64[1] {1}>()  y = Slice(x, z, one, one) }""",
    )
    assert after.graph[-1].inputs[2].producer().op_type == "Constant"
