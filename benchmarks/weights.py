"""Memory and run time of each `--weights` strategy under ONNX Runtime, as ratios to the original.

Each variant is loaded and run several times in a fresh process, on one thread. Memory is counted
above the process before the load. Dirty memory is RssAnon, so it is shown on Linux only.

    python benchmarks/weights.py [transformer] [minilm] [kokoro]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parent.parent / "models"))

MIB = 2**20
RUNS = 5
FOLD_LIMIT = {"optimization.constant_folding_max_output_size_in_bytes": str(MIB)}
# Peak, dirty and run time that the transformer must not exceed.
TARGETS = {"precast": (0.75, None, 1.15), "prepacked": (0.8, 0.1, 1.15), "lazy": (0.42, 0.1, 1.6)}


def memory():
    """This process's peak and dirty bytes."""
    if sys.platform == "linux":
        fields = dict(
            line.split(":") for line in Path("/proc/self/status").read_text().splitlines()
        )
        return [int(fields[name].split()[0]) * 1024 for name in ("VmHWM", "RssAnon")]
    if sys.platform == "win32":
        import psutil

        return [psutil.Process().memory_info().peak_wset, float("nan")]
    import resource

    return [resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, float("nan")]


def run_here(path, feed_file, optimize, entries):
    import onnxruntime as ort

    feed, options = dict(np.load(feed_file)), ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    for key, value in entries.items():
        options.add_session_config_entry(key, value)
    before = memory()
    session, seconds = ort.InferenceSession(path, options, ["CPUExecutionProvider"]), []
    for _ in range(RUNS):
        start = time.perf_counter()
        session.run(None, feed)
        seconds.append(time.perf_counter() - start)
    return [*np.subtract(memory(), before).tolist(), min(seconds)]


def measure(path, feed_file, optimize=True, entries=None):
    """Peak bytes, dirty bytes and the fastest run's seconds, in a fresh process."""
    job = json.dumps([str(path), str(feed_file), optimize, entries or {}])
    return json.loads(subprocess.check_output([sys.executable, __file__, "--child", job]))


def original(name, folder):
    import build_fp16
    import build_transformer
    import real_models

    if name == "transformer":
        x = np.random.default_rng(0).standard_normal((1, 128, 768), np.float32)
        return build_transformer.build(folder / "original.onnx"), {"x": x}
    path = build_fp16.build(real_models.fetch(name), folder / "original.onnx")
    return path, real_models.feeds(name)[1]


def variants(source, folder):
    """For each row, the model and its session options."""
    from onnx_preflight.workflow import rewrite

    slim = folder / "onnxslim.onnx"
    subprocess.run(
        [sys.executable, "-m", "onnxslim", source, slim], check=True, capture_output=True
    )
    rows = {
        "original": (source,),
        "original, optimization off": (source, False),
        "original, fold limit of 1 MiB": (source, True, FOLD_LIMIT),
        "onnxslim": (slim,),
    }
    for strategy in TARGETS:
        rewrite(source, folder / f"{strategy}.onnx", weights=strategy, verify=False)
        rows[strategy] = (folder / f"{strategy}.onnx",)
    no_packing = {"session.disable_prepacking": "1"}
    return rows | {"precast, prepacking off": (*rows["precast"], True, no_packing)}


def report(name, folder, rounds):
    """Print one model's table, and return the targets that it misses."""
    source, feed = original(name, folder)
    np.savez(folder / "feed.npz", **feed)
    rows = variants(source, folder)
    samples = [
        [measure(path, folder / "feed.npz", *options) for path, *options in rows.values()]
        for _ in range(rounds)
    ]
    results = np.median(samples, axis=0)
    results[:, 2] = np.min(samples, axis=0)[:, 2]
    peak, dirty, seconds = results[0]
    shapes = ", ".join(f"{key} {list(array.shape)}" for key, array in feed.items())
    print(f"\n{name} ({shapes}). The original: peak {peak / MIB:.0f} MiB, ", end="")
    print(f"dirty {dirty / MIB:.0f} MiB, {seconds * 1000:.0f} ms a run.\n")
    print("| Variant | Files, MiB | Peak RSS | Dirty | Run time |\n|---|--:|--:|--:|--:|")
    misses = []
    for (label, (path, *_)), ratios in zip(rows.items(), results / results[0]):
        size = sum(file.stat().st_size for file in folder.glob(f"{path.name}*")) / MIB
        print(f"| {label} | {size:.0f} | " + " | ".join(f"{r:.2f}" for r in ratios) + " |")
        limits = TARGETS.get(label, ()) if name == "transformer" else ()
        for column, ratio, limit in zip(("peak", "dirty", "run time"), ratios, limits):
            if limit and ratio > limit:
                misses.append(f"{label} {column} is {ratio:.2f}, above its target of {limit}")
    return misses


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=["transformer", "minilm", "kokoro"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        return print(json.dumps(run_here(*json.loads(args.child))))
    misses = []
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            misses += report(name, Path(folder), args.rounds)
    return "\n".join(misses) or None


if __name__ == "__main__":
    sys.exit(main())
