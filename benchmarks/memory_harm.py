"""Memory through three runs: the rewrite against its original, and the estimate against both.

    python benchmarks/memory_harm.py [NAME...]

Each model is rewritten as it is (open), and with its dims pinned. The original of the pinned one
has the same sizes written into its inputs. Exports that are not in the cache are skipped.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx_ir as ir

import onnx_preflight as pf
from common import print_row
from memory_cases import MIB, SIZES, feed_for, locate, measure, pins_for

MOST_RATIO = 1.1
LOWEST_ESTIMATE, HIGHEST_ESTIMATE = 0.85, 1.3


def with_fixed_inputs(source, feed, path):
    model = pf.load(source)
    for value in model.graph.inputs:
        value.shape = ir.Shape(feed[value.name].shape)
    pf.save(model, path)
    return path


def compare(title, original, result, feed_file, pins):
    """Print one row, and return the targets that it misses."""
    cells, missed = [], []
    for mode in ("default", "plain"):
        before, after = (measure(model, feed_file, mode)["peak"] for model in (original, result))
        cells += [f"{before / MIB:,.0f}", f"{after / before:.2f}"]
        if after > MOST_RATIO * before:
            missed.append(f"{title}, {mode} options")
        if mode == "default":
            peaks = {original: before, result: after}
    for model, peak in peaks.items():
        plan = pf.plan(model, dims=pins)
        ratio = plan.ort_peak_bytes / peak
        cells.append("unbounded" if plan.unbounded else f"{ratio:.2f}")
        if not plan.unbounded and not LOWEST_ESTIMATE <= ratio <= HIGHEST_ESTIMATE:
            missed.append(f"{title}, estimate of the {model.stem}")
    print_row(title, *cells)
    return missed


def run_case(name, folder):
    source, feed, feed_file = locate(name), feed_for(name), folder / "feed.npz"
    np.savez(feed_file, **feed)
    pins, result = pins_for(source, feed), folder / "result.onnx"
    pf.rewrite(source, result, verify=False)
    missed = compare(name, source, result, feed_file, pins)
    if pins:
        original = with_fixed_inputs(source, feed, folder / "original.onnx")
        pf.rewrite(source, result, verify=False, dims=pins)
        missed += compare(f"{name}, pinned", original, result, feed_file, None)
    return missed


def main(names):
    titles = ["Default, MiB", "Result", "Plain, MiB", "Result", "Estimate", "Estimate of result"]
    print_row("Model", *titles, header=True)
    missed = []
    for name in names or [name for name in SIZES if name != "separator"]:
        if locate(name).exists():
            with tempfile.TemporaryDirectory() as folder:
                missed += run_case(name, Path(folder))
    print("missed:", "; ".join(missed) or "nothing")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
