"""Files as users have them."""

import os
import random
import struct

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper, numpy_helper

from onnx_preflight.errors import InputError
from onnx_preflight.storage import load, save
from support import run
from weight_support import halves, linear, proto, result, write

TEXT = '<ir_version: 10, opset_import: ["": 18]>\ng (float[N] x) => (float[N] y)\n{ y = Neg(x) }\n'


def refusal(path):
    with pytest.raises(InputError) as caught:
        load(path)
    assert "\n" not in str(caught.value)
    return str(caught.value).replace(str(path), "")


def with_entries(tmp_path, **entries):
    model = onnx.load(write(linear(), tmp_path / "m" / "m.onnx", "w.bin"), load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = entries.get(entry.key, entry.value)
    return write(model, tmp_path / "m" / "m.onnx")


def nested(depth):
    body = "y0 = Neg(x)"
    for level in range(depth):
        body = f"""y{level + 1} = If(c) <then_branch = a () => (float[1] y{level}) {{ {body} }},
            else_branch = b () => (float[1] e) {{ e = Abs(x) }}>"""
    return TEXT.splitlines()[0] + f"g (float[1] x, bool c) => (float[1] y{depth}) {{ {body} }}"


@pytest.mark.parametrize(
    "name", ["M.ONNX", "model", "m.json", "m.onnxtxt", "my models/模型 é.onnx"]
)
def test_any_name(tmp_path, name):
    assert result(load(write(linear(), tmp_path / name))) == result(linear())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["m.onnxtxt", "m"])
def test_text_with_a_bom_and_crlf(tmp_path, encoding, name):
    (tmp_path / name).write_bytes(f"# é\n{TEXT}".replace("\n", "\r\n").encode(encoding))
    assert [node.op_type for node in load(tmp_path / name).graph] == ["Neg"]


def test_relative_path_outlives_a_change_of_directory(tmp_path, monkeypatch):
    write(linear(), tmp_path / "a" / "m.onnx", "w.bin")
    monkeypatch.chdir(tmp_path / "a")
    model = load("m.onnx")
    monkeypatch.chdir(tmp_path)
    assert result(model.clone()) == result(linear())


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_hugging_face_cache(tmp_path, link):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "abc" / "onnx"
    write(linear(), blobs / "m.onnx", "m.onnx_data")
    snapshot.mkdir(parents=True)
    for name, blob in (("m.onnx", "11"), ("m.onnx_data", "22")):
        link((blobs / name).rename(blobs / blob), snapshot / name)
    assert result(load(snapshot / "m.onnx")) == result(linear())


def test_one_data_file_for_each_tensor(tmp_path):
    weights = {f"w{i}": halves(4, seed=i) for i in range(1100)}  # more than may be open at once
    model = proto("g () => (float16[4] y) { y = Identity(w0) }", **weights)
    options = {"all_tensors_to_one_file": False, "size_threshold": 0}
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, **options)
    for name, value in load(tmp_path / "m.onnx").graph.initializers.items():
        assert np.array_equal(value.const_value.numpy(), weights[name])


def test_unsorted_nodes_and_branches(tmp_path):
    text = """g (float[1] x, bool c) => (float[1] y) {
        y = If(c) <then_branch = a () => (float[1] p) { p = Neg(t) },
                   else_branch = b () => (float[1] q) { q = Abs(u) u = Exp(x) }>
        t = Relu(x) }"""
    model = load(write(proto(text), tmp_path / "m.onnx"))
    onnx.checker.check_model(ir.to_proto(model))


@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize(
    "dtype", sorted(map(ir.DataType, onnx.helper.get_all_tensor_dtypes())), ids=str
)
def test_every_type_in_raw_and_typed_fields(tmp_path, dtype, raw):
    if dtype == ir.DataType.STRING:
        array = np.array([b"a", b""] * 9000, object)
    else:
        array = (np.arange(18001) % 2 + 1).astype(dtype.numpy())
    tensor = numpy_helper.from_array(array, "w")
    if not raw:
        tensor = helper.make_tensor("w", dtype, array.shape, array)
    model = proto("g (float x) => (float y) { y = lab.Op(x, w) }")
    model.graph.initializer.append(tensor)
    loaded = load(write(model, tmp_path / "m.onnx"))
    (written,) = onnx.load(save(loaded, tmp_path / "out.onnx")[0]).graph.initializer
    expected = ir.serde.deserialize_tensor(tensor).numpy().tolist()
    for found in (loaded.graph.initializers["w"].const_value, ir.serde.deserialize_tensor(written)):
        assert found.dtype == dtype and found.numpy().tolist() == expected


def test_sparse_weights_stay_sparse(tmp_path):
    values = numpy_helper.from_array(np.float32([5, 7]), "w")
    flat, pairs = ([1, 5], [[0, 0], [1, 1]])
    flat, pairs = (
        helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64(where)), [2, 3])
        for where in (flat, pairs)
    )
    model = proto("g (float[2,3] x) => (float[2,3] y) { s = Add(x, w) y = Add(s, c) }")
    model.graph.sparse_initializer.append(flat)
    model.graph.node.insert(0, helper.make_node("Constant", [], ["c"], sparse_value=pairs))
    loaded = load(write(model, tmp_path / "m.onnx"))
    written = onnx.load(save(loaded, tmp_path / "out.onnx")[0])
    assert list(written.graph.sparse_initializer) == [flat]
    assert written.graph.node[0] == model.graph.node[0]
    for variant in (model, loaded, written):
        assert run(variant, {"x": np.zeros((2, 3), "f")})[0].tolist() == [[5, 5, 0], [0, 7, 7]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (linear().SerializeToString()[:5000], "truncated"),
        (linear().SerializeToString()[:-3], "truncated"),
        (linear().SerializeToString()[:2], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS"),
        (b"\n <!DOCTYPE html><html></html>", "HTML"),
        (b"<html lang=en>", "HTML"),
        (b"\x14\0\0\0ORTM\0\0", ".ort"),
        (struct.pack("<Q", 2) + b"{}", "safetensors"),
        (b"PK\x03\x04zip", "PyTorch"),
        (b"Hello, world", "not an ONNX model"),
        (random.Random(0).randbytes(999), "not an ONNX model"),
        (TEXT.replace("Neg(x)", "Neg(x").encode(), "line: 3"),
        (TEXT.replace("[N] x", "[99999999999999999999] x").encode(), "ONNX text"),
        (TEXT.replace("Neg(x)", "Neg(z)").encode(), "reads z"),
        (TEXT.replace("y =", "z =").encode(), "output y"),
        (TEXT.replace("y =", "y = Abs(x) y =").encode(), "twice"),
        (TEXT.replace("Neg(x)", "Neg(z) z = Neg(y)").encode(), "cycle"),
        (TEXT.replace("Neg(x)", "Neg(y)").encode(), "cycle"),
        (f'{TEXT}<domain: "lab"> F (a) => (b) {{ b = lab.F(a) }}'.encode(), "cycle"),
        (nested(31).encode(), "limit of 30"),
        (nested(5000).encode(), "limit of 30"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_bad_file(tmp_path, content, cause):
    (tmp_path / "m.onnx").write_bytes(content)
    assert cause in refusal(tmp_path / "m.onnx")


def test_missing_file_and_folder(tmp_path):
    assert "no such file" in refusal(tmp_path / "m.onnx")
    assert "folder" in refusal(tmp_path)


def test_nesting_up_to_the_limit_and_past_it(tmp_path):
    model = onnx.parser.parse_model(nested(30))
    save(load(write(model, tmp_path / "m.onnx")), tmp_path / "out.onnx")
    graph = model.graph
    for _ in range(60):
        graph = (graph.node or [graph.node.add()])[0]
        graph = (graph.attribute or [graph.attribute.add(name="g", type=5)])[0].g
        graph.name = "deep"
    assert "limit of 30" in refusal(write(model, tmp_path / "m.onnx"))


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"location": "gone.bin"}, "gone.bin is missing"),
        ({"offset": "1"}, "w.bin is too short"),
        ({"length": "10"}, "declared size"),
        ({"offset": "-1"}, "invalid offset"),
        ({"location": "/w.bin"}, "absolute"),
        ({"location": "C:\\w.bin"}, "absolute"),
        ({"location": "../m/w.bin"}, "climbs out"),
        ({"location": "a\\..\\..\\w.bin"}, "climbs out"),
        ({"location": "."}, "not a file"),
        ({"location": ""}, "names no data file"),
    ],
)
def test_bad_external_data(tmp_path, entries, cause):
    assert cause in refusal(with_entries(tmp_path, **entries))


def test_data_link_that_leaves_the_folder(tmp_path):
    path = with_entries(tmp_path)
    os.symlink(path.with_name("w.bin").rename(tmp_path / "private"), path.with_name("w.bin"))
    assert "outside the folder" in refusal(path)


@pytest.mark.parametrize("dims", [[64, 65], [64, 63], [2**40, 2**40], [-64, -64]])
@pytest.mark.parametrize("raw", [True, False])
def test_declared_size_that_the_data_does_not_have(tmp_path, dims, raw):
    model = linear()
    if not raw:
        model.graph.initializer[0].CopyFrom(helper.make_tensor("w", 10, [64, 64], halves(64, 64)))
    model.graph.initializer[0].dims[:] = dims
    assert "size" in refusal(write(model, tmp_path / "m.onnx"))


def test_doc_string_in_a_local_encoding(tmp_path):
    model = linear()
    model.graph.node[0].doc_string = "Ren?"
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString().replace(b"Ren?", b"Ren\xe9"))
    assert load(tmp_path / "m.onnx").graph[0].doc_string == "Ren\\xe9"


def test_file_that_changes_under_a_loaded_model(tmp_path):
    model = load(write(linear(), tmp_path / "m.onnx"))
    write(linear(65), tmp_path / "m.onnx")
    with pytest.raises(InputError, match="has changed"):
        save(model, tmp_path / "out.onnx")


def test_a_mutated_file_is_refused_or_can_be_saved(tmp_path):
    rng, original, refused = random.Random(0), linear(2).SerializeToString(), 0
    for _ in range(200):
        data = bytearray(original)
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        (tmp_path / "m.onnx").write_bytes(data)
        try:
            save(load(tmp_path / "m.onnx"), tmp_path / "out.onnx")
        except InputError:
            refused += 1
    assert 0 < refused < 200
