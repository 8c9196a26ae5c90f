"""`pf.simplify`, the one line in an export script."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnx_preflight as pf
from common import same_bits
from support import ROOT, feeds_at, op_types, parse, run

LITTERED = """g (float[N,2] x) => (float[N,2] y, float[N,2] z)
    <float[2] a = {1, 2}, float[2] b = {1, 2}> {
    copy = Identity(x) c = Constant<value = float[2] {3, 4}>() s = Add(copy, a) y = Mul(s, b)
    z = Sub(x, c) }"""


def test_a_proto_gives_a_new_one_and_is_left_alone():
    original = ir.to_proto(parse(LITTERED))
    stored = original.SerializeToString()
    with pf.collect_remarks() as remarks:
        result = pf.simplify(original)
    assert original.SerializeToString() == stored
    assert [node.op_type for node in result.graph.node] == ["Add", "Mul", "Sub"]
    assert any(remark.applied for remark in remarks)
    onnx.checker.check_model(result, full_check=True)
    for feed in feeds_at(ir.from_proto(original), [0, 3]):
        assert same_bits(run(original, feed), run(result, feed))


def test_a_path_with_a_data_file_gives_a_proto_that_needs_none(tmp_path):
    model = parse("g (float[N,512] x, float[512,512] w) => (float[N,512] y) { y = MatMul(x, w) }")
    weight = model.graph.inputs.pop()
    weight.const_value = ir.tensor(np.arange(512 * 512, dtype=np.float32).reshape(512, 512))
    model.graph.register_initializer(weight)
    pf.save(model, tmp_path / "in.onnx", external_data=True)
    files = sorted(tmp_path.iterdir())
    (stored,) = pf.simplify(tmp_path / "in.onnx", verify=False).graph.initializer
    assert stored.raw_data == weight.const_value.tobytes() and not stored.external_data
    assert sorted(tmp_path.iterdir()) == files


def test_it_takes_the_keywords_of_rewrite():
    result = ir.from_proto(pf.simplify(parse(LITTERED), dims={"x:0": 4}, outputs=["z"]))
    assert op_types(result) == ["Sub"]
    assert result.graph.inputs[0].shape == [4, 2]


def test_a_model_that_cannot_be_verified_raises():
    model = ir.to_proto(parse("g (float[N] x) => (float[N] y) { c = Identity(x) y = lab.Op(c) }"))
    with pytest.raises(pf.VerificationError):
        pf.simplify(model)
    assert pf.simplify(model, verify=False).graph.node[-1].op_type == "Op"


@pytest.mark.parametrize(
    ("model", "keywords"),
    [
        (ROOT / "models", {}),
        (ROOT / "models/gelu_block.onnxtxt", {"external_data": True}),
        (ROOT / "models/gelu_block.onnxtxt", {"weights": "prepacked"}),
    ],
)
def test_what_needs_files_is_refused(model, keywords):
    with pytest.raises(pf.InputError, match=r"use pf\.rewrite"):
        pf.simplify(model, **keywords)
