"""Peak memory and time of `rewrite --no-verify` on gigabytes of fp16 weights.

Time is a ratio to a synced copy of the output's bytes, after taking off start-up, which is the
same command on a tiny model. The default sizes need 16 GiB of free disk.

    python benchmarks/flat_memory.py [--gib 3] [--folder DIR]
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "models"))

MIB, GIB = 2**20, 2**30
WIDTH = 2048
LAYER_BYTES = 24 * WIDTH**2
PEAK_LIMIT, TIME_LIMIT = 250 * MIB, 1.5
# The command, which then prints its own peak: a parent's figure for a child includes the parent.
COMMAND = f"""
import sys
from onnx_preflight.cli import main
assert main(sys.argv[1:]) == 0
sys.path.insert(0, {str(Path(__file__).parent)!r})
import weights
print(weights.memory()[0])
"""


def rewrite(source, folder, strategy):
    """Seconds and peak bytes."""
    args = ["rewrite", source, "-o", folder / "out.onnx", "--no-verify", "--weights", strategy]
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", COMMAND, *args], check=True, capture_output=True)
    return time.perf_counter() - start, int(done.stdout.split()[-1])


def synced_copy(folder):
    start = time.perf_counter()
    for path in list(folder.iterdir()):
        with open(shutil.copyfile(path, f"{path}.copy"), "r+b") as file:
            os.fsync(file.fileno())
    return time.perf_counter() - start


def row(source, tiny, strategy, rounds):
    """Medians of the output's bytes, the peak, and the seconds of start-up, rewrite and copy."""
    folder, samples = source.parent.parent / "out", []
    for _ in range(rounds):
        start_up, _ = rewrite(tiny, tiny.parent, strategy)
        seconds, peak = rewrite(source, folder, strategy)
        size = sum(path.stat().st_size for path in folder.iterdir())
        samples.append((size, peak, start_up, seconds, synced_copy(folder)))
        shutil.rmtree(folder)
    return map(statistics.median, zip(*samples))


def main():
    from build_transformer import build

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gib", type=float, default=3, help="of weights; inline stops below 2")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", help="on the disk to measure (default: the temporary folder)")
    args = parser.parse_args()
    print("| Input | `--weights` | Output, GiB | Peak, MiB ", end="")
    print("| Start-up, s | Rewrite, s | Copy, s | Ratio |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    misses = []
    for layout, gib in (("external", args.gib), ("inline", min(args.gib, 1.9))):
        with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
            tiny = build(Path(scratch, "tiny", "in.onnx"), layers=1, width=64)
            layers, source = max(1, round(gib * GIB / LAYER_BYTES)), Path(scratch, "in", "in.onnx")
            build(source, layers=layers, width=WIDTH, external=layout == "external")
            getattr(os, "sync", lambda: None)()
            for strategy in ("precast", "keep"):
                size, peak, start_up, seconds, copy = row(source, tiny, strategy, args.rounds)
                label = f"{layers * LAYER_BYTES / GIB:.1f} GiB, {layout} | {strategy}"
                ratio = (seconds - start_up) / copy
                print(f"| {label} | {size / GIB:.1f} | {peak / MIB:.0f} | {start_up:.1f} ", end="")
                print(f"| {seconds:.1f} | {copy:.1f} | {ratio:.2f} |", flush=True)
                if peak > PEAK_LIMIT or ratio > TIME_LIMIT:
                    misses.append(f"{layout} with {strategy} is over 250 MiB or 1.5 times the copy")
    return "\n".join(misses) or None


if __name__ == "__main__":
    sys.exit(main())
