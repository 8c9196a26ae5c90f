"""Seed bugs into the real models. Does `verify` catch them and name the node? Do the peers?

A mutant counts if, at one of the model's listed sizes, it fails or gives other bits than the
original under ONNX Runtime. Every second mutant also has the names of its values shuffled.
No mutant may be proven. The decoders come from export_decoders.py.
"""

import argparse
import contextlib
import io
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
from onnxsim import model_checking
from onnxslim import utils as slim

import real_models
from common import exact_session, print_row
from mutants import DECODER_KINDS, KINDS, disguise, mutants
from onnx_preflight.graph import RANDOM_OPS
from onnx_preflight.verification import verify

COLUMNS = ("Mutants", "Caught", "Proven", "Node named", "onnxslim", "onnxsim")
SLOW = ("piper", "kokoro", "whisper_mel")
DECODERS = ("tiny_llama", "tiny_gpt2", "tiny_llama_dynamo")


def decoder_feed(model, new, past, left_padding=0):
    rng = np.random.default_rng(0)
    mask = np.ones((2, past + new), np.int64)
    mask[1, :left_padding] = 0
    known = {
        "input_ids": rng.integers(0, 300, (2, new)),
        "attention_mask": mask,
        "position_ids": np.maximum(mask.cumsum(1) - 1, 0)[:, past:],
    }
    return {
        value.name: known[value.name]
        if value.name in known
        else rng.normal(size=(2, value.shape[1], past, value.shape[3])).astype(np.float32)
        for value in model.graph.inputs
    }


def load(name):
    """A model's file, the model, its feeds, and the kinds of bug to seed."""
    if name not in DECODERS:
        path = real_models.fetch(name)
        return path, ir.load(path), real_models.feeds(name), KINDS
    path = real_models.CACHE / f"{name}.onnx"
    if not path.exists():
        sys.exit(f"{path} is missing; run benchmarks/export_decoders.py")
    model = ir.load(path)
    calls = [(9, 0), (3, 5), (1, 9), (2, 300), (9, 0, 4)]
    return path, model, [decoder_feed(model, *call) for call in calls], KINDS + DECODER_KINDS


def session(model):
    proto = ir.to_proto(model)
    for seed, node in enumerate(n for n in proto.graph.node if n.op_type in RANDOM_OPS):
        node.attribute.append(onnx.helper.make_attribute("seed", float(seed)))
    return exact_session(proto)


def results(model, feeds):
    opened = session(model)
    return ([(x.shape, x.tobytes()) for x in opened.run(None, feed)] for feed in feeds)


def really_differs(mutant, feeds, expected):
    """None if it does not even load, which any check would notice."""
    try:
        found = results(mutant, feeds)
    except Exception:
        return None
    try:
        return any(ours != theirs for ours, theirs in zip(expected, found))
    except Exception:
        return True


def traced_shapes(model, feed):
    copy = model.clone()
    shapes = [node.outputs[0] for node in copy.graph if node.op_type == "Shape"]
    copy.graph.outputs.extend(value for value in shapes if not value.is_graph_output())
    names = [value.name for value in shapes]
    return dict(zip(names, session(copy).run(names, feed))) if names else {}


def onnxslim_accepts(a, b):
    feed, expected, _ = slim.check_onnx(a)
    return slim.check_result(expected, slim.onnxruntime_inference(b, feed)[0])


def onnxsim_accepts(a, b):
    return model_checking.compare(b, a, n_times=1, verbose=False)


def accepts(check, a, b):
    np.random.seed(1)  # with 0, onnxslim draws a speed at which Kokoro runs for minutes
    with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(Exception):
        return bool(check(a, b))
    return False


def score(name, count, seed, folder, with_peers):
    path, model, feeds, kinds = load(name)
    rng, tally = np.random.default_rng(seed), Counter()
    expected, traced = list(results(model, feeds)), traced_shapes(model, feeds[1])
    proto = ir.to_proto(model)
    # A check that rejects the model against itself, or cannot run it, catches nothing.
    checks = {"onnxslim": onnxslim_accepts, "onnxsim": onnxsim_accepts} if with_peers else {}
    peers = {peer: check for peer, check in checks.items() if accepts(check, proto, proto)}
    for kind in kinds:
        wanted = tally["Mutants"] + count
        for _, (mutant, place) in zip(range(4 * count), mutants(model, kind, traced, rng)):
            if not really_differs(mutant, feeds, expected):
                continue
            if tally["Mutants"] % 2:
                disguise(mutant, rng)
            ir.save(mutant, folder / "mutant.onnx")
            started = time.perf_counter()
            report = verify(path, folder / "mutant.onnx")
            seconds, caught = time.perf_counter() - started, report.verdict == "different"
            named = caught and report.first_difference.node == place
            tally.update({"Mutants": 1, "Caught": int(caught), "Node named": int(named)})
            tally["Proven"] += verify(path, folder / "mutant.onnx", prove_only=True).proven
            tally.update(p for p in peers if not accepts(peers[p], proto, ir.to_proto(mutant)))
            outcome = "named" if named else "caught" if caught else f"MISSED ({report})"
            print(f"{name} {kind.__name__} {place} {seconds:.0f} s: {outcome}", file=sys.stderr)
            if tally["Mutants"] == wanted:
                break
    return tally, peers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*real_models.MODELS, *DECODERS])
    parser.add_argument("--each", type=int, default=3, help="of each kind; a third if slow")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-peers", action="store_true")
    args = parser.parse_args()
    ort.set_default_logger_severity(4)
    print_row("Model", *COLUMNS, header=True)
    total = Counter()
    with tempfile.TemporaryDirectory() as folder:
        for name in args.models:
            count = -(-args.each // 3) if name in SLOW else args.each
            tally, peers = score(name, count, args.seed, Path(folder), not args.no_peers)
            cells = [tally[c] if c in (*COLUMNS[:4], *peers) else "cannot check" for c in COLUMNS]
            print_row(name, *cells)
            total += tally
    print_row("all", *(total[column] for column in COLUMNS))


if __name__ == "__main__":
    main()
