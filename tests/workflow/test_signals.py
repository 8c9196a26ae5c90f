"""A signal that asks the command to end leaves nothing behind."""

import os
import signal
import subprocess
import sys

import pytest

from weight_support import files, linear, write

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals")

# Sends itself the signal as the staged model is about to be put in place, and again while it clears.
PROGRAM = """
import os, sys
from onnx_preflight.cli import run
number = int(sys.argv.pop())
def hook(event, args):
    if event in ("os.rename", "shutil.rmtree") and ".staging" in str(args[0]):
        os.kill(os.getpid(), number)
sys.addaudithook(hook)
sys.exit(run())
"""


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_nothing_is_left(tmp_path, name):
    number = getattr(signal, name)
    write(linear(), tmp_path / "m.onnx", "m.onnx.data")
    before = files(tmp_path)
    ended = subprocess.run(
        [
            sys.executable,
            "-c",
            PROGRAM,
            "rewrite",
            "m.onnx",
            "-o",
            "m.onnx",
            "--no-verify",
            str(number.value),
        ],
        cwd=tmp_path,
        capture_output=True,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
        check=False,
    )
    assert (ended.returncode, ended.stderr) == (128 + number, b"error: interrupted\n")
    assert files(tmp_path) == before
