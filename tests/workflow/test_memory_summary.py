"""`rewrite` tells the memory before and after, wherever the sizes are bounded."""

import json

import pytest

import onnx_preflight as pf
from onnx_preflight.cli import main
from support import ROOT

MEL = ROOT / "models" / "mel_frontend.onnxtxt"


@pytest.mark.parametrize("dim", ["N=..300s@16kHz", "N=4800000"])
@pytest.mark.parametrize("name", ["out.onnx", "out.ort"])
def test_the_figures_are_those_of_plan(dim, name, tmp_path):
    report = pf.rewrite(MEL, tmp_path / name, dims=[dim], verify=False)
    assert report.memory_before == pf.plan(MEL, dims=[dim]).ort_peak_bytes
    onnx = pf.rewrite(MEL, tmp_path / "twin.onnx", dims=[dim], verify=False).files[0]
    assert report.memory_after == pytest.approx(pf.plan(onnx).ort_peak_bytes, rel=0.001)


def test_without_a_bound_there_are_none(tmp_path, capsys):
    main(["rewrite", str(MEL), "-o", str(tmp_path / "out.onnx"), "--no-verify", "--json"])
    printed = json.loads(capsys.readouterr().out)
    assert (printed["memory_before"], printed["memory_after"]) == (None, None)


def test_a_stored_range_is_enough(tmp_path, capsys):
    pf.rewrite(MEL, tmp_path / "ranged.onnx", dims=["N=..16000"], verify=False)
    main(
        ["rewrite", str(tmp_path / "ranged.onnx"), "-o", str(tmp_path / "out.onnx"), "--no-verify"]
    )
    (line,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("memory")]
    assert " MiB -> " in line
