"""Install releases of ONNX Runtime beside the current one, where `--target ort-1.N` finds them.

Usage: python benchmarks/old_runtimes.py 1.16 1.20
"""

import os
import subprocess
import sys

from onnx_preflight.targets import find_release, install_arguments


def installed(release):
    """The folder to put on the import path, or None if pip has no wheel for this Python."""
    if find_release(release) is None:
        pip = [sys.executable, "-m", "pip", "install", "-q", "--only-binary", ":all:"]
        subprocess.run([*pip, *install_arguments(release)], check=False)
    return find_release(release)


def python_in(release, *arguments):
    """What Python prints when it imports that release as `onnxruntime`."""
    folder = installed(release)
    if folder is None:
        raise SystemExit(f"ONNX Runtime {release} cannot be installed; 1.16 needs Python 3.11")
    env = {**os.environ, "PYTHONPATH": str(folder), "ORT_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(f"{name}: {installed(name) or 'not installed, so its tests will be skipped'}")
