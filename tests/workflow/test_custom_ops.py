"""Outputs that ONNX Runtime makes, of a model that needs a custom-op library."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime_extensions import get_library_path

import onnx_preflight as pf
from onnx_preflight.cli import main
from weight_support import external, files, halves, proto, write

LIBRARY = get_library_path()
OUTPUTS = pytest.mark.parametrize(
    ("name", "weights"), [("out.ort", "precast"), ("out.onnx", "prepacked")]
)


@pytest.fixture
def source(tmp_path):
    text = """g (float[N,64] x) => (float[N,64] negated, float[N,64] kept) {
        wf = Cast<to=1>(w)  y = MatMul(x, wf)  negated, kept = ai.onnx.contrib.NegPos(y) }"""
    model = proto(text, w=halves(64, 64))
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.contrib", 1))
    return write(model, tmp_path / "in" / "m.onnx")


def results(path):
    options = ort.SessionOptions()
    options.register_custom_ops_library(LIBRARY)
    session = ort.InferenceSession(str(path), options)
    return np.stack(session.run(None, {"x": halves(3, 64, seed=1).astype(np.float32)}))


@OUTPUTS
@pytest.mark.parametrize("flags", [[], ["--no-verify"]])
def test_rewrite_loads_the_library(source, tmp_path, name, weights, flags):
    output = tmp_path / name
    args = ["rewrite", str(source), "-o", str(output), "--weights", weights, *flags]
    assert main([*args, "--custom-ops", LIBRARY]) == 0
    assert np.array_equal(results(output), results(source))
    if weights == "prepacked":
        assert "prepacked_0" in external(output)["wf"]


@OUTPUTS
def test_save_loads_the_library(source, tmp_path, name, weights):
    model = pf.pipeline()(pf.load(source)).model
    pf.save(model, tmp_path / name, prepacked=weights == "prepacked", custom_ops=LIBRARY)
    assert np.array_equal(results(tmp_path / name), results(source))


@OUTPUTS
def test_without_a_usable_library_nothing_is_written(source, tmp_path, name, weights):
    before = files(tmp_path)
    for library, cause in (
        (None, "give --custom-ops"),
        (tmp_path / "nowhere.so", "nowhere.so does not exist"),
        (source, "cannot use the custom-op library"),
    ):
        with pytest.raises(pf.InputError, match=cause):
            pf.rewrite(source, tmp_path / name, weights=weights, verify=False, custom_ops=library)
    assert files(tmp_path) == before
