"""A standard stream that is full or closed is never taken for a verdict."""

import shlex
import subprocess
import sys

import pytest

from weight_support import linear, result, write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")


@pytest.fixture
def shell(tmp_path):
    write(linear(), tmp_path / "m.onnx")

    def run(line):
        line = f"{shlex.quote(sys.executable)} -m onnx_preflight {line}"
        return subprocess.run(line, shell=True, cwd=tmp_path, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(
    "line", ["check m.onnx >/dev/full", "check m.onnx --json >&-", "--help >/dev/full"]
)
def test_a_report_that_cannot_be_printed(shell, line):
    done = shell(line)
    (message,) = done.stderr.splitlines()
    assert done.returncode == 2 and message.startswith("error: cannot print to standard output")


@pytest.mark.parametrize("line", ["check gone.onnx 2>/dev/full", "check 2>/dev/full", "check 2>&-"])
def test_an_error_that_cannot_be_printed(shell, line):
    done = shell(line)
    assert (done.returncode, done.stdout) == (2, "")


def test_rewrite_needs_neither_input_nor_error_stream(shell, tmp_path):
    assert shell("rewrite m.onnx -o out.onnx <&- 2>&-").returncode == 0
    assert result(tmp_path / "out.onnx") == result(tmp_path / "m.onnx")


def test_output_that_the_report_is_sent_to(shell):
    done = shell("rewrite m.onnx -o out.onnx >out.onnx")
    assert done.returncode == 2 and "standard stream" in done.stderr
