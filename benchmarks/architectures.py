"""Hold what `check` says about sizes against real runs, on the exports of export_architectures.py.

For each export:

1. It runs at each stated limit, and fails just past it.
2. `check` gets several ranges around the example's sizes. Where it passes one, sizes drawn from
   that range all run. Where it finds a size conflict, the model fails at the finding's sizes.

Usage: python benchmarks/architectures.py [--no-runs] [NAME...]. With `--no-runs`, `check` may not
run the model, which shows what the analysis finds alone.
"""

import random
import sys
from collections import Counter

import numpy as np

import onnx_preflight as pf
from common import print_row
from real_models import CACHE
from stated_limits import Runner, confirmed

FOLDER = CACHE / "architectures"
DRAWS = 12
COLUMNS = (
    *("Limits", "Wrong limits", "Ranges passed", "Of those undecided", "Wrongly passed"),
    *("Ranges refused", "Wrongly refused"),
)


def ranges_around(example):
    """Narrow and wide ranges, with and without steps. The batch is 1 to 3, or as in the example."""
    shapes = [
        lambda n: range(n, n + 41),
        lambda n: range(max(n // 4, 2), n + 1),
        lambda n: range(n, 3 * n + 1, n),
        lambda n: range(n, n + 129, 16),
        lambda n: range(-(-n // 64) * 64, n + 193, 64),
    ]
    for index, around in enumerate(shapes):
        batch = range(2, 3) if index % 2 else range(1, 4)
        yield {name: batch if name == "B" else around(size) for name, size in example.items()}


def drawn(ranges, rng):
    yield from ({name: sizes[end] for name, sizes in ranges.items()} for end in (0, -1))
    for _ in range(DRAWS):
        yield {name: rng.choice(sizes) for name, sizes in ranges.items()}


def judge(path, ignore):
    """Count the outcomes for one export, and describe each miss."""
    sample = dict(np.load(FOLDER / f"{path.name.split('.')[0]}.npz"))
    contract = pf.check(path, ignore=["load", "spec"]).contract
    runner, rng = Runner(path, contract, sample), random.Random(0)
    counts, misses = Counter(Limits=len(contract)), []

    def miss(column, what):
        counts[column] += 1
        misses.append(f"{path.stem}: {column}: {what}")

    for line in contract:
        works, fails = confirmed(line, runner)
        if not (works and fails):
            miss("Wrong limits", f"`{line}`: {'it runs past it' if works else 'it fails at it'}")
    for ranges in ranges_around(runner.base):
        dims = [f"{name}={sizes[0]}..{sizes[-1]}:{sizes.step}" for name, sizes in ranges.items()]
        report = pf.check(path, dims=dims, ignore=ignore)
        conflicts = [found for found in report.findings if found.kind == "size-conflict"]
        counts["Ranges refused" if conflicts else "Ranges passed"] += 1
        if conflicts:
            if ran := [found.dims for found in conflicts if runner.runs(found.dims, {})]:
                miss("Wrongly refused", f"{dims}: it runs at {ran[0]}")
            continue
        counts["Of those undecided"] += not report.sizes_decided
        is_warned = any(found.kind == "data-dependent" for found in report.warnings)
        failing = next((at for at in drawn(ranges, rng) if not runner.runs(at, {})), None)
        if failing and not is_warned:
            said = "" if report.sizes_decided else " (undecided)"
            miss("Wrongly passed", f"{dims}: it fails at {failing}{said}")
    return counts, misses


def main(arguments):
    names = set(arguments) - {"--no-runs"}
    ignore = ["memory", *(["load", "spec"] if "--no-runs" in arguments else [])]
    paths = [p for p in sorted(FOLDER.glob("*.onnx")) if not names or p.name.split(".")[0] in names]
    if not paths:
        sys.exit(f"there are no exports in {FOLDER}; run export_architectures.py first")
    total, missed = Counter(), False
    print_row("Export", *COLUMNS, header=True)
    for path in paths:
        counts, misses = judge(path, ignore)
        print(*misses, sep="\n", end="\n" * bool(misses), file=sys.stderr, flush=True)
        print_row(path.stem, *(counts[column] for column in COLUMNS))
        total += counts
        missed |= bool(misses)
    print_row(f"All {len(paths)}", *(total[column] for column in COLUMNS))
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
