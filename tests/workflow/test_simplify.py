"""`pf.simplify`, the one line in an export script."""

import io
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper, numpy_helper

import onnx_preflight as pf
from common import same_bits
from onnx_preflight.onnxscript_hook import optimize
from onnx_preflight.storage.writing import placement, serializer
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
    with pytest.raises(pf.VerificationError, match=r"prove_only=True.*verify=False"):
        pf.simplify(model)
    assert len(pf.simplify(model, prove_only=True).graph.node) == 1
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


def weighted(size=64):
    model = ir.to_proto(parse("g (float[N] x, float[M] w) => (float[N] y) { y = Add(x, w) }"))
    del model.graph.input[1]
    model.graph.initializer.append(numpy_helper.from_array(np.arange(size, dtype="f"), "w"))
    return model


def with_sparse_weight(*values):
    model = weighted()
    del model.graph.initializer[0]
    stored = numpy_helper.from_array(np.float32(values), "w")
    indices = numpy_helper.from_array(np.int64([1, 5]), "at")
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(stored, indices, [64]))
    return model


def test_protos_are_compared_with_their_sparse_weights():
    model = with_sparse_weight(3, 4)
    assert pf.verify(model, with_sparse_weight(3, 4)).verdict == "identical"
    assert pf.verify(model, with_sparse_weight(3, 5)).verdict == "different"


def test_a_sparse_weight_of_a_proto_is_kept():
    model = with_sparse_weight(3, 4)
    assert pf.simplify(model).graph.sparse_initializer == model.graph.sparse_initializer
    assert pf.check(model).ok
    feed = {"x": np.ones(64, np.float32)}
    assert same_bits(run(model, feed), run(optimize(model), feed))


def test_a_pin_for_an_input_with_no_shape_names_the_cause():
    model = parse("g (float[] x) => (float[] y) { y = Relu(x) }")
    with pytest.raises(pf.InputError, match="x declares no shape"):
        pf.simplify(model, dims={"x:0": 1})


def test_a_proto_without_its_data_does_not_take_another_models(tmp_path, monkeypatch):
    onnx.save(weighted(1024), tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    model = onnx.load(tmp_path / "m.onnx", load_external_data=False)
    (tmp_path / "other").mkdir()
    (tmp_path / "other/m.data").write_bytes(bytes(4096))
    monkeypatch.chdir(tmp_path / "other")
    with pytest.raises(pf.InputError, match=r"m\.data.*give the model's path"):
        pf.simplify(model)


def test_a_proto_over_the_limit_of_protobuf(monkeypatch):
    monkeypatch.setattr(placement, "PROTOBUF_LIMIT", 5000)
    monkeypatch.setattr(serializer, "PROTOBUF_LIMIT", 5000)
    model = weighted(4096)
    assert pf.simplify(model, verify=False).graph.initializer == model.graph.initializer


def test_a_weight_in_a_subgraph_of_a_function_comes_along(tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 18, "lab" : 1]>
        g (bool c, float[2048] x) => (float[2048] y) { y = lab.F(c, x) }
        <domain: "lab", opset_import: ["" : 18]> F (c, x) => (y) { y = If(c) <
            then_branch = a () => (float[2048] s) { s = Add(x, w) },
            else_branch = b () => (float[2048] n) { n = Neg(x) }> }""")
    weight = weighted(2048).graph.initializer[0]
    model.functions[0].node[0].attribute[0].g.initializer.append(weight)
    onnx.save(model, tmp_path / "in.onnx")
    assert pf.save(pf.load(tmp_path / "in.onnx"), tmp_path / "out.onnx", external_data=True)[1:]
    assert weight.raw_data in pf.simplify(tmp_path / "out.onnx", verify=False).SerializeToString()


@pytest.mark.parametrize(
    ("body", "fault"),
    [("y = Add(x, q)", "reads q"), ("y = Neg(x) y = Abs(x)", "defined twice")],
)
def test_a_broken_proto_is_refused_without_the_name_of_our_copy(body, fault):
    header = '<ir_version: 8, opset_import: ["" : 17]> g (float[N] x) => (float[N] y)'
    with pytest.raises(pf.InputError, match=f"^cannot load the model: .*{fault}"):
        pf.simplify(onnx.parser.parse_model(f"{header} {{ {body} }}"))


@pytest.mark.parametrize("model", [b"\x08\x08", io.BytesIO(), None, onnx.GraphProto()])
def test_what_is_no_model_is_refused(model):
    with pytest.raises(pf.InputError, match=f"or a path, not {type(model).__name__}"):
        pf.simplify(model)


@pytest.mark.parametrize(
    ("arguments", "keywords", "advice"),
    [
        (["out.onnx"], {}, r"pf\.rewrite\(source, output\)"),
        ([], {"check_n": 3, "input_shapes": ["x:1,2"]}, "check_n=; drop it.*input_shapes=.*dims="),
        ([], {"inputs": ["s"], "verify": False}, "extract_model"),
        ([], {"dim": {"N": 1}}, "choose from .*dims"),
    ],
)
def test_an_argument_of_another_tool_gets_the_way_out(arguments, keywords, advice):
    with pytest.raises(pf.InputError, match=advice):
        pf.simplify(parse(LITTERED), *arguments, **keywords)


def test_each_keyword_of_a_peer_in_the_manual_has_advice_of_its_own():
    lines = (ROOT / "docs/switching.md").read_text().splitlines()
    cells = [cell for line in lines if line.startswith("|") for cell in line.split("|")[2:4]]
    names = set(re.findall(r"`(\w+)=", " ".join(cells))) - {"inputs", "outputs"}
    assert len(names) > 15
    for name in names:
        with pytest.raises(pf.InputError, match=f"no {name}=; (?!drop it, or choose)"):
            pf.simplify(parse(LITTERED), **{name: None})


def test_a_warning_reaches_the_log(caplog):
    model = parse("""g (float[N] x) => (int64 y) <int64 a = {9223372036854775807}, int64 b = {2}> {
        y = Add(a, b) }""")
    pf.simplify(model, verify=False)
    assert any(record.message.startswith("fold-constants") for record in caplog.records)


def test_threads_share_a_proto_and_leave_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    model = ir.to_proto(parse(LITTERED))
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda size: pf.simplify(model, dims={"N": size}), [1, 2, 3]))
    assert [ir.from_proto(result).graph.outputs[0].shape[0] for result in results] == [1, 2, 3]
    assert not list(tmp_path.iterdir())
