"""What the benchmarks share: plain ONNX Runtime sessions, comparisons and tables."""

import os
import subprocess
import sys
import tempfile

import numpy as np
import onnx
import onnxruntime as ort

from onnx_preflight.graph import RANDOM_OPS


def exact_session(model):
    """A session in which equal graphs give equal bits, for a proto or a path."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return ort.InferenceSession(source, options, ["CPUExecutionProvider"])


def seeded(path):
    """A model whose random ops repeat."""
    proto = onnx.load(path)
    for node in proto.graph.node:
        if node.op_type in RANDOM_OPS - {"Dropout"}:
            node.attribute.append(onnx.helper.make_attribute("seed", 1.0))
    return proto


def same_bits(a, b):
    if isinstance(a, list):
        return isinstance(b, list) and len(a) == len(b) and all(map(same_bits, a, b))
    if not isinstance(a, np.ndarray) or not isinstance(b, np.ndarray):
        return type(a) is type(b) and a == b
    if a.dtype != b.dtype or a.shape != b.shape:
        return False
    return a.tolist() == b.tolist() if a.dtype == object else a.tobytes() == b.tobytes()


def print_row(*cells, header=False):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    if header:
        print("|---" * len(cells) + "|")


# A child's peak starts from its parent's, so a small process in between starts the command.
_LAUNCHER = """import os, subprocess, sys, time
began = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
print(time.perf_counter() - began, usage.ru_maxrss, os.waitstatus_to_exitcode(status))"""


def timed(command, statuses=(0,)):
    """Seconds and peak MiB of a whole process. Needs Linux or macOS."""
    env = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    launch = [sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)]
    with tempfile.TemporaryDirectory() as cwd:  # some peers leave files there
        done = subprocess.run(launch, env=env, cwd=cwd, capture_output=True, text=True, check=True)
    seconds, peak, status = done.stdout.split()
    if int(status) not in statuses:
        raise RuntimeError(f"{command} exited with {status}: {done.stderr[-500:]}")
    return float(seconds), int(peak) / 2 ** (20 if sys.platform == "darwin" else 10)
