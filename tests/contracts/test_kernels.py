"""What the analysis takes from ONNX Runtime's kernels and from onnx-ir, beyond the spec."""

import numpy as np
import onnx_ir as ir
import pytest

from onnx_preflight.targets.ort.elementwise import _APPROXIMATED, _ONE_ANSWER
from support import needs_new_runtime, parse, run, session

I32, I64 = 2**31 - 1, 2**63 - 1


def result(body, **feed):
    """`y`, with tuples standing for zeros of that shape. None if the run fails."""
    feed = {k: np.zeros(v, "f") if isinstance(v, tuple) else np.array(v) for k, v in feed.items()}
    inputs = ", ".join(
        f"{'float' if v.dtype.kind == 'f' else 'int64'}[] {k}" for k, v in feed.items()
    )
    model = parse(f"g ({inputs}) => (y) {{ y = {body} }}")
    try:
        return run(model, feed)[0]
    except Exception as error:
        assert "while running" in str(error)
        return None


@pytest.mark.parametrize(
    ("start", "end", "expected"),
    [
        (-1, I64, [3, 2, 1, 0]),
        (-1, I32, [3, 2, 1, 0]),
        (-1, I64 - 1, []),
        (-1, 4, []),
        (-1, -5, [3, 2, 1, 0]),
        (-10, -I64, [0]),
    ],
)
def test_backward_slices(start, end, expected):
    assert (
        result("Slice(x, s, e, a, p)", x=[0, 1, 2, 3], s=[start], e=[end], a=[0], p=[-1]).tolist()
        == expected
    )


@pytest.mark.parametrize(
    ("body", "feed", "shape"),
    [
        ("Slice(x, s, e)", {"x": (2**32, 0), "s": [0], "e": [I32]}, (2**32, 0)),
        ("Slice(x, s, e)", {"x": (2**32, 0), "s": [0], "e": [I32 - 1]}, (I32 - 1, 0)),
        ("Concat<axis=0>(a, b)", {"a": (0, 3), "b": (2, 4)}, (2, 4)),
        ("Concat<axis=0>(a, b)", {"a": (0, 3), "b": (2, 0)}, (2, 3)),
        ("MatMul(a, b)", {"a": (0, 3), "b": (4, 2)}, None),
        ("Add(a, b)", {"a": (0,), "b": (3,)}, None),
        ("Reshape(x, s)", {"x": (0, 3, 4), "s": [0, -1]}, None),
        pytest.param(
            "Reshape<allowzero=1>(x, s)",
            {"x": (0, 3, 4), "s": [0, -1]},
            (0, 12),
            marks=needs_new_runtime("rejects it"),
        ),
        ("Conv(x, w)", {"x": (0, 1, 2), "w": (1, 1, 3)}, None),
        ("MaxPool<kernel_shape=[3], strides=[2]>(x)", {"x": (1, 1, 2)}, (1, 1, 1)),
        ("Gather(x, i)", {"x": (2, 0), "i": [2]}, None),
        ("Expand(x, s)", {"x": (1,), "s": [-1]}, None),
    ],
)
def test_what_runs_and_with_which_shape(body, feed, shape):
    assert getattr(result(body, **feed), "shape", None) == shape


def test_integer_arithmetic():
    assert result("Div(a, b)", a=[-7], b=[2]).tolist() == [-3]
    assert result("Mod(a, b)", a=[-7, 7], b=[2, -2]).tolist() == [1, -1]
    assert result("Add(a, b)", a=[I64], b=[4]).tolist() == [-I64 + 2]


@needs_new_runtime("sums exactly")
def test_a_large_integer_sum_is_inexact():
    assert result("ReduceSum(a)", a=[2**53 + 1, 2]).tolist() != [2**53 + 3]


def test_onnx_ir_calls_an_overridable_initializer_constant():
    model = parse("g (float[1] w) => (y) <float[1] w = {1}> { y = Neg(w) }")
    assert ir.convenience.get_const_tensor(model.graph.inputs[0]) is not None


@needs_new_runtime("has other kernels")
@pytest.mark.parametrize("op", sorted(_ONE_ANSWER | _APPROXIMATED))
def test_an_element_gets_the_same_bits_in_every_place(op):
    operands = {"Clip": "x, low, high"} | dict.fromkeys(("Add", "Div", "Mul", "PRelu", "Sub"), "x, high")  # fmt: skip
    loaded = session(
        parse(
            f"""g (float[N] x) => (float[N] y) <float low = {{0}}, float high = {{6}}>
            {{ y = {op}({operands.get(op, "x")}) }}""",
            opset=20,
        )
    )
    count = 48 if op in _APPROXIMATED else 37
    for value in (0.0, -0.0, *np.random.default_rng(0).normal(0, 3, 100)):
        (y,) = loaded.run(None, {"x": np.full(count, value, np.float32)})
        assert len(set(y[~np.isnan(y)].view(np.uint32))) <= 1, value


@needs_new_runtime("has other kernels")
def test_where_keeps_the_sign_of_a_zero_on_one_side_only():
    """So `Where(Not(c), a, b)` is not `Where(c, b, a)`."""
    model = parse("g (bool[2] c, float[2] x) => (float[2] y) { y = Where(c, x, x) }")
    (y,) = run(model, {"c": np.array([True, False]), "x": np.full(2, -0.0, np.float32)})
    assert np.signbit(y).tolist() == [False, True]
