"""How many of a real model's nodes fall back to the CPU on WebGPU, before and after.

    python benchmarks/web_fallbacks.py [MODEL] [--dim NAME=LOW..HIGH]...

The counts are onnxruntime-web's own, from its log, after its optimizations. No model is run.
"""

import argparse
import re
import tempfile
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import onnx_preflight as pf
import real_models
from onnx_preflight.targets.drivers.onnxruntime_web import Runner
from onnx_preflight.targets.hosts import CHROMIUM


@contextmanager
def webgpu_runner():
    runner = Runner(CHROMIUM, provider="webgpu")
    try:
        yield runner
    finally:
        runner.stop()


def cpu_nodes(runner, path):
    """The op of each node on the CPU. The log lists them if the device has some nodes too."""
    provider, ops = None, []
    for line in runner.load_log(path):
        if heading := re.search(r"placed on \[(\w+)\]", line):
            provider = heading[1]
        elif node := re.search(r"VerifyEachNodeIsAssignedToAnEp\]\s+(\w+) \(", line):
            if provider == "CPUExecutionProvider":
                ops.append(node[1])
    return ops


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="piper", choices=real_models.MODELS)
    parser.add_argument("--dim", action="append", help="adds a row for --target with these ranges")
    args = parser.parse_args()

    source = real_models.fetch(args.model)
    variants = {"original": None, "default": {}, "--target": {"target": "webgpu"}}
    if args.dim:
        variants["--target and --dim"] = {"target": "webgpu", "dims": args.dim}
    with tempfile.TemporaryDirectory() as scratch, webgpu_runner() as runner:
        for name, options in variants.items():
            path = source
            if options is not None:
                path = pf.rewrite(source, Path(scratch, "m.onnx"), verify=False, **options).files[0]
            ops = Counter(cpu_nodes(runner, path))
            commonest = ", ".join(f"{count} {op}" for op, count in ops.most_common(5))
            print(f"| {name} | {ops.total():,} | {commonest} |", flush=True)


if __name__ == "__main__":
    main()
