"""What `save` writes."""

import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
from onnx import helper

from onnx_preflight.errors import InputError
from onnx_preflight.remarks import collect_remarks
from onnx_preflight.rewrites.weights.precast_weights import PrecastWeightsPass
from onnx_preflight.storage import WidenedTensor, load, save
from onnx_preflight.storage.protos import tensors_in
from onnx_preflight.storage.writing import placement, serializer
from support import run
from weight_support import external, files, halves, linear, proto, result, write


def precast(model):
    return PrecastWeightsPass()(ir.from_proto(model)).model


def test_weights_go_out_as_they_came(tmp_path):
    for data, count in ((None, 1), ("w.bin", 2)):
        model = load(write(linear(), tmp_path / "in" / "m.onnx", data))
        written = save(model, tmp_path / f"new{count}" / "folder" / "out.onnx")
        assert sorted(written[0].parent.iterdir()) == written and len(written) == count
        assert result(written[0]) == result(onnx.load(written[0])) == result(linear())


@pytest.mark.parametrize(("width", "count"), [(512, 1), (513, 2)])
def test_cast_weights_go_external_past_one_mebibyte(tmp_path, width, count):
    written = save(precast(linear(width)), tmp_path / "out.onnx")
    assert len(written) == count
    assert result(written[0], width) == result(linear(width), width)


def test_external_data_is_aligned_and_shapes_stay_inline(tmp_path):
    outputs = ", ".join(f"p{i}" for i in range(600))
    text = f"""g (float[600,600] x) => (float[1,600] p0) {{
        wf = Cast<to=1>(w) vf = Cast<to=1>(v) a = Sum(x, wf, vf) {outputs} = Split(a, sizes) }}"""
    model = proto(text, v=halves(600), w=halves(600, 600), sizes=np.ones(600, np.int64))
    (path, _) = save(precast(model), tmp_path / "out.onnx")
    assert {name: int(e["offset"]) % 4096 for name, e in external(path).items()} == {
        "wf": 0,
        "vf": 0,
    }
    assert run(path, {"x": np.zeros((600, 600), "f")})[0].shape == (1, 600)


def test_single_file_warns(tmp_path):
    with collect_remarks() as remarks:
        (path,) = save(precast(linear(600)), tmp_path / "out.onnx", single_file=True)
    assert ["--single-file" in r.message for r in remarks if r.warning] == [True]
    assert result(path, 600) == result(linear(600), 600)


def test_model_past_the_protobuf_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(placement, "PROTOBUF_LIMIT", 5000)
    monkeypatch.setattr(serializer, "PROTOBUF_LIMIT", 5000)
    model = ir.from_proto(linear())
    for name, options in (("a.onnx", {"single_file": True}), ("a.ort", {})):
        with pytest.raises(InputError, match="2 GiB"):
            save(model, tmp_path / name, **options)
    assert files(tmp_path) == {}
    assert len(save(model, tmp_path / "a.onnx")) == 2


@pytest.mark.parametrize("data", [None, "w.bin"])
def test_weights_are_never_resident(tmp_path, data):
    source = write(linear(2048), tmp_path / "m.onnx", data)
    tracemalloc.start()
    try:
        save(load(source), tmp_path / "kept.onnx")
        save(PrecastWeightsPass()(load(source)).model, tmp_path / "cast.onnx")
        assert tracemalloc.get_traced_memory()[1] < 2048 * 2048
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("repeats", [1, 11])
@pytest.mark.parametrize("part", [slice(None), slice(0x7C00), slice(0x7BFE, 0x7C31)])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_bit_pattern_is_cast_as_the_runtime_does(dtype, part, repeats):
    narrow = np.tile(np.arange(2**16, dtype=np.uint16)[part], repeats).view(dtype)
    expected = run(proto("g () => (float[N] y) { y = Cast<to=1>(w) }", w=narrow), {})[0]
    assert WidenedTensor(ir.tensor(narrow)).tobytes() == expected.tobytes()


@pytest.mark.parametrize("perm", [(0, 1, 2), (2, 1, 0), (1, 2, 0), (0, 2, 1)])
def test_transposing_across_chunks(perm):
    narrow = halves(7, 501, 403)
    expected = narrow.transpose(perm).astype(np.float32)
    tensor = WidenedTensor(ir.tensor(narrow), expected.shape, (narrow.shape, perm))
    assert np.array_equal(tensor, expected)


@pytest.mark.parametrize("data", [None, "w.bin"])
def test_notes_survive_at_every_level(tmp_path, data):
    text = """g (float[N] x, bool c) => (float[N] y) <float[N] t> { t = lab.F(x, w, tiny)
        y = If(c) <then_branch = a () => (float[N] p) { p = Neg(t) },
                   else_branch = b () => (float[N] q) { q = Abs(t) }> }
        <domain: "lab", opset_import: ["": 18]> F (a, b, s) => (r) <float[N] a> { r = Neg(a) }"""

    def noted(message):
        if hasattr(message, "doc_string"):
            yield message
        for field, value in message.ListFields():
            if field.message_type:
                for child in [value] if hasattr(value, "ListFields") else value:
                    yield from noted(child)

    def notes(model):
        pairs = ((m.doc_string, getattr(m, "metadata_props", ())) for m in noted(model))
        return sorted((doc, [(e.key, e.value) for e in props]) for doc, props in pairs if doc)

    model = proto(text, w=halves(5000), tiny=halves(2))
    for index, message in enumerate(list(noted(model))):
        message.doc_string = f"doc {index}"
        if hasattr(message, "metadata_props"):
            message.metadata_props.add(key="key", value=str(index))
    path = save(load(write(model, tmp_path / "m.onnx", data)), tmp_path / "out.onnx")[0]
    assert notes(onnx.load(path)) == notes(model)


def test_large_constants_in_branches_functions_and_custom_ops(tmp_path):
    text = """g (float[600,600] x, bool c) => (float[600,600] y) {
        y = If(c) <then_branch = a () => (float[600,600] p) { p = lab.F(x) }, else_branch =
          b () => (float[600,600] q) { k = Constant<value = float {0}>() q = Add(x, k) }> }
        <domain: "lab", opset_import: ["": 18]> F (a) => (r) {
          h = Constant<value = float {0}>() f = Cast<to=1>(h) r = Add(a, f) }"""
    model = proto(text)
    for tensor, dtype in zip(tensors_in(model), (np.float16, np.float32)):
        tensor.CopyFrom(onnx.numpy_helper.from_array(halves(600, 600).astype(dtype)))
    path, _ = save(precast(model), tmp_path / "out.onnx")
    assert path.stat().st_size < 2000
    for c in (True, False):
        feed = {"x": np.ones((600, 600), "f"), "c": np.array(c)}
        assert np.array_equal(run(path, feed)[0], run(model, feed)[0])

    table = onnx.numpy_helper.from_array(halves(5000))
    model.graph.node.append(helper.make_node("Op", ["x"], ["z"], domain="lab", table=table))
    path, _ = save(precast(model), tmp_path / "custom.onnx")
    written = onnx.load(path, load_external_data=False)
    assert written.graph.node[-1].attribute[0].t.raw_data == table.raw_data


def test_saving_leaves_the_model_as_it_was(tmp_path):
    model = precast(linear(600))
    before = ir.to_proto(model)
    save(model, tmp_path / "out.onnx")
    assert ir.to_proto(model) == before


def test_tensors_that_cannot_be_written(tmp_path):
    model = ir.from_proto(linear())
    short = ir.LazyTensor(lambda: ir.tensor(halves(3)), ir.DataType.FLOAT16, ir.Shape([64, 64]))
    gone = ir.ExternalTensor("gone", 0, 8192, short.dtype, shape=short.shape, name="w")
    for tensor, cause in ((None, "no data"), (short, "8,192 bytes"), (gone, "gone")):
        model.graph.initializers["w"].const_value = tensor
        with pytest.raises(InputError, match=cause):
            save(model, tmp_path / "new" / "out.onnx")
    assert files(tmp_path) == {}


@pytest.mark.parametrize(
    ("name", "options"), [("m.onnx", {}), ("m.onnx", {"prepacked": True}), ("m.ort", {})]
)
def test_same_input_gives_same_bytes(tmp_path, name, options):
    save(precast(linear(700)), tmp_path / "b" / name, **options)
    for folder in "abb":
        path = save(precast(linear(600)), tmp_path / folder / name, **options)[0]
    assert files(tmp_path / "a") == files(tmp_path / "b")
    assert result(path, 600) == result(linear(600), 600)


def test_packed_weights_are_the_ones_that_a_default_session_uses(tmp_path):
    path, _ = save(precast(linear(600)), tmp_path / "out.onnx", prepacked=True)
    assert external(path)["wf"]["prepacked_0"].startswith("MatMul+")
    feed = {"x": halves(3, 600).astype(np.float32)}
    expected = ort.InferenceSession(linear(600).SerializeToString()).run(None, feed)[0]
    assert np.array_equal(ort.InferenceSession(path).run(None, feed)[0], expected)
    assert result(load(path), 600) == result(linear(600), 600)


@pytest.mark.skipif(
    "0.123457}" in onnx.printer.to_text(proto("g () => (float w) {}", w=np.float32(0.1234567))),
    reason="this onnx prints floats with six digits",
)
def test_text_output(tmp_path):
    (path,) = save(precast(linear(8)), tmp_path / "out.onnxtxt")
    assert "MatMul" in path.read_text() and result(load(path), 8) == result(linear(8), 8)
