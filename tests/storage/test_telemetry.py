"""Where saving needs ONNX Runtime in our own process, its telemetry is off."""

import os
import subprocess
import sys

import pytest

from weight_support import linear, write

# Stops before the import unless the variable is set, and lists the native calls that follow it.
WATCHED_REWRITE = """
import os, sys

def before_import(event, args):
    if event == "import" and args[0].startswith("onnxruntime"):
        assert os.environ.get("ORT_DISABLE_TELEMETRY") == "1", "telemetry is on"

def on_call(frame, event, function):
    if event == "c_call" and function.__name__ == "disable_telemetry_events":
        print("events off")

sys.addaudithook(before_import)
import onnx_preflight.runtime
from onnx_preflight import rewrite
assert "onnxruntime" not in sys.modules
sys.setprofile(on_call)
rewrite(sys.argv[1], sys.argv[2], verify=False)
"""


@pytest.mark.parametrize(
    ("width", "name"), [(256, "cast_by_the_runtime.onnx"), (8, "saved_by_the_runtime.ort")]
)
def test_telemetry_is_off(tmp_path, width, name):
    source = write(linear(width), tmp_path / "m.onnx")
    env = {key: value for key, value in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"}
    argv = [sys.executable, "-c", WATCHED_REWRITE, source, tmp_path / name]
    done = subprocess.run(argv, env=env, capture_output=True, text=True, timeout=120, check=False)
    assert (done.returncode, done.stdout.strip()) == (0, "events off"), done.stderr
