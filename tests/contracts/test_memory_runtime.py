"""The constants of the memory estimate, against ONNX Runtime."""

import sys

import onnx_ir as ir
import onnxruntime as ort
import pytest

import onnx_preflight as pf
from onnx_preflight.memory.ort.session import NODE_BYTES, SESSION_BYTES
from support import op_types, parse

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the estimate models Linux")


def measured(nodes):
    body = " ".join(f"x{i + 1} = Neg(x{i})" for i in range(nodes))
    model = parse(f"g (float[4] x0) => (float[4] x{nodes}) {{ {body} }}")
    return pf.plan(model, measure=True).measured_bytes


def test_what_a_session_and_a_node_cost():
    one, many = measured(1), measured(5001)
    assert SESSION_BYTES / 2 < one < SESSION_BYTES * 2
    assert NODE_BYTES / 2 < (many - one) / 5000 < NODE_BYTES * 2


@pytest.mark.parametrize(("zero", "is_folded"), [("Add(size, minus)", False), ("Abs(z)", True)])
@pytest.mark.parametrize("x", ["float[6]", "float[N]", "int64[6]"])
def test_the_optimizer_does_not_fold_the_zero_that_hides_sizes(x, zero, is_folded, tmp_path):
    model = parse(f"""g ({x} x) => (y) <int64[2] dims = {{2, 3}}, int64 z = {{0}}> {{
        size = Size(x)  minus = Neg(size)  zero = {zero}
        target = Add(dims, zero)  y = Reshape(x, target) }}""")
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    session = ort.InferenceSession(ir.to_proto(model).SerializeToString(), options)
    assert ("Add" not in op_types(ir.load(options.optimized_model_filepath))) == is_folded
    assert (session.get_outputs()[0].shape == [2, 3]) == is_folded
