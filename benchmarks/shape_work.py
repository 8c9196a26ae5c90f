"""Shape arithmetic left in a model, and what the rewrite does to ONNX Runtime's speed and fusions.

Usage: python benchmarks/shape_work.py count|speed [MODEL...]
"""

import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

import onnx_preflight as pf
import real_models
from common import print_row
from onnx_preflight.graph import RANDOM_OPS, all_nodes

ENCODER = Path(__file__).parent.parent / "models" / "streaming_encoder.onnxtxt"
PINS = {"minilm": {"batch_size": 1, "sequence_length": 128}, "encoder": {"B": 1, "T": 4}}
SECONDS = 8  # of paired runs for each model


def shape_nodes(path):
    """The nodes that read only shapes, constants, or the results of such nodes."""
    model = pf.load(path)
    known, found = {None}, Counter()
    for node in all_nodes(model):
        if node.op_type in ("Shape", "Size") or (
            node.op_type not in {*RANDOM_OPS, "If", "Loop", "Scan"}
            and all(value in known or value.is_initializer() for value in node.inputs)
        ):
            known.update(node.outputs)
            found[node.op_type] += node.op_type != "Constant"
    return found.total()


def count(scratch, names):
    import onnxsim
    import onnxslim

    print_row("Model", "Original", "onnxslim", "onnxsim", "Ours", header=True)
    best = ours = 0
    for name in names or ("minilm", "piper", "kokoro", "magika"):
        source = real_models.fetch(name)
        paths = [scratch / f"{tool}.onnx" for tool in ("slim", "sim", "ours")]
        onnx.save(onnxslim.slim(onnx.load(source)), paths[0])
        onnx.save(onnxsim.simplify(onnx.load(source))[0], paths[1])
        pf.rewrite(source, paths[2], verify=False)
        row = [shape_nodes(path) for path in (source, *paths)]
        best, ours = best + min(row[1:3]), ours + row[3]
        print_row(name, *row)
    print(f"\nOurs over the better peer on each model: {ours} / {best} = {ours / best:.2f}")
    for name, pins in PINS.items():
        source = ENCODER if name == "encoder" else real_models.fetch(name)
        pf.rewrite(source, scratch / "pinned.onnx", dims=pins, verify=False)
        print(f"Pinned {name}: {shape_nodes(scratch / 'pinned.onnx')}")


def start(path, save_to=""):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.optimized_model_filepath = str(save_to)
    return ort.InferenceSession(str(path), options, ["CPUExecutionProvider"])


def fused_ops(path, scratch):
    """The ops in ONNX Runtime's optimized graph that the model itself does not have."""
    start(path, scratch / "optimized.onnx")
    own, optimized = (
        Counter(f"{n.domain}.{n.op_type}".lstrip(".") for n in all_nodes(pf.load(file)))
        for file in (path, scratch / "optimized.onnx")
    )
    return Counter({op: n for op, n in optimized.items() if op not in own and "Reorder" not in op})


def paired(actions, seconds, least):
    """The median time of the first action, and the median ratio of the second to it."""
    pairs, until = [], time.perf_counter() + seconds
    while len(pairs) < least or time.perf_counter() < until:
        times = [0, 0]
        for side in (0, 1) if len(pairs) % 2 else (1, 0):
            began = time.perf_counter()
            actions[side]()
            times[side] = time.perf_counter() - began
        pairs.append(times)
    return statistics.median(a for a, _ in pairs), statistics.median(b / a for a, b in pairs)


def speed(scratch, names):
    print_row(
        "Model",
        "Run, ms",
        "After / before",
        "Session, ms",
        "After / before",
        "Fusions lost",
        header=True,
    )
    rng = np.random.default_rng(0)
    for name in names or (*real_models.MODELS, "encoder", "encoder-pinned"):
        if name.startswith("encoder"):
            source = scratch / "encoder.onnx"
            pf.save(pf.load(ENCODER), source)
            feed = {"chunk": rng.random((1, 4, 16), "f"), "cache": rng.random((1, 8, 16), "f")}
        else:
            source, feed = real_models.fetch(name), real_models.feeds(name)[1]
        paths = [source, scratch / "after.onnx"]
        pf.rewrite(*paths, dims=PINS["encoder"] if "pinned" in name else None, verify=False)
        lost = fused_ops(paths[0], scratch) - fused_ops(paths[1], scratch)
        opening = paired([lambda path=path: start(path) for path in paths], SECONDS / 4, 5)
        running = compare_runs(paths, feed)
        times = (f"{t * 1000:.3g} | {ratio:.3f}" for t, ratio in (running, opening))
        print_row(name, *times, dict(lost) or "none")


def compare_runs(paths, feed):
    """Over several pairs of sessions, since where a session's memory lands moves it by percents."""
    results = []
    for turn in range(4):
        order = -1 if turn % 2 else 1
        ort.set_seed(0)
        sessions = [start(path) for path in paths[::order]][::order]
        actions = [lambda session=session: session.run(None, feed) for session in sessions]
        paired(actions, 0, 2)  # warm-up
        results.append(paired(actions, SECONDS / 4, 4))
    return tuple(map(statistics.median, zip(*results)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        {"count": count, "speed": speed}[sys.argv[1]](Path(folder), sys.argv[2:])
