"""Each graph in graphs/check says in its header what `check` must make of it."""

import json
import re
import shlex

import onnx.parser
import pytest

from onnx_preflight.cli import main
from support import ROOT

GRAPHS = sorted((ROOT / "tests" / "graphs" / "check").glob("*.onnxtxt"))
LISTS = {
    "finding": ["findings"],
    "requirement": ["requirements"],
    "mention": ["findings", "warnings"],
}


@pytest.mark.parametrize("path", GRAPHS, ids=lambda path: path.stem)
def test_the_report_is_as_expected(path, capsys):
    onnx.parser.parse_model(path.read_text())  # an old parser skips the test here
    header = dict(re.findall(r"^# (expect|flags): (.*)", path.read_text(), re.MULTILINE))
    status = main(["check", str(path), "--json", *shlex.split(header.get("flags", ""))])
    report = json.loads(capsys.readouterr().out)
    expected, _, word = header["expect"].partition(" ")
    assert status == int(bool(report["findings"]))
    if expected == "clean":
        assert report["findings"] == report["warnings"] == []
    else:
        assert word in json.dumps([report[name] for name in LISTS[expected]])
    if expected == "requirement":
        assert report["findings"] == [] and word in " ".join(report["contract"])
