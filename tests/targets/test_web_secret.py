"""The address of the loopback server is a secret, which other users could read on a command line."""

import psutil
import pytest

from onnx_preflight.targets.drivers.onnxruntime_web import Runner
from onnx_preflight.targets.hosts import CHROMIUM, NODE


@pytest.mark.parametrize("host", [NODE, CHROMIUM], ids=["node", "chromium"])
def test_it_is_on_no_command_line(host):
    runner = Runner(host, "wasm")
    try:
        runner.start()
        lines = [" ".join(child.cmdline()) for child in psutil.Process().children(recursive=True)]
        secret = runner._server.prefix.strip("/")
    finally:
        runner.stop()
    assert lines and not any(secret in line for line in lines)
