"""A folder of models, configs and tokenizers, through each command."""

import json
import os
import shutil

import onnx
import pytest

import onnx_preflight as pf
from onnx_preflight.cli import main
from weight_support import files, linear, proto, result, write

GATE = """g (float[T] x, bool flag) => (float[T] y) { y = If(flag) <
    then_branch = a () => (float[T] p) { p = Neg(x) },
    else_branch = b () => (float[T] q) { q = Abs(x) }> }"""
REWRITTEN = {"onnx", "onnx/linear.onnx", "onnx/linear.onnx_data", "gate.onnx"}
OTHERS = {"config.json", ".gitattributes", "onnx/notes.txt"}
QUICK = "--no-verify"


@pytest.fixture(autouse=True)
def repo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "repo"
    write(linear(seed=1), folder / "onnx" / "linear.onnx", "linear.onnx_data")
    write(proto(GATE), folder / "gate.onnx")
    for name in (*OTHERS, ".git/config", ".cache/huggingface/m.onnx", "__pycache__/a.pyc"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    return folder


def command(capsys, line):
    status = main(line.split())
    return status, *capsys.readouterr()


def test_rewrite_then_verify_and_check(capsys, tmp_path, repo):
    before = files(repo)
    status, printed, _ = command(capsys, "rewrite repo -o out/")
    assert status == 0 and printed.count("identical, proven") == 2 and files(repo) == before
    written = files(tmp_path / "out")
    assert set(written) == REWRITTEN | OTHERS
    assert all(written[name] == before[name] for name in OTHERS)
    assert result(tmp_path / "out/onnx/linear.onnx") == result(linear(seed=1))

    status, printed, _ = command(capsys, "verify repo out --prove-only --json")
    models = json.loads(printed)["models"]
    assert status == 0 and list(models) == ["gate.onnx", "onnx/linear.onnx"]
    assert {entry["report"]["verdict"] for entry in models.values()} == {"identical"}
    assert command(capsys, "check out")[0] == 0


def test_check_gives_the_worst_status(capsys, repo):
    write(linear(width=600), repo / "wide.onnx")
    status, printed, _ = command(capsys, "check repo")
    assert status == 1 and "1 cast-weights" in printed
    assert "Fix:" in command(capsys, "check repo -v")[1]
    (repo / "broken.onnx").write_text("version https://git-lfs")
    report = pf.check("repo")
    assert report.exit_status == 2 and not report and report.models["gate.onnx"].report.ok


def test_one_failure_does_not_stop_the_rest(capsys, tmp_path, repo):
    (repo / "broken.onnx").write_bytes(b"")
    (repo / "broken.onnx_data").write_bytes(b"weights")
    write(proto("g (float[2] x) => (float[2] y) { y = lab.Unknown(x) }"), repo / "custom.onnx")
    status, printed, errors = command(capsys, "rewrite repo -o out")
    assert status == 3 and "failed" in printed and "not written: unverified" in printed
    assert [line.split(": ")[1] for line in errors.splitlines()] == ["broken.onnx", "custom.onnx"]
    assert set(files(tmp_path / "out")) == REWRITTEN | OTHERS


def test_verify_reports_different_missing_and_extra_models(capsys, repo):
    other = shutil.copytree(repo, "other")
    write(proto(GATE.replace("Neg", "Relu")), repo / "gate.onnx")
    write(linear(), repo.with_name(other) / "extra.onnx")
    status, printed, _ = command(capsys, "verify repo other --save-input bad.npz")
    assert status == 1 and "skipped extra.onnx" in printed and os.path.exists("bad.npz")
    os.remove("other/gate.onnx")
    assert pf.verify("repo", "other", prove_only=True).exit_status == 2


def test_names_apply_where_they_exist(capsys):
    flags = "--dim N=3 --dim T=1..9 --set flag=true"
    assert command(capsys, f"rewrite repo -o out {flags} {QUICK}")[0] == 0
    (x,) = onnx.load("out/onnx/linear.onnx").graph.input
    assert x.type.tensor_type.shape.dim[0].dim_value == 3
    assert [node.op_type for node in onnx.load("out/gate.onnx").graph.node] == ["Neg"]
    assert command(capsys, f"verify repo out {flags} --prove-only")[0] == 0


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("rewrite repo -o out --dim Z=1", "their dims are T, N"),
        ("rewrite repo -o out --dim N=T+1", "dim N and T"),
        ("rewrite repo -o out --set nothing=1", "input nothing"),
        ("rewrite repo -o out --outputs nothing", "output nothing"),
        ("rewrite repo -o out --skip nothing", "nothing"),
        ("rewrite repo -o out.onnx", "give a folder"),
        ("rewrite repo --output=", "give a folder"),
        ("rewrite repo -o repo/config.json", "give a folder"),
        ("rewrite repo/.git -o out", "no .onnx file"),
        ("verify repo repo/gate.onnx", "two folders"),
        ("verify repo/gate.onnx repo", "it is a folder"),
        ("plan repo", "it is a folder; give the model's file"),
    ],
)
def test_one_message_and_nothing_written(capsys, tmp_path, line, cause):
    before = files(tmp_path)
    status, printed, errors = command(capsys, line)
    (message,) = errors.splitlines()
    assert (status, printed) == (2, "") and cause in message and files(tmp_path) == before


def test_an_axis_is_pinned_where_it_is_open(repo):
    write(proto("g (float[1] x) => (float[1] y) { y = Neg(x) }"), repo / "one_step.onnx")
    assert pf.rewrite(repo, "out", dims=["x:0=16"], verify=False).ok
    assert onnx.load("out/gate.onnx").graph.input[0].type.tensor_type.shape.dim[0].dim_value == 16


def test_a_file_that_only_has_a_models_stem_is_copied(repo):
    (repo / "gate.data").write_text("1, 2, 3")
    assert "gate.data" in pf.rewrite(repo, "out", verify=False).copied


def test_in_place(repo):
    os.symlink("gate.onnx", repo / "latest.onnx")
    before = set(files(repo))
    report = pf.rewrite(repo, "repo", dims={"T": 2}, verify=False)
    assert report.ok and not report.copied and set(files(repo)) == before
    assert result(repo / "onnx/linear.onnx") == result(linear(seed=1))
    assert report.models["onnx/linear.onnx"].report.nodes_after == 1


def test_an_output_inside_the_input_is_no_input(repo):
    for _ in range(2):
        assert pf.rewrite(repo, repo / "small", verify=False).ok
    assert set(files(repo / "small")) == REWRITTEN | OTHERS
    assert len(pf.verify(repo, repo / "small", prove_only=True).models) == 2


def test_an_output_that_would_overwrite_the_input_is_refused(tmp_path, repo):
    write(linear(), repo / "repo" / "gate.onnx")
    with pytest.raises(pf.InputError, match="a file of the input"):
        pf.rewrite(repo, tmp_path)


def test_the_links_of_a_snapshot_become_files(tmp_path, repo):
    snapshot = tmp_path / "hub" / "snapshots" / "main"
    (snapshot / "onnx").mkdir(parents=True)
    (tmp_path / "hub" / "blobs").mkdir()
    for number, name in enumerate((REWRITTEN | OTHERS) - {"onnx"}):
        blob = shutil.copy(repo / name, tmp_path / "hub" / "blobs" / str(number))
        os.symlink(os.path.relpath(blob, (snapshot / name).parent), snapshot / name)
    os.symlink(".", snapshot / "loop")
    report = pf.rewrite(snapshot, "out", verify=False)
    assert report.ok and list(report.skipped) == ["loop"]
    assert set(files(tmp_path / "out")) == REWRITTEN | OTHERS
    assert not any(path.is_symlink() for path in (tmp_path / "out").rglob("*"))


def test_each_model_gets_its_own_data_file(capsys, repo):
    write(linear(), repo / "inline.onnx")
    assert "{model}" in command(capsys, "rewrite repo -o out --data-file w.bin")[2]
    status, printed, _ = command(capsys, f"rewrite repo -o out --data-file {{model}}_data {QUICK}")
    assert status == 0 and "inline.onnx: one file became two" in printed
    assert os.path.exists("out/inline.onnx_data")


@pytest.mark.parametrize("flag", ["--external-data", "--shard-size 1GB", "--data-file o.onnx.data"])
def test_the_summary_says_when_one_file_becomes_two(capsys, repo, flag):
    write(linear(), repo / "inline.onnx")
    status, printed, _ = command(capsys, f"rewrite repo/inline.onnx -o o.onnx {flag} {QUICK}")
    assert status == 0 and "one file became two" in printed and os.path.exists("o.onnx.data")
    assert "became" not in command(capsys, f"rewrite o.onnx -o o.onnx {QUICK}")[1]
