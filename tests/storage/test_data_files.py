"""Data files have the names that loaders expect, and the shards that they came in."""

import os
import shutil

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnx_preflight as pf
from weight_support import external, files, halves, linear, proto, result, write

OLD = result(linear(seed=1))
WEIGHT = 64 * 64 * 4  # bytes


def chain(count=4):
    steps = " ".join(f"x{i + 1} = MatMul(x{i}, w{i})" for i in range(count))
    weights = {f"w{i}": halves(64, 64, seed=i).astype("f") for i in range(count)}
    text = f"g (float[N,64] x) => (float[N,64] y) {{ x0 = Neg(x) {steps} y = Neg(x{count}) }}"
    return proto(text, **weights)


def sharded(path, locations):
    model = chain(len(locations))
    for tensor, location in zip(model.graph.initializer, locations):
        onnx.external_data_helper.set_external_data(tensor, location)
    path.parent.mkdir(exist_ok=True)
    onnx.save(model, path)
    return path


def locations(path):
    return [entries["location"] for entries in external(path).values()]


def names(paths):
    return [path.name for path in paths]


@pytest.mark.parametrize(
    ("data", "output", "expected"),
    [
        ("model.onnx_data", "model.onnx", "model.onnx_data"),
        ("model.onnx_data", "small.onnx", "small.onnx_data"),
        ("model.onnx.data", "small.onnx", "small.onnx.data"),
        ("model.data", "small.onnx", "small.data"),
        ("exported.onnx_data", "small.onnx", "small.onnx_data"),
        ("weights.bin", "model.onnx", "weights.bin"),
        ("weights.bin", "small.onnx", "small.onnx.data"),
        ("model.onnx.463fb1dd.data", "model.onnx", "model.onnx.data"),
    ],
)
@pytest.mark.parametrize("folder", ["in", "out"])
def test_the_name_follows_the_output(tmp_path, folder, data, output, expected):
    source = write(linear(seed=1), tmp_path / "in" / "model.onnx", data)
    path = tmp_path / folder / output
    inputs = set() if folder == "out" or path == source else {"model.onnx", data}
    for _ in range(2):
        assert names(pf.save(pf.load(source), path)) == [output, expected]
        assert set(files(path.parent)) == {output, expected} | inputs
    assert result(onnx.load(path)) == result(source) == OLD


@pytest.mark.parametrize("reader", [pf.load, ir.load])
def test_shards_are_kept(tmp_path, reader):
    suffixes = ["_data_2", "_data", "_data_10", "_data", "_data_1"]
    source = sharded(tmp_path / "m.onnx", [f"m.onnx{suffix}" for suffix in suffixes])
    path, *data = pf.save(reader(source), tmp_path / "o.onnx")
    assert names(data) == ["o.onnx_data", "o.onnx_data_1", "o.onnx_data_2", "o.onnx_data_10"]
    assert locations(path) == [f"o.onnx{suffix}" for suffix in suffixes]
    assert result(path) == result(source)


def test_a_shard_that_loses_its_tensors_gets_another(tmp_path):
    model = pf.load(sharded(tmp_path / "m.onnx", ["m.onnx_data", "m.onnx_data_1", "m.onnx_data_1"]))
    weights = model.graph.initializers
    weights["w0"].replace_all_uses_with(weights["w1"])
    del weights["w0"]
    path, *data = pf.save(model, tmp_path / "m.onnx")
    assert sorted(locations(path)) == names(data) == ["m.onnx_data", "m.onnx_data_1"]


def test_a_file_for_each_tensor_becomes_one(tmp_path):
    path = sharded(tmp_path / "m.onnx", ["w0", "w1", "w2"])
    expected = result(path)
    pf.save(pf.load(path), path)
    assert set(files(tmp_path)) == {"m.onnx", "m.onnx.data"} and result(path) == expected


@pytest.mark.parametrize("name", [None, "w.bin", "{model}_data"])
def test_shard_size(tmp_path, name):
    model, path = pf.load(write(chain(5), tmp_path / "m.onnx")), tmp_path / "out" / "o.onnx"
    first = (name or "{model}.data").format(model="o.onnx")
    for size, count in (("16KiB", 5), (2 * WEIGHT + 1, 3), ("1GB", 1)):
        written = pf.save(model, path, shard_size=size, data_file=name)
        assert names(written[1:]) == [first, *(f"{first}_{i}" for i in range(1, count))]
        assert set(path.parent.iterdir()) == set(written) and result(path) == result(model)


def test_a_tensor_larger_than_a_shard_is_warned_of(tmp_path):
    with pf.collect_remarks() as remarks:
        written = pf.save(ir.from_proto(chain(2)), tmp_path / "o.onnx", shard_size=100)
    assert len(written) == 3 and "never split" in remarks[0].message


@pytest.mark.parametrize("reader", [pf.load, ir.load])
def test_bytes_that_two_initializers_share_are_written_once(tmp_path, reader):
    source = write(chain(2), tmp_path / "m.onnx", "m.onnx_data")
    model = onnx.load(source, load_external_data=False)
    first, second = model.graph.initializer
    second.ClearField("external_data")
    second.external_data.extend(first.external_data)
    path, data = pf.save(reader(write(model, source)), tmp_path / "o.onnx")
    assert data.stat().st_size == WEIGHT and result(path) == result(source)


def test_a_weight_that_is_cast_plain_and_transposed_is_written_twice(tmp_path):
    text = """g (float[N,64] x) => (float[N,64] y)
        { a = Cast<to=1>(w) t = Transpose(w) b = Cast<to=1>(t) h = MatMul(x, a) y = MatMul(h, b) }"""
    model = pf.load(write(proto(text, w=halves(64, 64)), tmp_path / "m.onnx", "m.onnx_data"))
    pf.PrecastWeightsPass()(model)
    assert result(pf.save(model, tmp_path / "o.onnx")[0]) == result(tmp_path / "m.onnx")


def test_a_name_that_a_backup_needs_is_avoided_and_warned_of(tmp_path):
    path = write(linear(seed=1), tmp_path / "m.onnx", "m.onnx_data")
    backup = shutil.copy(path, tmp_path / "backup.onnx")
    with pf.collect_remarks() as remarks:
        assert names(pf.save(pf.load(path), path)) == ["m.onnx", "m.onnx.data"]
    assert "m.onnx_data" in remarks[0].message and result(backup) == result(path) == OLD


def test_a_model_in_the_folder_above_keeps_its_data(tmp_path):
    path = write(linear(seed=1), tmp_path / "sub" / "m.onnx", "w.bin")
    (tmp_path / "sub" / "w.bin").unlink()
    above = write(linear(seed=1), tmp_path / "top.onnx", "sub/w.bin")
    model = pf.load(path)
    pf.PrecastWeightsPass()(model)
    pf.save(model, path)
    assert result(above) == result(path) == OLD


def test_a_model_in_the_folder_above_keeps_data_that_is_named_after_the_output(tmp_path):
    source = write(linear(seed=2), tmp_path / "in.onnx", "in.onnx.data")
    (tmp_path / "sub").mkdir()
    above = write(linear(seed=1), tmp_path / "m.onnx", "sub/m.onnx.data")
    pf.save(pf.load(source), tmp_path / "sub" / "m.onnx")
    assert result(above) == OLD != result(tmp_path / "sub" / "m.onnx")


def test_links_into_a_cache_are_replaced_and_the_cache_stays(tmp_path):
    write(linear(seed=1), tmp_path / "blobs" / "m.onnx", "m.onnx_data")
    before = files(tmp_path / "blobs")
    (tmp_path / "view").mkdir()
    for name in before:
        os.symlink(f"../blobs/{name}", tmp_path / "view" / name)
    path = tmp_path / "view" / "m.onnx"
    assert names(pf.save(pf.load(path), path)) == ["m.onnx", "m.onnx_data"]
    assert files(tmp_path / "blobs") == before and result(onnx.load(path)) == OLD


@pytest.mark.parametrize(
    "options",
    [
        *({"data_file": name} for name in ("m.onnx_data", "m.onnx", "o.onnx", "s.npz", "sub")),
        *({"data_file": name} for name in ("", "..", "../w.bin", "sub/w.bin", "w" * 300)),
        {"shard_size": "large"},
        {"shard_size": 0},
        {"external_data": True, "single_file": True},
    ],
    ids=lambda options: str(options)[:40],
)
def test_options_that_are_refused(tmp_path, options):
    model = pf.load(write(linear(), tmp_path / "m.onnx", "m.onnx_data"))
    np.savez(tmp_path / "s.npz", x=[1])
    (tmp_path / "sub").mkdir()
    before = files(tmp_path)
    with pytest.raises(pf.InputError):
        pf.save(model, tmp_path / "o.onnx", **options)
    assert files(tmp_path) == before
