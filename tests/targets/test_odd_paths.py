"""Each runtime gets to read a model whose path is not UTF-8."""

import os
import sys

import pytest

import onnx_preflight as pf
from weight_support import linear, write


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
@pytest.mark.parametrize("target", ["tract", "mnn", "openvino", "web"])
def test_the_result_is_verified_there(tmp_path, target):
    name = os.fsdecode(b"caf\xe9")
    source = write(linear(), tmp_path / "m.onnx", "m.onnx.data")
    report = pf.rewrite(source, tmp_path / name / f"{name}.onnx", target=target, dims={"N": 2})
    assert report.verification.target.verdict in ("identical", "close")
