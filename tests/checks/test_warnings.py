"""Each warning, beside a near twin that earns none."""

import numpy as np
import onnx_ir as ir
import pytest

from support import parse, static_check

CONSTANTS = """<float low = {-1e9}, float mild = {-10000}, float most = {-65504}, float tiny = {1e-12},
    float small = {1e-5}, float16 none = {0}, int64 zero = {0}, int64 one = {1}>"""
POSITIONS = "t = Size(x) r = Range(zero, t, one) f = Cast<to=1>(r) [at] y = Cast<to=10>(f)"


def warned(model, **options):
    report = static_check(parse(model) if isinstance(model, str) else model, **options)
    return [(warning.kind, warning.node) for warning in report.warnings]


@pytest.mark.parametrize(
    ("body", "dims", "is_hazard"),
    [
        ("m = Mul(x, low) [at] y = Cast<to=10>(m)", [], True),
        ("m = Mul(x, mild) y = Cast<to=10>(m)", [], False),
        ("m = Mul(x, most) a = Cast<to=10>(m) [at] y = Add(a, a)", [], True),
        ("[at] e = Cast<to=10>(tiny) h = Cast<to=10>(x) y = Add(h, e)", [], True),
        ("e = Cast<to=10>(small) h = Cast<to=10>(x) y = Add(h, e)", [], False),
        ("h = Cast<to=10>(x) [at] a = Add(h, none) s = Sqrt(a) y = Div(h, s)", [], True),
        (POSITIONS, [], True),
        (POSITIONS, ["T=..2050"], True),
        (POSITIONS, ["T=..2049"], False),
    ],
)
def test_float16(body, dims, is_hazard):
    found = warned(f"g (float[T] x) => (float16[T] y) {CONSTANTS} {{ {body} }}", dims=dims)
    assert found == ([("float16", "at")] if is_hazard else [])


def test_a_dim_name_is_shared_by_right_where_a_node_relates_the_axes():
    text = "g (float[N] a, float[N] b) => (y, z) {{ y = Neg(a)  z = {} }}"
    assert warned(text.format("Neg(b)")) == [("shared-dim-name", "a")]
    assert warned(text.format("Add(y, b)")) == []


def test_a_warning_fails_only_a_strict_check():
    model = parse("g (float[2] x, float[2] w) => (y) <float[2] w = {1, 2}> { y = Add(x, w) }")
    assert static_check(model).ok and not static_check(model, strict=True).ok
    assert warned("g (float[2] x, float gain) => (y) <float gain = {1}> { y = Mul(x, gain) }") == []


TABLE = np.arange(2048, dtype=np.float32).reshape(32, 64)


@pytest.mark.parametrize(("other", "count"), [(TABLE, 1), (TABLE.T, 1), (TABLE.reshape(64, 32), 0)])
def test_a_weight_that_is_stored_twice(other, count):
    model = parse("g () => (y, z) <float a = {0}, float b = {0}> { y = Neg(a)  z = Neg(b) }")
    for value, array in zip(model.graph.initializers.values(), (TABLE, other)):
        value.const_value = ir.tensor(array.copy(), name=value.name)
    assert warned(model) == [("duplicate-weights", "a")] * count


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ('File "/srv/train/net.py", line 4', 1),
        (r"C:\src\net.py(12): forward", 1),
        ("see https://example.org/src/net.py", 0),
        ("/encoder/layer.0/Add", 0),
    ],
)
def test_source_paths(text, count):
    model = parse("g (float[N] x) => (y) { [neg] y = Neg(x) }")
    model.graph[0].metadata_props["stack_trace"] = text
    assert warned(model) == [("source-paths", "neg")] * count
