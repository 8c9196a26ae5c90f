"""Folding float math: by default where IEEE 754 fixes the bits, and the rest on request."""

import numpy as np
import onnx_ir as ir
import pytest

import onnx_preflight as pf
from onnx_preflight.proof import prove
from support import op_types, parse, rewritten

UNARY = ["Abs", "Ceil", "Floor", "Neg", "Reciprocal", "Relu", "Round", "Sign"]
BINARY = ["Add", "Sub", "Mul", "Div", "Min", "Max", "Less", "GreaterOrEqual", "Equal"]
BODIES = [
    *(f"y = {op}(a)" for op in UNARY),
    *(f"y = {op}(a, {other})" for op in BINARY for other in ("b", "k")),
    *(f"y = Cast<to={to}>(a)" for to in (1, 9, 11)),
    "m = Abs(a)  y = Sqrt(m)",
    "y = Div(k, a)",
    "n = Neg(k)  c = Clip(a, n, k)  m = Mul(c, k)  y = Cast<to=7>(m)",
    "c = Less(a, b)  y = Where(c, a, b)",
    "y = Cast<to=1>(whole)",
    "f = Floor(k)  n = Neg(f)  m = Mul(f, f)  y = Range(n, m, f)",
]


def constants(body, dtype, special):
    """A model without inputs, over enough numbers to reach both a kernel's vectors and its tail."""
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal((2, 1003)) * 10.0 ** rng.integers(-20, 20, (2, 1003))).astype(dtype)
    a[: len(special)] = special
    arrays = {"a": a, "b": b, "k": np.array(7.3, dtype), "whole": rng.integers(2**62, size=300)}
    model = parse(f"g (a, b, k, whole) => (y) {{ {body} }}")
    for value in list(model.graph.inputs):
        model.graph.inputs.remove(value)
        value.const_value = ir.tensor(arrays[value.name])
        value.dtype, value.shape = value.const_value.dtype, value.const_value.shape
        model.graph.register_initializer(value)
    return model


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("body", BODIES)
def test_ops_that_round_one_way_are_folded_to_the_runtimes_bits(body, dtype):
    special = [0.0, 0.5, -0.5, 1.5, 2.5, np.inf, -np.inf, 1e-40, np.finfo(dtype).max]
    after = rewritten(pf.GuardedFoldConstantsPass(), constants(body, dtype, special), feeds=[{}])
    if "Where" not in body:  # whose operands have another user
        assert op_types(after) == []
    assert prove(constants(body, dtype, special), after).obstacles == ()


@pytest.mark.parametrize("special", [-0.0, np.nan])
@pytest.mark.parametrize("body", BODIES)
def test_a_negative_zero_or_a_nan_keeps_its_bits(body, special):
    rewritten(pf.GuardedFoldConstantsPass(), constants(body, np.float32, [special]), feeds=[{}])


@pytest.mark.parametrize(
    "body",
    ["y = Sin(a)", "y = Pow(k, a)", "y = MatMul(a, b)", "y = Sqrt(a)", "y = Cast<to=6>(a)"],
)
def test_the_rest_is_folded_on_request(body):
    default = pf.GuardedFoldConstantsPass()
    assert op_types(rewritten(default, constants(body, np.float32, []), feeds=[{}]))
    assert "--fold-floats" in default.remarks[0].message
    after = rewritten(
        pf.GuardedFoldConstantsPass(fold_floats=True), constants(body, np.float32, []), feeds=[{}]
    )
    assert op_types(after) == []


@pytest.mark.parametrize(
    "body", ["y = RandomNormalLike<seed=1.0>(a)", "s = Shape(a)  t = Concat<axis=0>(s, s)  y = Expand(k, t)"]
)  # fmt: skip
def test_random_and_huge_results_are_never_folded(body):
    after = rewritten(
        pf.GuardedFoldConstantsPass(fold_floats=True), constants(body, np.float32, []), feeds=[{}]
    )
    assert len(op_types(after)) == 1


def test_rewrite_verifies_what_the_runtime_folded(tmp_path):
    text = """g (float[N,3] x) => (float[N,3] y) <float[3] t = {0.1, 2, 30}>
        { c = Cos(t)  e = Exp(c)  y = Mul(x, e) }"""
    pf.save(parse(text), tmp_path / "in.onnx")
    report = pf.rewrite(tmp_path / "in.onnx", tmp_path / "out.onnx", fold_floats=True)
    assert report.nodes_after == 1 and report.verification.to_json()["verdict"] == "identical"


SINC = """g (float[N,200] x) => (float[N,100] y)
    <float a = {1}, float b = {101}, float c = {201}, int64[1] last = {1}>
    { i = Range(a, c, a)  j = Range(a, b, a)  column = Unsqueeze(i, last)  t = Add(column, j)
      s = Sin(t)  filter = Div(s, t)  y = MatMul(x, filter) }"""


@pytest.mark.parametrize(("max_growth", "is_stored"), [(None, False), ("0", False), ("1MiB", True)])
def test_a_computed_filter_is_stored_if_there_is_room(max_growth, is_stored):
    after = rewritten(pf.pipeline(fold_floats=True, max_growth=max_growth), SINC)
    assert (op_types(after) == ["MatMul"]) == is_stored
    stored = sum(value.const_value.nbytes for value in after.graph.initializers.values())
    assert stored == 80_000 if is_stored else stored < 2_000
