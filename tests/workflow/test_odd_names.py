"""File names that are not UTF-8, and names with control characters."""

import os
import sys

import onnx
import pytest

import onnx_preflight as pf
from onnx_preflight.cli import main
from weight_support import external, linear, write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")

LATIN1 = os.fsdecode(b"caf\xe9")
HOSTILE = "a\x1b[2J\x9b\u202e[red]"


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "line",
    [
        "rewrite {0}/{0}.onnx -o {0}/{0}2.onnx",
        "rewrite {0}/{0}.onnx -o {0}/{0}.onnx --json --data-file {{model}}_data",
        "rewrite {0}/{0}.onnx -o {0}/{0}.ort",
        "rewrite {0}/{0}.onnx -o {0}/{0}2.onnx --weights prepacked --no-verify",
        "rewrite {0} -o {0}2 --no-verify",
        "check {0}/{0}.onnx",
        "plan {0}/{0}.onnx --dim N=1",
    ],
)
def test_names_that_are_not_utf8(capsys, tmp_path, line):
    write(linear(), tmp_path / "d" / "m.onnx", "w.bin").rename(f"d/{LATIN1}.onnx")
    os.rename("d", LATIN1)
    status = main(line.format(LATIN1).split())
    printed, errors = capsys.readouterr()
    assert status == line.startswith("check")  # which finds the cast weight
    assert not errors and "not settled" not in printed


def test_a_data_location_that_is_not_utf8(tmp_path):
    path = write(linear(), tmp_path / "m.onnx", "w.bin")
    path.write_bytes(path.read_bytes().replace(b"w.bin", b"\xe9.bin"))
    with pytest.raises(pf.InputError, match="not UTF-8"):
        pf.load(path)


@pytest.mark.parametrize("source", ["d/m.onnx", "d"])
def test_nothing_printed_has_a_control_character(capsys, tmp_path, source):
    write(linear(), tmp_path / "d" / "m.onnx")
    write(linear(), tmp_path / "d" / f"{HOSTILE}.onnx")
    output = f"{HOSTILE}.onnx" if source.endswith(".onnx") else "out"
    flags = ["--target", "web", "--external-data", "--no-verify", "-v"]
    assert main(["rewrite", source, "-o", output, *flags]) == 0
    with pytest.raises(SystemExit):
        main(["check", source, HOSTILE])
    printed = "".join(capsys.readouterr())
    assert "externalData" in printed and printed.replace("\n", "").isprintable()
    assert external(next(tmp_path.glob("out/a*.onnx"), output))


@pytest.mark.parametrize("name", ["g\x01", "g\0", "a\r\nb", HOSTILE])
def test_any_name_survives_as_text(tmp_path, name):
    model = linear(width=2)
    model.graph.name = model.graph.node[0].name = name
    pf.save(pf.load(write(model, tmp_path / "m.onnx")), "m.onnxtxt")
    graph = onnx.load(pf.save(pf.load("m.onnxtxt"), "back.onnx")[0]).graph
    assert graph.name == graph.node[0].name == name
