"""What verification relies on in ONNX Runtime and onnx-ir."""

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

from support import parse, run, session

X = {"x": np.zeros(4, "f")}


def test_a_seeded_op_starts_anew_with_each_session_and_not_each_run():
    model = parse("g (float[4] x) => (float[4] y) { y = RandomNormalLike<seed=3.0>(x) }")
    moved = parse("g (float[4] x) => (float[4] y) { n = Neg(x) y = RandomNormalLike<seed=3.0>(n) }")
    opened = session(model)
    first, second = (opened.run(None, X)[0].tolist() for _ in range(2))
    assert first != second and first == run(moved, X)[0].tolist()


def test_an_op_without_a_seed_adds_its_number_to_the_global_one():
    text = "g (float[4] x) => (float[4] y) { n = Neg(x) y = RandomNormalLike%s(n) }"
    ort.set_seed(5)
    assert run(parse(text % ""), X)[0].tolist() == run(parse(text % "<seed=6.0>"), X)[0].tolist()


def test_bf16_passes_only_as_an_ort_value():
    opened = session(parse("g (bfloat16[2] x) => (bfloat16[2] y) { y = Identity(x) }"))
    feed = {"x": ort.OrtValue.ortvalue_from_numpy_with_onnx_type(np.ones(2, np.uint16), 16)}
    assert opened.run_with_ort_values(None, feed)[0].tensor_size_in_bytes() == 4
    with pytest.raises(RuntimeError):
        opened.run(None, feed)


def test_strings_cannot_be_ort_values():
    with pytest.raises(RuntimeError):
        ort.OrtValue.ortvalue_from_numpy(np.array(["a"], object))


def test_an_output_needs_no_declared_type():
    model = parse("g (float[4] x) => (float[4] y) { y = Neg(x) }")
    model.graph.outputs[0].type = model.graph.outputs[0].shape = None
    assert run(model, X)[0].dtype == np.float32


def test_an_ort_file_is_known_by_its_identifier(tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "m.ort")
    model = parse("g (float[4] x) => (float[4] y) { y = Neg(x) }")
    ort.InferenceSession(ir.to_proto(model).SerializeToString(), options)
    assert (tmp_path / "m.ort").read_bytes()[4:8] == b"ORTM"


def test_a_clone_shares_its_types():
    model = parse("g (float[4] x) => (float[4] y) { y = Neg(x) }")
    model.clone().graph.inputs[0].dtype = ir.DataType.DOUBLE
    assert model.graph.inputs[0].dtype == ir.DataType.DOUBLE
