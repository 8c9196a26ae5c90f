"""The peak memory of `compare`, with its worker, over that of one process with both sessions.

    python benchmarks/compare_memory.py DECODER.onnx

The decoder is an Optimum export with a cache, such as SmolLM2. B is its dynamic int8 copy.
"""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import psutil

from common import print_row

TOKENS = 64
LIMIT = 1.5
_QUANTIZE = """import sys; from onnxruntime.quantization import quantize_dynamic
quantize_dynamic(*sys.argv[1:])"""
_SESSIONS = """import sys, numpy, onnxruntime
sessions = [onnxruntime.InferenceSession(path) for path in sys.argv[1:3]]
results = [session.run(None, dict(numpy.load(sys.argv[3]))) for session in sessions]"""


def peak(*arguments):
    """Seconds, and the most MiB that a Python process and its children held at one time."""
    began, most = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            most = max(most, sum(p.memory_info().rss for p in (process, *process.children(True))))
        time.sleep(0.02)
    assert process.returncode in (0, 1)
    return time.perf_counter() - began, most / 2**20


def save_samples(model, folder, count):
    ports = onnx.load(model, load_external_data=False).graph.input
    shapes = {port.name: [d.dim_value for d in port.type.tensor_type.shape.dim] for port in ports}
    caches = {n: np.zeros([1, *s[1:]], np.float32) for n, s in shapes.items() if len(s) == 4}
    rest = {"attention_mask": np.ones((1, TOKENS), int), "position_ids": np.arange(TOKENS)[None]}
    paths = [folder / f"{number}.npz" for number in range(count)]
    for seed, path in enumerate(paths):
        ids = np.random.default_rng(seed).integers(100, 20_000, (1, TOKENS))
        np.savez(path, input_ids=ids, **rest, **caches)
    return paths


def main(a):
    with tempfile.TemporaryDirectory() as scratch:
        b = Path(scratch, "b.onnx")
        subprocess.run([sys.executable, "-c", _QUANTIZE, a, b], check=True)
        samples = save_samples(a, Path(scratch), 32)
        _, both = peak("-c", _SESSIONS, a, b, samples[0])
        print_row("Run", "Peak MiB", "Ratio", "Seconds", header=True)
        print_row("Both sessions", f"{both:,.0f}", "1.00", "")
        ratios = []
        for count in (2, 32):
            seconds, ours = peak(
                "-m", "onnx_preflight", "compare", a, b, "--inputs", *samples[:count]
            )
            ratios.append(ours / both)
            print_row(
                f"`compare`, {count} samples",
                f"{ours:,.0f}",
                f"{ours / both:.2f}",
                f"{seconds:.0f}",
            )
    return int(max(ratios) > LIMIT)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
