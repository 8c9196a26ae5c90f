"""The configs of Transformers.js, Optimum and onnxruntime-genai follow the data files."""

import json
import os
import shutil
from pathlib import Path

import onnx
import pytest

import onnx_preflight as pf
from weight_support import external, files, halves, linear, proto, write

JS, COUNT = "transformers.js_config", "use_external_data_format"
SOURCE, OUT = Path("d"), Path("out")
DECODER = """g (int64[N] x) => (float[N,64] y) {
    wf = Cast<to=1>(w)  e = Gather(table, x)  y = MatMul(e, wf) }"""


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    SOURCE.mkdir()


def configure(name="config.json", **config):
    (SOURCE / name).write_text(json.dumps(config))


def read(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize(
    ("source", "output"), [("d", "out"), ("d", "d"), ("d/onnx/model.onnx", "d/onnx/model.onnx")]
)
def test_a_new_data_file_is_named_and_counted(source, output):
    write(linear(width=600), SOURCE / "onnx/model.onnx")
    configure(model_type="bert")
    folder = Path(Path(output).parts[0])
    for _ in range(2):
        pf.rewrite(source, output, verify=False)
        assert set(files(folder / "onnx")) == {"model.onnx", "model.onnx_data"}
        assert read(folder / "config.json") == {
            "model_type": "bert",
            JS: {COUNT: {"model.onnx": 1}},
        }


@pytest.mark.parametrize(
    ("before", "options", "after"),
    [
        (True, {}, True),
        ({"model": 1}, {}, {"model": 1}),
        (True, {"single_file": True}, {"model.onnx": 0, "other.onnx": True}),
        ({"model": 1}, {"single_file": True}, {"model": 1, "model.onnx": 0}),
        ({"model.onnx": 1}, {"shard_size": 4096}, {"model.onnx": 2}),
    ],
)
def test_each_form_of_the_count(before, options, after):
    model = proto(DECODER, w=halves(64, 64), table=halves(64, 64).astype("f"))
    path = write(model, SOURCE / "onnx/model.onnx", "model.onnx_data")
    write(model, SOURCE / "onnx/other.onnx", "other.onnx_data")
    configure(**{JS: {COUNT: before, "device_config": {"webgpu": {COUNT: before}}}})
    pf.rewrite(path, path, verify=False, **options)
    expected = {COUNT: after, "device_config": {"webgpu": {COUNT: after}}}
    assert read(SOURCE / "config.json")[JS] == expected


@pytest.mark.parametrize("output", ["out/model.onnx", "d/small/model.onnx", "d/model.onnx"])
def test_an_output_elsewhere_leaves_the_config(output):
    path = write(linear(width=600), SOURCE / "onnx/model.onnx")
    configure(**{JS: {}})
    assert pf.rewrite(path, output, verify=False).files[1].name == "model.onnx_data"
    assert read(SOURCE / "config.json") == {JS: {}}


def test_a_model_from_elsewhere_gets_the_name_that_is_fetched():
    path = write(linear(), Path("export/m.onnx"), "m.onnx.data")
    configure(model_type="bert")
    pf.rewrite(path, SOURCE / "onnx/model.onnx", verify=False)
    assert set(files(SOURCE / "onnx")) == {"model.onnx", "model.onnx_data"}
    assert read(SOURCE / "config.json")[JS] == {COUNT: {"model.onnx": 1}}


def test_optimum_gets_its_name_and_its_config_as_it_was():
    write(linear(width=600), SOURCE / "model.onnx")
    configure(model_type="bert")
    pf.rewrite(SOURCE, OUT, verify=False)
    assert set(files(OUT)) == {"config.json", "model.onnx", "model.onnx_data"}
    assert files(OUT)["config.json"] == files(SOURCE)["config.json"]


def test_a_name_that_the_loader_needs_is_not_given_up():
    path = write(linear(), SOURCE / "model.onnx", "model.onnx_data")
    shutil.copy(path, SOURCE / "model.bak")
    configure(model_type="bert")
    before = files(SOURCE)
    with pytest.raises(pf.InputError, match="onnx_data"):
        pf.rewrite(path, path, verify=False)
    assert files(SOURCE) == before


@pytest.fixture
def table():
    """A genai folder whose two models share two weights. Returns the bytes of the one that stays."""
    weights = {"w": halves(64, 64), "table": halves(64, 64, seed=1).astype("f")}
    path = write(proto(DECODER, **weights), SOURCE / "model.onnx", "model.onnx.data")
    shutil.copy(path, SOURCE / "mtp.onnx")
    entries = [
        {
            "name": name,
            "data_file": place["location"],
            "offset": place["offset"],
            "length": place["length"],
            "data_type": onnx.helper.np_dtype_to_tensor_dtype(weights[name].dtype),
            "shape": [64, 64],
        }
        for name, place in external(path).items()
    ]
    names = {"decoder": "model.onnx", "mtp": "mtp.onnx"}
    sections = {key: {"filename": n, "shared_initializers": entries} for key, n in names.items()}
    configure("genai_config.json", model={"type": "llama", **sections})
    return weights["table"].tobytes()


def shared(folder, section):
    """The bytes with which genai would override each weight."""
    found = {}
    for entry in read(folder / "genai_config.json")["model"][section]["shared_initializers"]:
        data = (folder / entry["data_file"]).read_bytes()
        found[entry["name"]] = data[int(entry["offset"]) :][: int(entry["length"])]
    return found


@pytest.mark.parametrize("output", [OUT, SOURCE])
def test_genai_offsets_follow_the_weights(table, output):
    for _ in range(2):
        assert pf.rewrite(SOURCE, output, verify=False).ok
        assert shared(output, "decoder") == shared(output, "mtp") == {"table": table}
        model = read(output / "genai_config.json")["model"]
        assert model["decoder"]["shared_initializers"] == model["mtp"]["shared_initializers"]


@pytest.mark.parametrize("single_file", [False, True])
def test_genai_offsets_follow_one_model(table, single_file):
    (SOURCE / "mtp.onnx").unlink()
    pf.rewrite(SOURCE / "model.onnx", SOURCE / "model.onnx", verify=False, single_file=single_file)
    assert shared(SOURCE, "decoder") == ({} if single_file else {"table": table})


def test_genai_offsets_are_right_after_each_rename(table, monkeypatch):
    before, replace, seen = shared(SOURCE, "decoder"), os.replace, []

    def watched(source, target):
        replace(source, target)
        seen.append(shared(SOURCE, "decoder").items() <= before.items())

    monkeypatch.setattr(os, "replace", watched)
    pf.rewrite(SOURCE, SOURCE, verify=False)
    assert seen and all(seen)
