"""`rewrite --budget` on real models: the peak that is reached, and its cost in run time.

    python benchmarks/budget.py [--no-verify] [NAME...]

Each model's dims are bounded by the sizes that it is measured at. The budget is 0.6 of the
original's peak, unless the model is in BUDGETS. Exports that are not in the cache are skipped.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import onnx_preflight as pf
from common import print_row
from memory_cases import MIB, feed_for, locate, measure, pins_for

SHARE, MOST_EXCESS, MOST_SLOWDOWN = 0.6, 1.05, 1.3
BUDGETS = {"separator": [700 * MIB, 400 * MIB]}
REQUIRED = ["separator", "front_end"]
# Two in three of these must fit. None stands for the sizes in memory_cases.py.
OTHERS = {
    "nemo_mel": None,
    "whisper_mel": {"B": 1, "N": 4_800_000},
    "minilm": None,
    "whisper_encoder": None,
    "ocr_det": None,
    "ocr_rec": None,
    "unet": [1, 1024, 1024],
    "vit": [1, 1024, 1024],
    "wav2vec2": [1, 960_000],
}


def run_case(name, folder, verify):
    """Print a row for each budget. Returns whether the first was met, and any that was passed."""
    source, feed_file, result = locate(name), folder / "feed.npz", folder / "result.onnx"
    feed = feed_for(name, OTHERS.get(name))
    np.savez(feed_file, **feed)
    bounds = {dim: (1, size) for dim, size in pins_for(source, feed).items()}
    before, plain_before = (measure(source, feed_file, mode) for mode in ("default", "plain"))
    met, passed = [], False
    for budget in BUDGETS.get(name, [int(SHARE * before["peak"])]):
        cells = [name, f"{before['peak'] / MIB:,.0f}", f"{budget / MIB:,.0f}"]
        began = time.perf_counter()
        try:
            report = pf.rewrite(source, result, dims=bounds, budget=budget, verify=verify)
        except pf.BudgetError as error:
            print_row(*cells, "", "", "", "", error)
            met.append(False)
            continue
        seconds = time.perf_counter() - began
        after = measure(result, feed_file)
        same_bits = measure(result, feed_file, "plain")["bits"] == plain_before["bits"]
        # The original is timed again, since the machine's speed drifts during a long rewrite.
        slowdown = after["seconds"] / measure(source, feed_file)["seconds"]
        cells += [f"{after['peak'] / MIB:,.0f}", f"{slowdown:.2f}", same_bits, f"{seconds:.0f}"]
        print_row(*cells, report.verification and report.verification.verdict)
        passed |= after["peak"] > MOST_EXCESS * budget or not same_bits
        met.append(slowdown <= MOST_SLOWDOWN)
    return met[0], passed


def main(arguments):
    titles = ["Original, MiB", "Budget", "Result", "Run time", "Same bits", "rewrite, s", "Verdict"]
    print_row("Model", *titles, header=True)
    names = [name for name in arguments if name != "--no-verify"] or [*REQUIRED, *OTHERS]
    met, missed = {}, []
    for name in (name for name in names if locate(name).exists()):
        with tempfile.TemporaryDirectory() as folder:
            met[name], is_wrong = run_case(name, Path(folder), "--no-verify" not in arguments)
        if is_wrong or (name in REQUIRED and not met[name]):
            missed.append(name)
    others = [is_met for name, is_met in met.items() if name in OTHERS]
    if 3 * sum(others) < 2 * len(others):
        missed.append(f"only {sum(others)} of {len(others)} others")
    print("missed:", ", ".join(missed) or "nothing")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
