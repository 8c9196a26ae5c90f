"""How `--external-data` changes the CPU time of creating a default ONNX Runtime session.

python benchmarks/session_creation.py MODEL...
"""

import sys
import tempfile
import time
from pathlib import Path

import onnxruntime as ort

import onnx_preflight as pf
from common import print_row

ROUNDS = 5


def creation_seconds(path):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    began = time.process_time()
    session = ort.InferenceSession(path, options, ["CPUExecutionProvider"])
    seconds = time.process_time() - began
    del session
    return seconds


def main():
    print_row("Model", "Original, s", "Inline, s", "External, s", "Ratio to original", header=True)
    for source in map(Path, sys.argv[1:]):
        with tempfile.TemporaryDirectory() as folder:
            inline, external = Path(folder, "inline.onnx"), Path(folder, "external.onnx")
            pf.rewrite(source, inline, single_file=True, verify=False)
            pf.rewrite(source, external, external_data=True, verify=False)
            paths = (source, inline, external)
            rounds = [[creation_seconds(path) for path in paths] for _ in range(ROUNDS)]
        best = [min(times) for times in zip(*rounds)]
        print_row(source.stem, *(f"{s:.3f}" for s in best), f"{best[2] / best[0]:.2f}")


if __name__ == "__main__":
    main()
