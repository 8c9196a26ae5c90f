"""Rewriting a folder loses no file and ships no secret."""

import os
import shutil
from pathlib import Path

import onnx
import pytest

import onnx_preflight as pf
from weight_support import files, linear, result, write

OLD = result(linear(seed=1))
SOURCE, OUT = Path("d"), Path("out")


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(linear(seed=1), SOURCE / "m.onnx", "m.onnx.data")


def rewrite(source=SOURCE, output=OUT):
    return pf.rewrite(source, output, verify=False)


@pytest.mark.parametrize("name", ["top.onnx", "top.pb", ".top"])
@pytest.mark.parametrize("source", ["d", "d/a/b", "d/a/b/m.onnx"])
def test_a_model_far_above_keeps_its_data(name, source):
    inner = write(linear(seed=1), SOURCE / "a/b/m.onnx", "m.onnx.data")
    (SOURCE / "a/b/m.onnx.data").unlink()
    top = write(linear(seed=1), SOURCE / "t.onnx", "a/b/m.onnx.data").rename(SOURCE / name)
    rewrite(source, source)
    assert result(top) == result(inner) == OLD


def test_a_link_from_another_subfolder_keeps_its_data():
    (SOURCE / "sub").mkdir()
    before = (SOURCE / "m.onnx.data").read_bytes()
    os.symlink("../m.onnx.data", SOURCE / "sub/w.bin")
    rewrite(SOURCE, SOURCE)
    assert (SOURCE / "sub/w.bin").read_bytes() == before and result(SOURCE / "m.onnx") == OLD


def test_the_owner_of_a_shared_data_file_keeps_its_name():
    shutil.copy(SOURCE / "m.onnx", SOURCE / "z.onnx")
    rewrite(SOURCE, SOURCE)
    assert set(files(SOURCE)) == {"m.onnx", "m.onnx.data", "z.onnx", "z.onnx.data"}
    assert result(SOURCE / "m.onnx") == result(SOURCE / "z.onnx") == OLD


@pytest.mark.parametrize("output", [OUT, SOURCE])
def test_a_model_by_another_name_still_runs(output):
    shutil.copy(SOURCE / "m.onnx", SOURCE / "b.pb")
    write(linear(seed=1), SOURCE / "own.onnx", "own.bin").rename(SOURCE / "own.pb")
    listings = []
    for _ in range(2):
        assert rewrite(output=output).ok
        assert [result(output / name) for name in ("m.onnx", "b.pb", "own.pb")] == [OLD] * 3
        listings.append(set(files(output)))
    assert listings[0] == listings[1]


def test_an_unrelated_file_stops_the_run_before_it_writes():
    (SOURCE / "README.md").write_text("the model")
    OUT.mkdir()
    (OUT / "README.md").write_text("the app")
    with pytest.raises(pf.InputError, match=r"README\.md: another file is there"):
        rewrite()
    assert files(OUT) == {"README.md": b"the app"}


def test_a_rerun_replaces_its_own_copies_until_they_are_edited():
    for text in ("first", "first", "other", "a third"):
        (SOURCE / "README.md").write_text(text)
        assert rewrite().ok and (OUT / "README.md").read_text() == text
    (OUT / "README.md").write_text("by hand")
    with pytest.raises(pf.InputError, match="README"):
        rewrite()
    assert (OUT / "README.md").read_text() == "by hand"


def test_an_equal_file_becomes_our_copy():
    """As in an output of 0.2.0, or one that was checked out."""
    OUT.mkdir()
    (OUT / "README.md").write_text("first")
    for text in ("first", "other"):
        (SOURCE / "README.md").write_text(text)
        assert rewrite().ok and (OUT / "README.md").read_text() == text


def test_a_rerun_into_a_checkout_knows_the_config_that_it_changed():
    write(linear(), SOURCE / "onnx/model.onnx", "model.onnx_data")
    (SOURCE / "config.json").write_text('{"model_type": "bert"}')
    rewrite(output="first")
    shutil.copytree("first", OUT, copy_function=shutil.copyfile)
    config = (OUT / "config.json").read_text()
    assert "use_external_data_format" in config
    assert rewrite().ok and (OUT / "config.json").read_text() == config
    (OUT / "config.json").write_text(config.replace("bert", "edited"))
    with pytest.raises(pf.InputError, match=r"config\.json"):
        rewrite()


def test_another_model_of_the_same_name_is_kept():
    other = '<ir_version: 8, opset_import: ["": 17]> g (float[1] a) => (float[1] b) { b = Neg(a) }'
    OUT.mkdir()
    onnx.save(onnx.parser.parse_model(other), OUT / "m.onnx")
    before = files(OUT)
    with pytest.raises(pf.InputError, match=r"m\.onnx: another file is there"):
        rewrite()
    assert files(OUT) == before

    assert rewrite(output="ours").ok  # an earlier output gives way to any new export
    shutil.copy(OUT / "m.onnx", SOURCE / "m.onnx")
    assert rewrite(output="ours").ok and onnx.load("ours/m.onnx").graph.output[0].name == "b"


def test_secrets_stay_behind():
    secrets = {".env", ".env.local", "sub/.netrc", "prod.env", "credentials.json", "token"}
    secrets |= {"secrets/db.txt", "api_keys.json", "openai-api-key.txt", "aws.credentials.csv"}
    (SOURCE / "secrets").mkdir()
    shipped = {"tokens.txt", "tokenizer.json", "added_tokens.json", "keys.txt", ".gitattributes"}
    (SOURCE / "sub").mkdir()
    for name in secrets | shipped:
        (SOURCE / name).write_text(name)
    (SOURCE / "deploy").write_text("-----BEGIN OPENSSH " + "PRIVATE KEY-----\nmade up\n")
    os.symlink(".env", SOURCE / "settings.txt")
    report = rewrite()
    assert report.ok and set(report.skipped) == secrets | {"deploy", "settings.txt"}
    assert set(files(OUT)) == shipped | {"m.onnx", "m.onnx.data"}


@pytest.mark.parametrize("folder", ["d", "hub/repo/snapshots/main"])
def test_nothing_from_outside_is_shipped(tmp_path, folder):
    source = Path(folder)
    write(linear(), source / "inside.onnx")
    write(linear(), tmp_path / "elsewhere" / "m.onnx")
    (tmp_path / "elsewhere" / "notes").write_text("private")
    Path("hub/repo/blobs").mkdir(parents=True)
    os.symlink(tmp_path / "elsewhere/notes", "hub/repo/blobs/1")
    links = {"a.txt": "elsewhere/notes", "b.txt": "hub/repo/blobs/1", "c.onnx": "elsewhere/m.onnx"}
    for name, target in links.items():
        os.symlink(tmp_path / target, source / name)
    report = rewrite(source)
    assert set(report.skipped) == {"a.txt", "b.txt"} and not set(links) & set(files(OUT))
    assert report.exit_status == 2 and "leads out" in str(report.models["c.onnx"].error)
    assert "inside.onnx" in files(OUT)
