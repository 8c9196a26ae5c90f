"""An input that is also an output keeps the type that it has as an input."""

import numpy as np
import onnx
import pytest
from onnx import helper

import onnx_preflight as pf
from support import run
from weight_support import proto

FLOAT, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64
OTHER_DECLARATIONS = {
    "narrower": helper.make_tensor_value_info("x", FLOAT, [1, 4]),
    "wider": helper.make_tensor_value_info("x", FLOAT, [None, None]),
    "another type": helper.make_tensor_value_info("x", INT64, ["N", 4]),
    "no type": onnx.ValueInfoProto(name="x"),
}


@pytest.mark.parametrize("output", OTHER_DECLARATIONS.values(), ids=OTHER_DECLARATIONS)
def test_the_output_does_not_change_the_input(output):
    model = proto("g (float[N,4] x) => (int64[2] shape) { shape = Shape(x) }")
    model.graph.input[0].doc_string = "rows of features"
    model.graph.output.append(output)

    result = pf.simplify(model)

    assert result.graph.input == model.graph.input
    shape, same = run(result, {"x": np.ones((3, 4), np.float32)})
    assert shape.tolist() == [3, 4] and same.shape == (3, 4)
    assert pf.check(model).findings == []


def test_a_model_that_fixes_such_an_input_is_different():
    original = proto("g (float[N] x) => (float[?] y, float[1] x) { y = Relu(x) }")
    fixed = proto("g (float[1] x) => (float[?] y, float[1] x) { y = Relu(x) }")
    assert pf.verify(original, fixed).verdict == "different"


def test_a_loop_may_pass_on_its_input(tmp_path):
    model = proto("""g (float[N] x) => (float[?] y, int64[?,1] sizes) <int64 n = {2}> {
        y, sizes = Loop(n, "", x) <body = b (int64 i, bool c, float[?] v)
            => (bool c, float[1] v, int64[1] size) { size = Shape(v) }> }""")
    onnx.save(model, tmp_path / "m.onnx")
    (body,) = pf.load(tmp_path / "m.onnx").graph.subgraphs()
    assert not body.inputs[2].shape.is_static()
    assert run(pf.simplify(model), {"x": np.ones(3, np.float32)})[1].tolist() == [[3], [3]]
