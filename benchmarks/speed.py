"""`rewrite`, with and without verification, against three optimizers that check nothing.

Whole processes, alternating, with bytecode compiled. A model is one of real-models.json, `chain`
(the 40,000 nodes of growth.py), `smollm2`, or a file. For `smollm2`, put Optimum's export of
HuggingFaceTB/SmolLM2-135M-Instruct (text-generation-with-past, --no-post-process) into the cache
as smollm2.onnx.
"""

import argparse
import compileall
import statistics
import sys
import tempfile
from pathlib import Path

import onnx

import growth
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
# The workers hold the models. This gives the peak of the main process alone.
OURS = """import pathlib, resource, sys
from onnx_preflight.cli import run
log, status = pathlib.Path(sys.argv.pop(1)), run()
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
log.write_text(str(peak / 2 ** (20 if sys.platform == "darwin" else 10)))
sys.exit(status)"""
COMMANDS = {"verified": [], "no-verify": ["--no-verify"]}
# The most that each command may take, as a multiple of the fastest peer's time.
TARGETS = {
    "nemo_mel": {"no-verify": 1.0},
    "minilm": {"verified": 1.0, "no-verify": 0.7},
    "piper": {"verified": 1.3, "no-verify": 0.7},
    "kokoro": {"verified": 1.2, "no-verify": 0.4},
    "smollm2": {"verified": 0.6},
    "chain": {"no-verify": 1.5},
}


def model_file(name, scratch):
    if name == "chain":
        onnx.save(growth.chain(40_000), scratch / "chain.onnx")
        return scratch / "chain.onnx"
    if name == "smollm2":
        return real_models.CACHE / "smollm2.onnx"
    return real_models.fetch(name) if name in real_models.MODELS else Path(name).resolve()


def run_once(tool, source, folder):
    """Seconds, and the peak MiB of the main process and of the largest."""
    output, log = folder / "out.onnx", folder / "peak"
    if tool in PEERS:
        seconds, peak = timed([sys.executable, "-c", PEERS[tool], source, output])
        return seconds, peak, peak
    arguments = ["rewrite", source, "-o", output, *COMMANDS[tool]]
    seconds, largest = timed([sys.executable, "-c", OURS, log, *arguments])
    return seconds, float(log.read_text()), largest


def measure(source, scratch, peers, commands, rounds):
    """The medians of `run_once` for each tool."""
    with source.open("rb") as file:  # so that the first tool does not pay for the disk
        while file.read(2**24):
            pass
    runs = {name: [] for name in (*peers, *commands)}
    for _ in range(rounds):
        for name, found in runs.items():
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                found.append(run_once(name, source, Path(folder)))
    return {name: tuple(map(statistics.median, zip(*found))) for name, found in runs.items()}


def compare(name, args, scratch):
    source = model_file(name, scratch)
    if not source.exists():
        print(f"{name} is left out: there is no {source}", file=sys.stderr)
        return
    targets = TARGETS.get(name, {})
    commands = args.commands or list(targets or COMMANDS)
    # The chain's target is set against onnxsim.
    peers = args.peers or (["onnxsim"] if name == "chain" else list(PEERS))
    found = measure(source, scratch, peers, commands, args.rounds)
    shown = {tool: "{:.2f} s, {:,.0f} MiB".format(*cost) for tool, cost in found.items()}
    fastest = min(found[peer][0] for peer in peers)
    for command in commands:
        cells = (shown.get(tool, "") for tool in (*PEERS, command))
        ratio = found[command][0] / fastest
        largest = f"{found[command][2]:,.0f} MiB"
        print_row(name, command, *cells, largest, f"{ratio:.2f}", targets.get(command, ""))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(TARGETS))
    parser.add_argument("--commands", nargs="+", choices=COMMANDS, help="default: with a target")
    parser.add_argument("--peers", nargs="+", choices=PEERS)
    parser.add_argument("--rounds", "--repeats", type=int, default=5)
    args = parser.parse_args()
    compileall.compile_dir(Path(onnx_preflight.__file__).parent, quiet=1)
    ours = "Ours", "Our largest process", "Time / fastest", "Target"
    print_row("Model", "Command", *PEERS, *ours, header=True)
    for name in args.models:
        with tempfile.TemporaryDirectory() as scratch:
            compare(name, args, Path(scratch))


if __name__ == "__main__":
    main()
