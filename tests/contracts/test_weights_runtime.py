"""How ONNX Runtime treats weights, where the weights passes and the writer rely on it."""

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

from onnx_preflight.rewrites.weights.precast_weights import PrecastWeightsPass
from onnx_preflight.storage import save
from support import needs_new_runtime, run
from weight_support import external, halves, linear, proto, write


@pytest.mark.parametrize("opset", [7, 13, 18])
def test_the_sum_of_an_empty_tensor_is_a_scalar_zero(opset):
    model = proto("g (float[N,3] x) => (float y) { y = ReduceSum<keepdims=0>(x) }", opset)
    assert run(model, {"x": np.zeros((0, 3), "f")})[0].tolist() == 0


def test_a_reshape_target_of_zeros_copies_every_dim():
    model = proto("g (int64[2] s) => (float16[?,?] y) { y = Reshape(w, s) }", w=halves(2, 3))
    assert run(model, {"s": np.int64([0, 0])})[0].shape == (2, 3)


def test_a_tensor_that_feeds_a_shape_must_be_inline(tmp_path):
    model = proto("g (float[4] x) => (float[2,2] y) { y = Reshape(x, s) }", s=np.int64([2, 2]))
    with pytest.raises(Exception, match="external"):
        run(write(model, tmp_path / "m.onnx", "m.data"), {"x": np.zeros(4, "f")})


@needs_new_runtime("does not check packed weights")
def test_packed_weights_are_looked_up_by_key_and_packed_again_if_it_differs(tmp_path):
    model = PrecastWeightsPass()(ir.from_proto(linear())).model
    path, data = save(model, tmp_path / "out.onnx", prepacked=True)
    feed = {"x": np.ones((1, 64), "f")}
    expected = ort.InferenceSession(path).run(None, feed)[0]
    key, buffer = external(path)["wf"]["prepacked_0"].split("|")
    with data.open("r+b") as file:
        file.seek(int(buffer.split(";")[0]))
        file.write(bytes(64))
    with pytest.raises(Exception, match="pre-packed"):
        ort.InferenceSession(path)
    path.write_bytes(path.read_bytes().replace(key.encode(), key[:-1].encode() + b"x"))
    assert np.array_equal(ort.InferenceSession(path).run(None, feed)[0], expected)
