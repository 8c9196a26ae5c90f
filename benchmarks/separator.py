"""The stem separator, before and after a plain `rewrite`. export_founding.py makes the model.

    python benchmarks/separator.py OLD_RUNTIME [--onnxslim]

OLD_RUNTIME is a folder made by `pip install --no-deps --target OLD_RUNTIME onnxruntime==1.20.1`.
The original needs 10 GB with default options, and so does onnxslim.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from common import print_row, timed
from memory_cases import MIB, feed_for, locate, measure

MOST_LOAD, MOST_PEAK = 400 * MIB, 1800 * MIB
MOST_RATIO = 1.1  # to the original, for the plain peak and for run time
MOST_OF_ONNXSLIM = 0.25


def main(old_runtime, *flags):
    source = locate("separator")
    with tempfile.TemporaryDirectory() as scratch:
        result, feed = Path(scratch, "out.onnx"), Path(scratch, "feed.npz")
        np.savez(feed, **feed_for("separator"))
        rewrite_seconds, _ = timed(
            [sys.executable, "-m", "onnx_preflight", "rewrite", source, "-o", result]
        )
        before, after = (measure(model, feed) for model in (source, result))
        plain_before, plain_after = (
            measure(m, feed, "plain", old_runtime) for m in (source, result)
        )
        slim_seconds = None
        if "--onnxslim" in flags:
            slim_seconds, _ = timed(
                [sys.executable, "-m", "onnxslim", source, Path(scratch, "slim.onnx")]
            )

    print_row("", "Original", "Rewritten", header=True)
    rows = {
        "Load, default options": (before["load"], after["load"]),
        "Peak, default options": (before["peak"], after["peak"]),
        "Peak, plain, old runtime": (plain_before["peak"], plain_after["peak"]),
    }
    for title, sizes in rows.items():
        print_row(title, *(f"{size / MIB:,.0f} MiB" for size in sizes))
    print_row("A run, default options", *(f"{x['seconds']:.1f} s" for x in (before, after)))
    print_row("A run, plain", *(f"{x['seconds']:.1f} s" for x in (plain_before, plain_after)))
    print(f"rewrite, verified: {rewrite_seconds:.0f} s")
    met = {
        "load": after["load"] <= MOST_LOAD,
        "peak": after["peak"] <= MOST_PEAK,
        "plain peak": plain_after["peak"] <= MOST_RATIO * plain_before["peak"],
        "run time": after["seconds"] <= MOST_RATIO * before["seconds"],
        "plain run time": plain_after["seconds"] <= MOST_RATIO * plain_before["seconds"],
        "bits": plain_after["bits"] == plain_before["bits"],
    }
    if slim_seconds is not None:
        print(f"onnxslim: {slim_seconds:.0f} s")
        met["rewrite time"] = rewrite_seconds <= MOST_OF_ONNXSLIM * slim_seconds
    missed = [target for target, is_met in met.items() if not is_met]
    print("missed:", ", ".join(missed) or "nothing")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
