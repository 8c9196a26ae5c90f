"""Does storing a tied embedding once cost speed or memory at run time? Needs Linux.

Rewrites a decoder that Optimum exported, with and without --merge-tied. Runs are paired, on one
thread with default optimizations. Memory is that of a process which loads and runs one model.
Usage: python benchmarks/tied_table.py MODEL [FLAGS OF REWRITE]
"""

import multiprocessing
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime as ort

from common import print_row

STEPS = {"One token": (128, 1, 60), "Prompt of 128": (0, 128, 21)}  # past, new tokens, pairs
RANDOM = np.random.default_rng(0)


def load(path):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    return ort.InferenceSession(path, options, ["CPUExecutionProvider"])


def make_feed(session, past, new):
    feed = {
        "input_ids": RANDOM.integers(32_000, size=(1, new)),
        "attention_mask": np.ones((1, past + new), np.int64),
        "position_ids": np.arange(past, past + new)[None],
    }
    for cache in session.get_inputs():
        if cache.name not in feed:
            feed[cache.name] = np.zeros((1, cache.shape[1], past, cache.shape[3]), np.float32)
    return feed


def memory(path):
    """Peak and dirty MiB."""
    session = load(path)
    for past, new, _ in STEPS.values():
        session.run(None, make_feed(session, past, new))
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return [int(status[key].split()[0]) / 1024 for key in ("VmHWM", "RssAnon")]


def paired_times(sessions, past, new, pairs):
    times = np.zeros((pairs, 2))
    for row in times:
        feed = make_feed(sessions[0], past, new)
        for index in RANDOM.permutation(2):
            began = time.thread_time()
            sessions[index].run(None, feed)
            row[index] = time.thread_time() - began
    return times * 1000


def report(name, rows):
    twice, once = np.median(rows, axis=0)
    print_row(name, f"{twice:.0f}", f"{once:.0f}", f"{np.median(rows[:, 1] / rows[:, 0]):.3f}")


def main(model, *flags):
    print_row("", "Stored twice", "Once", "Ratio", header=True)
    with tempfile.TemporaryDirectory() as scratch:
        paths = [f"{scratch}/twice.onnx", f"{scratch}/once.onnx"]
        for path, merge in zip(paths, ([], ["--merge-tied"])):
            command = [sys.executable, "-m", "onnx_preflight", "rewrite", model, "-o", path]
            subprocess.run(
                [*command, "--no-verify", *merge, *flags], check=True, capture_output=True
            )
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            peak, dirty = np.array(pool.map(memory, paths, chunksize=1)).T
        report("Peak, MiB", peak[None])
        report("Dirty, MiB", dirty[None])
        sessions = list(map(load, paths))
        for name, step in STEPS.items():
            report(f"{name}, ms", paired_times(sessions, *step))


if __name__ == "__main__":
    main(*sys.argv[1:])
