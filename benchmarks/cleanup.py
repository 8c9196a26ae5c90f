"""Nodes left by the default rewrite, against onnxslim and onnxsim. Constant nodes do not count.

The peers also fuse ops, and drop nodes that matter only to the sign of a zero. "Inexact" is how
many of our nodes the better peer saves in those ways. The exit status says if others are left.
The peers' counts are cached beside the models, by the peer's version.

Usage: python benchmarks/cleanup.py [MODEL or FILE or dynamo or trained]...
`dynamo` stands for the dynamo exports of export_architectures.py. Those are untrained, so their
biases are all 0 and their scales all 1. `trained` stands for copies with noise added to these.
"""

import json
import subprocess
import sys
import tempfile
from collections import Counter
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx

import onnx_preflight as pf
import real_models
from common import print_row
from onnx_preflight.graph import stored_tensor

LINEAR = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
AFFINE = {"Add", "BatchNormalization", "Div", "Mul", "Sub"}
ATTENTION = Counter(Div=1, MatMul=5, Reshape=3, Softmax=1, Transpose=4)  # that onnxsim fuses
PEER_MEMORY = 12 * 2**30  # onnxsim can take the whole machine
PEERS = {
    "onnxslim": "onnxslim.slim(model)",
    "onnxsim": "onnxsim.simplify(model)[0]",
}
COUNT = """import collections, json, resource, sys, onnx, onnx_ir, {peer}
resource.setrlimit(resource.RLIMIT_DATA, ({memory}, {memory}))
model = onnx.load(sys.argv[1])
nodes = onnx_ir.from_proto({call}).graph.all_nodes()
json.dump(collections.Counter(node.op_type for node in nodes), open(sys.argv[2], "w"))"""


def peer_ops(peer, path):
    """How many nodes of each op the peer leaves. None if it fails."""
    key = f"{path.stem}-{path.stat().st_size}-{peer}-{version(peer)}.json"
    cached = real_models.CACHE / "cleanup" / key
    if not cached.exists():
        cached.parent.mkdir(parents=True, exist_ok=True)
        code = COUNT.format(peer=peer, call=PEERS[peer], memory=PEER_MEMORY)
        with tempfile.TemporaryDirectory() as cwd:  # some peers leave files there
            argv = [sys.executable, "-c", code, path.resolve(), cached]
            if subprocess.run(argv, cwd=cwd, capture_output=True, check=False).returncode:
                cached.write_text("null")
    counts = json.loads(cached.read_text())
    return counts and Counter({op: n for op, n in counts.items() if op != "Constant"})


def fusable_nodes(model):
    """Those that scale or shift by constants, next to a Conv or MatMul or to another such op."""
    affine = [
        node
        for node in model.graph.all_nodes()
        if node.op_type in AFFINE
        and sum(stored_tensor(value, model) is None for value in node.inputs) == 1
    ]
    found = set()
    for node in (*affine, *reversed(affine)):
        neighbours = (*node.predecessors(), *node.successors())
        if any(other in found or other.op_type in LINEAR for other in neighbours):
            found.add(node)
    return found


def inexact_ops(model, theirs):
    """The ops that a peer can save only by fusing, or by changing the sign of a zero."""
    found = fusable_nodes(model)
    for node in model.graph.all_nodes():
        stored = [tensor for value in node.inputs if (tensor := stored_tensor(value, model))]
        adds_zeros = node.op_type == "Add" and any(not tensor.numpy().any() for tensor in stored)
        swaps_where = node.op_type == "Not" and {n.op_type for n in node.successors()} == {"Where"}
        # Projections of one tensor become one MatMul and a Split.
        is_projection = node.op_type == "MatMul" and stored and len(node.inputs[0].uses()) > 1
        if adds_zeros or swaps_where or is_projection:
            found.add(node)
    counts = Counter(node.op_type for node in found)
    blocks = theirs["Attention"] - ops(model)["Attention"]
    return counts + Counter({op: count * blocks for op, count in ATTENTION.items()})


def ops(model):
    return Counter(node.op_type for node in model.graph.all_nodes() if node.op_type != "Constant")


def as_if_trained(path):
    model, rng = onnx.load(path), np.random.default_rng(0)
    for tensor in model.graph.initializer:
        array = onnx.numpy_helper.to_array(tensor)
        if array.dtype == np.float32 and array.size > 4 and set(array.flat) in ({0}, {1}):
            noisy = array + rng.random(array.shape, np.float32) / 10
            tensor.CopyFrom(onnx.numpy_helper.from_array(noisy, tensor.name))
    copy = real_models.CACHE / "cleanup" / f"{path.stem}.trained.onnx"
    copy.parent.mkdir(exist_ok=True)
    onnx.save(model, copy)
    return copy


def paths_of(names):
    for name in names:
        if name in ("dynamo", "trained"):
            for path in sorted((real_models.CACHE / "architectures").glob("*.dynamo.onnx")):
                yield path.name.split(".")[0], as_if_trained(path) if name == "trained" else path
        else:
            yield name, real_models.fetch(name) if name in real_models.MODELS else Path(name)


def main(names):
    print_row("Model", "Original", *PEERS, "Ours", "Inexact", "Size", header=True)
    good = True
    for name, path in paths_of(names):
        with tempfile.TemporaryDirectory() as scratch:
            report = pf.rewrite(path, Path(scratch, "model.onnx"), verify=False)
            result = pf.load(report.files[0])
            ours, theirs = ops(result), [peer_ops(peer, path) for peer in PEERS]
            saved = {
                peer.total(): ((ours - peer) & inexact_ops(result, peer)).total()
                for peer in filter(None, theirs)
            }
        good &= all(ours.total() - inexact <= total for total, inexact in saved.items())
        counts = [each.total() if each else "fails" for each in (ops(pf.load(path)), *theirs, ours)]
        inexact = saved[min(saved)] if saved else 0
        print_row(name, *counts, inexact, f"{report.bytes_after / report.bytes_before:.2f}")
    return 0 if good else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or real_models.MODELS))
