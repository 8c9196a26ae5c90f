"""Models with map types, as scikit-learn's classifiers have."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnx_preflight as pf
from onnx_preflight.onnxscript_hook import optimize
from onnx_preflight.storage.protos import root_cause
from support import run
from weight_support import write

HEADER = '<ir_version: 10, opset_import: ["": 18, "ai.onnx.ml": 1]>'
CLASSIFIER = """g (float[N,2] x) => (seq(map(int64, float)) y)
    <int64[1] s = {0}, int64[1] e = {9223372036854775807}> {
    t = Slice(x, s, e)  p = OP(t)  y = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 7]>(p) }"""
VECTORIZER = """g (map(string, float) x) => (float[1,2] y) {
    y = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(x) }"""
FEED = {"x": np.array([[1, 2], [3, 5]], "f")}


def classifier(op="Softmax"):
    return onnx.parser.parse_model(HEADER + CLASSIFIER.replace("OP", op))


def test_rewrite_keeps_the_type(tmp_path):
    before = classifier()
    report = pf.rewrite(write(before, tmp_path / "in.onnx"), tmp_path / "out.onnx", inputs=FEED)
    after = onnx.load(tmp_path / "out.onnx")
    assert report.verification.ok and report.nodes_after == 2
    assert after.graph.output == before.graph.output and run(after, FEED) == run(before, FEED)


def test_a_difference_inside_a_map_is_found():
    assert pf.verify(classifier(), classifier("Sigmoid"), inputs=FEED).verdict == "different"


def test_the_hook_keeps_the_type():
    assert optimize(classifier()).graph.output == classifier().graph.output
    before = onnx.parser.parse_model(HEADER + VECTORIZER)
    assert optimize(before).graph.input == before.graph.input


@pytest.mark.parametrize("text", [CLASSIFIER.replace("OP", "Relu"), VECTORIZER], ids=["out", "in"])
def test_load_save_check_and_plan(tmp_path, text):
    before = onnx.parser.parse_model(HEADER + text)
    path = write(before, tmp_path / "in.onnx")
    after = onnx.load(pf.save(pf.load(path), tmp_path / "out.onnx")[0])
    assert (after.graph.input, after.graph.output) == (before.graph.input, before.graph.output)
    assert {finding.kind for finding in pf.check(path).findings} <= {"slice-sentinel"}
    assert pf.plan(path, dims={"N": 4} if "[N," in text else None).curve


def test_an_opaque_type_and_a_denotation_are_kept(tmp_path):
    before = onnx.parser.parse_model(HEADER + VECTORIZER)
    before.graph.input[0].type.denotation = "TEXT"
    before.graph.input.add(name="state").type.opaque_type.name = "handle"
    (path,) = pf.save(pf.load(write(before, tmp_path / "in.onnx")), tmp_path / "out.onnx")
    assert onnx.load(path).graph.input == before.graph.input


def test_a_map_input_cannot_be_fed_but_can_be_proven():
    model = onnx.parser.parse_model(HEADER + VECTORIZER)
    report = pf.verify(model, model)
    assert report.verdict == "unverified" and "input x is a map" in report.reason
    assert pf.verify(model, model, prove_only=True).verdict == "identical"


def test_onnx_ir_saves_a_map_output_that_runs_and_gets_its_type_back(tmp_path):
    before = classifier()
    ir.save(pf.load(write(before, tmp_path / "in.onnx")), tmp_path / "ir.onnx")
    assert run(tmp_path / "ir.onnx", FEED) == run(before, FEED)
    after = onnx.load(pf.save(pf.load(tmp_path / "ir.onnx"), tmp_path / "out.onnx")[0])
    assert after.graph.output == before.graph.output and not after.metadata_props


def test_onnx_ir_refuses_a_map_input_and_writes_nothing(tmp_path):
    before = onnx.parser.parse_model(HEADER + VECTORIZER)
    with pytest.raises(ir.serde.SerdeError) as raised:
        ir.save(pf.load(write(before, tmp_path / "in.onnx")), tmp_path / "ir.onnx")
    assert "onnx_preflight.save" in root_cause(raised.value)
    assert not (tmp_path / "ir.onnx").exists()
