"""`rewrite --no-verify` against three optimizers: whole processes, alternating, bytecode compiled.

Usage: python benchmarks/speed.py [--repeats N] [MODEL...]
"""

import argparse
import compileall
import statistics
import sys
import tempfile
from pathlib import Path

import onnx_preflight
import real_models
from common import print_row, timed

LOAD, SAVE = "onnx.load(sys.argv[1])", "sys.argv[2]"
PEERS = {
    "onnxsim": f"import sys, onnx, onnxsim; onnx.save(onnxsim.simplify({LOAD})[0], {SAVE})",
    "onnxslim": f"import sys, onnx, onnxslim; onnx.save(onnxslim.slim({LOAD}), {SAVE})",
    "onnxscript": "import sys, onnx_ir as ir, onnxscript.optimizer as o; "
    f"ir.save(o.optimize(ir.load(sys.argv[1])), {SAVE})",
}
TARGETS = {"nemo_mel": 1.0, "minilm": 0.7, "piper": 0.85, "kokoro": 0.45}


def measure(source, output, repeats):
    """Each tool's median seconds and peak MiB."""
    commands = {name: ["-c", code, source, output] for name, code in PEERS.items()}
    commands["ours"] = ["-m", "onnx_preflight", "rewrite", source, "-o", output, "--no-verify"]
    commands["floor"] = ["-c", "import onnx_ir"]
    runs = {name: [] for name in commands}
    for _ in range(repeats + 1):
        for name, arguments in commands.items():
            output.unlink(missing_ok=True)
            runs[name].append(timed([sys.executable, *arguments]))
    return {name: tuple(map(statistics.median, zip(*found[1:]))) for name, found in runs.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(TARGETS))
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    compileall.compile_dir(Path(onnx_preflight.__file__).parent, quiet=1)
    print_row(
        "Model", *PEERS, "Ours", "Time / fastest", "Target", "Above `import onnx_ir`", header=True
    )
    for name in args.models:
        with tempfile.TemporaryDirectory() as scratch:
            found = measure(real_models.fetch(name), Path(scratch, "out.onnx"), args.repeats)
        ours, fastest = found["ours"][0], min(found[peer][0] for peer in PEERS)
        cells = ("{:.2f} s, {:,.0f} MiB".format(*found[tool]) for tool in (*PEERS, "ours"))
        print_row(
            name,
            *cells,
            f"{ours / fastest:.2f}",
            TARGETS.get(name, ""),
            f"{ours - found['floor'][0]:.2f} s",
        )


if __name__ == "__main__":
    main()
