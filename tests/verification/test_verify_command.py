import json
import re

import onnx_ir as ir
import pytest

from onnx_preflight.cli import main
from support import parse

TEXT = """g (float[B,N] x) => (float[B,N] y)
{ r = RandomUniformLike(x) [act] a = Softmax(x) y = Add(a, r) }"""


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    ir.save(parse(TEXT), "a.onnx")
    ir.save(parse(TEXT.replace("Softmax", "Softmax<axis=0>")), "b.onnx")
    ir.save(parse(TEXT.replace("Softmax", "lab.Nope")), "custom.onnx")
    return lambda line: (main(["verify", *line.split()]), *capsys.readouterr())


def test_identical(run):
    status, out, err = run("a.onnx a.onnx --dim N=2..9 --memory-limit 2GiB")
    assert (status, err) == (0, "") and out.startswith("identical: ")
    assert re.search(r"N = 2\b.*\b9\n", out) and max(map(len, out.splitlines())) <= 80


def test_a_difference_replays_from_its_file(run):
    status, out, _ = run("a.onnx b.onnx --seed 3 --json")
    first = json.loads(out)["first_difference"]
    assert (status, first["node"], first["value"]) == (1, "act", "a")
    status, out, _ = run(f"a.onnx b.onnx --seed 3 --json --inputs {first['input_file']}")
    assert (status, json.loads(out)["runs"], json.loads(out)["first_difference"]) == (1, 1, first)


def test_a_difference_reads_well(run, tmp_path):
    status, out, _ = run("a.onnx b.onnx --save-input bugs/one.npz")
    assert status == 1 and "jump at     act" in out and "--inputs bugs/one.npz" in out
    assert (tmp_path / "bugs" / "one.npz").exists() and max(map(len, out.splitlines())) <= 80


def test_could_not_verify(run):
    status, out, _ = run("custom.onnx custom.onnx")
    assert status == 3 and out.startswith("unverified: ") and "Nope" in out


@pytest.mark.parametrize("line", ["a.onnx gone.onnx", "a.onnx b.onnx --inputs a.onnx"])
def test_bad_input_is_one_line(run, line):
    status, out, err = run(line)
    assert (status, out, len(err.splitlines())) == (2, "", 1)
