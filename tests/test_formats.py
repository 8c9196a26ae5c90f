"""What releases 0.1.0 (format 1) and 0.2.0 (format 2) stored opens whole."""

import shutil

import numpy as np
import onnx
import pytest

import onnx_preflight as pf
from common import same_bits
from onnx_preflight.dims import DimRange, stored_dims
from support import ROOT, op_types, parse, run

FEED = {"x": np.random.default_rng(0).normal(size=(2, 5, 32)).astype(np.float32)}


TARGETS = ["openvino", "tract", "mnn", "web", "webgpu"]
# For each folder of stored files: each model in it, and the one that it was made from.
FORMAT1 = dict.fromkeys(["ranges.onnx", "lazy.onnx", "prepacked.onnx"], "source.onnx")
FORMAT2 = FORMAT1 | {"tied.onnx": "tables.onnx"} | {f"{t}.onnx": "indices.onnx" for t in TARGETS}
FORMATS = {"format1": FORMAT1, "format2": FORMAT2}


@pytest.fixture(params=FORMATS)
def stored(request, tmp_path):
    return shutil.copytree(ROOT / "tests" / request.param, tmp_path / "stored")


@pytest.mark.parametrize(
    ("stored", "name", "source"),
    [(folder, *pair) for folder, models in FORMATS.items() for pair in models.items()],
    indirect=["stored"],
)
def test_a_model_is_read_rewritten_and_checked(stored, name, source):
    expected = run(stored / source, FEED)
    pf.save(pf.load(stored / name), stored / "copy.onnx")
    report = pf.rewrite(stored / name, stored / "again.onnx")
    assert report.verification.verdict == "identical"
    assert same_bits(run(stored / "copy.onnx", FEED), expected)
    assert same_bits(run(stored / "again.onnx", FEED), expected)
    assert pf.check(stored / name).findings == []


@pytest.mark.parametrize("stored", ["format2"], indirect=True)
def test_shards_and_the_marks_of_folding_are_kept(stored):
    def grown(path):
        weights = onnx.load(path).graph.initializer
        return [w.dims for w in weights for p in w.metadata_props if p.key.endswith(".grown")]

    path = stored / "tied.onnx"
    files, marks = set(stored.glob("tied*")), grown(path)
    assert set(pf.rewrite(path, path, verify=False).files) == files == set(stored.glob("tied*"))
    assert len(files) == 3 and marks and grown(path) == marks


@pytest.mark.parametrize("stored", ["format2"], indirect=True)
@pytest.mark.parametrize("target", TARGETS)
def test_the_output_for_a_target_keeps_its_ranges(stored, target):
    path = stored / f"{target}.onnx"
    pf.rewrite(path, path, target=target, verify=False)
    assert stored_dims(pf.load(path)) == {"B": DimRange(1, 4), "T": DimRange(1, 512)}
    assert same_bits(run(path, FEED), run(stored / "indices.onnx", FEED))


def test_dim_ranges_are_read_and_kept(stored):
    ranges = {"B": DimRange(1, 4), "T": DimRange(2, 32_000, rate=16_000.0)}
    assert stored_dims(pf.load(stored / "ranges.onnx")) == ranges
    assert pf.plan(stored / "ranges.onnx").sizes == {"B": 4, "T": 32_000}
    pf.rewrite(stored / "ranges.onnx", stored / "again.onnx", verify=False)
    assert stored_dims(pf.load(stored / "again.onnx")) == ranges


@pytest.mark.parametrize("renamed", [False, True])
def test_lazy_weights_are_recognized(stored, renamed):
    model = pf.load(stored / "lazy.onnx")
    for number, node in enumerate(model.graph if renamed else ()):
        node.name = f"node{number}"
    assert pf.check(model).findings == []
    assert not pf.LazyWeightsPass()(model).modified
    assert "ReduceSum" in op_types(model)
    pf.pipeline(weights="precast")(model)
    assert not {"Cast", "ReduceSum", "Reshape"} & set(op_types(model))
    assert same_bits(run(model, FEED), run(stored / "source.onnx", FEED))


def test_a_prepacked_data_file_is_replaced_without_leftovers(stored):
    path = stored / "prepacked.onnx"
    report = pf.rewrite(path, path, weights="prepacked", verify=False)
    assert set(stored.glob("prepacked*")) == set(report.files)
    weights = onnx.load(path, load_external_data=False).graph.initializer
    assert any(entry.key.startswith("prepacked") for w in weights for entry in w.external_data)
    assert same_bits(run(path, FEED), run(stored / "source.onnx", FEED))


def test_a_saved_input_replays(stored):
    inputs = "float[N] x, seq(float[M]) rows, string[2] words, bfloat16[2] half"
    a, b = (parse(f"g ({inputs}) => (float[N] y) {{ y = {op}(x) }}") for op in ("Neg", "Abs"))
    difference = pf.verify(a, b, inputs=stored / "failing.npz").first_difference
    assert difference.inputs["x"].tolist() == pytest.approx([-0.9873073, 0.89843315])
    assert [row.shape for row in difference.inputs["rows"]] == [(1,)] * 3
    assert difference.inputs["words"].tolist() == ["a", "two words"]
    assert difference.inputs["half"].view(np.uint16).tolist() == [0x3F41, 0x3F6E]
