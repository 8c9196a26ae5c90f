"""Time `onnx-preflight verify`, with no flags, on each real model and on rewrites of it."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import real_models
from common import print_row


def command(*args):
    argv = [sys.executable, "-m", "onnx_preflight", *map(str, args)]
    return subprocess.run(argv, capture_output=True, text=True, check=False)


def cell(a, b):
    started = time.perf_counter()
    done = command("verify", a, b, "--json", "--save-input", b.parent / "failing.npz")
    seconds = time.perf_counter() - started
    if not done.stdout:
        return done.stderr.strip().splitlines()[-1]
    report = json.loads(done.stdout)
    return f"{report['verdict']}, {report['runs']} runs, {seconds:.0f} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(real_models.MODELS))
    parser.add_argument("--onnxslim", action="store_true", help="also verify onnxslim's output")
    args = parser.parse_args()
    titles = ["Model", "Itself", "Our rewrite", *["onnxslim's"] * args.onnxslim]
    print_row(*titles, header=True)
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            path = real_models.fetch(name)
            copy, ours, slim = (Path(folder, f"{n}.onnx") for n in ("copy", "ours", "slim"))
            copy.write_bytes(path.read_bytes())
            command("rewrite", path, "-o", ours, "--no-verify")
            if args.onnxslim:
                argv = [sys.executable, "-m", "onnxslim", path, slim]
                subprocess.run(argv, capture_output=True, check=True)
            cells = [cell(path, other) for other in (copy, ours, *[slim] * args.onnxslim)]
        print_row(name, *cells)


if __name__ == "__main__":
    main()
