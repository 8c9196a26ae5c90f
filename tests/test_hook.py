import copy

import numpy as np
import onnx
import onnx_ir as ir
import onnxscript.optimizer
import pytest

import onnx_preflight as pf
from onnx_preflight.onnxscript_hook import optimize
from support import CASES, ROOT, load_case, needs_new_runtime, parse, run, same_bits

# onnxscript's own rules get these wrong, with no sentinel, annotation or overflow involved.
OWN_FAULTS = {"abs_of_dim_minus3", "default_slice_end", "flatten_empty", "tiny_epsilon"}
FLOAT_MATH = "f16_weight"  # onnxscript folds its Exp with NumPy, which rounds otherwise


def case(name):
    return load_case(ROOT / "tests" / "cases" / f"{name}.onnxtxt")


@pytest.mark.parametrize(
    "path", [p for p in CASES if p.stem not in {*OWN_FAULTS, FLOAT_MATH}], ids=lambda p: p.stem
)
def test_corpus(path):
    model, feeds = load_case(path)
    expected = [run(model, feed) for feed in feeds]
    assert optimize(model) is model
    assert same_bits(expected, [run(model, feed) for feed in feeds])
    onnx.checker.check_model(ir.to_proto(model))


@pytest.mark.parametrize("name", sorted(OWN_FAULTS))
def test_verify_catches_onnxscripts_own_faults(name):
    model, _ = case(name)
    before = ir.to_proto(model)
    with pytest.raises(pf.VerificationError):
        optimize(model, verify=True)
    assert ir.to_proto(model) == before


def test_rounding_is_no_fault():
    model, _ = case(FLOAT_MATH)
    assert "Exp" not in [node.op_type for node in optimize(model, verify=True).graph]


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
