"""Nodes left by the default rewrite, against onnxslim and onnxsim. Constant nodes do not count.

The peers also fuse constant scales and biases into a Conv or MatMul, which changes bits. "Fused"
is how many of our nodes the better peer saves that way.
The peers' counts are cached beside the models, by the peer's version.
Usage: python benchmarks/cleanup.py [MODEL or FILE]...
"""

import json
import subprocess
import sys
import tempfile
from collections import Counter
from importlib.metadata import version
from pathlib import Path

import onnx_preflight as pf
import real_models
from common import print_row
from onnx_preflight.graph import stored_tensor

LINEAR = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
AFFINE = {"Add", "BatchNormalization", "Div", "Mul", "Sub"}
PEERS = {
    "onnxslim": "onnxslim.slim(model)",
    "onnxsim": "onnxsim.simplify(model)[0]",
}
COUNT = """import collections, json, sys, onnx, onnx_ir, {peer}
model = onnx.load(sys.argv[1])
nodes = onnx_ir.from_proto({call}).graph.all_nodes()
json.dump(collections.Counter(node.op_type for node in nodes), open(sys.argv[2], "w"))"""


def peer_ops(peer, path):
    """How many nodes of each op the peer leaves. None if it fails."""
    key = f"{path.stem}-{path.stat().st_size}-{peer}-{version(peer)}.json"
    cached = real_models.CACHE / "cleanup" / key
    if not cached.exists():
        cached.parent.mkdir(parents=True, exist_ok=True)
        code = COUNT.format(peer=peer, call=PEERS[peer])
        with tempfile.TemporaryDirectory() as cwd:  # some peers leave files there
            argv = [sys.executable, "-c", code, path.resolve(), cached]
            if subprocess.run(argv, cwd=cwd, capture_output=True, check=False).returncode:
                cached.write_text("null")
    counts = json.loads(cached.read_text())
    return counts and Counter({op: n for op, n in counts.items() if op != "Constant"})


def fusable_ops(model):
    """The ops that scale or shift by constants, next to a Conv or MatMul or to another such op."""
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
    return Counter(node.op_type for node in found)


def ops(model):
    return Counter(node.op_type for node in model.graph.all_nodes() if node.op_type != "Constant")


def main(names):
    print_row("Model", "Original", *PEERS, "Ours", "Fused", "Size", header=True)
    good = True
    for name in names:
        path = real_models.fetch(name) if name in real_models.MODELS else Path(name)
        with tempfile.TemporaryDirectory() as scratch:
            report = pf.rewrite(path, Path(scratch, "model.onnx"), verify=False)
            result = pf.load(report.files[0])
        ours, theirs = ops(result), [peer_ops(peer, path) for peer in PEERS]
        best = min(filter(None, theirs), key=Counter.total, default=ours)
        fused = ((ours - best) & fusable_ops(result)).total()
        good &= ours.total() - fused <= best.total()
        counts = [each.total() if each else "fails" for each in (ops(pf.load(path)), *theirs, ours)]
        print_row(name, *counts, fused, f"{report.bytes_after / report.bytes_before:.2f}")
    return 0 if good else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or real_models.MODELS))
