"""How CPU time and memory grow with ten times the work, and two costs beside their baselines.

Time is that of the command and its workers, above that for a graph of ten nodes.
Usage: python benchmarks/growth.py [--rounds N] [CASE]...
A case is FAMILY, FAMILY:COMMAND, `folder`, `forest`, or the .onnx file of a decoder.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

import onnx_preflight as pf
from common import print_row, timed

MAX = 2**63 - 1


def model(outputs, constants, lines, dims="N,4"):
    return onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 18]> g (float[{dims}] x0) => ({outputs})
        <int64[1] z = {{0}}, int64[1] one = {{1}}, int64[1] two = {{2}}, int64[1] four = {{4}},
         int64[1] end = {{{MAX}}}{constants}> {{ {" ".join(lines)} }}"""
    )


def chain(nodes):
    """Each block slices, concatenates and strides the last one's dynamic length."""
    blocks = nodes // 8
    lines = (
        f"a{i} = Slice(x{i}, one, end, one) b{i} = Concat<axis=1>(a{i}, x{i}) "
        f"c{i} = Slice(b{i}, z, end, one, two) s{i} = Shape(c{i}) n{i} = Gather(s{i}, z) "
        f"t{i} = Concat<axis=0>(n{i}, rest, four) r{i} = Reshape(c{i}, t{i}) x{i + 1} = Tanh(r{i})"
        for i in range(blocks)
    )
    return model(f"float[?,?,4] x{blocks}", ", int64[1] rest = {-1}", lines, dims="N,T,4")


def strides(nodes):
    """Strided Slice, Concat, Shape and Reshape, each step on the last one's result."""
    steps = nodes // 5
    lines = (
        f"s{i} = Slice(x{i}, one, end, z, two) c{i} = Concat<axis=0>(s{i}, x0) "
        f"n{i} = Shape<end=1>(c{i}) t{i} = Concat<axis=0>(n{i}, four) "
        f"x{i + 1} = Reshape(c{i}, t{i})"
        for i in range(steps)
    )
    return model(f"float[?,4] x{steps}", "", lines)


def wide(nodes):
    """One sentinel and one tensor with thousands of users, all of which meet in one node."""
    count = nodes // 2
    lines = [f"s{i} = Slice(x0, one, end, z) a{i} = Add(s{i}, bias)" for i in range(count)]
    lines.append(f"y = Concat<axis=0>({', '.join(f'a{i}' for i in range(count))})")
    return model("float[?,4] y", ", float[4] bias = {1, 2, 3, 4}", lines)


def initializers(nodes):
    """An fp16 weight behind a Cast for every other node."""
    count = nodes // 2
    weights = "".join(f", float16[4] w{i} = {{{i % 9999}, 1, 2, 3}}" for i in range(count))
    lines = (f"f{i} = Cast<to=1>(w{i}) x{i + 1} = Add(x{i}, f{i})" for i in range(count))
    return model(f"float[N,4] x{count}", weights, lines)


def functions(nodes):
    """A function of three nodes for each call, all with the same names inside."""
    count = nodes // 4
    calls = (f"s{i + 1} = local.f{i}(s{i})" for i in range(count))
    proto = model(f"float[?,4] s{count}", "", ["s0 = Slice(x0, one, end, z)", *calls])
    proto.opset_import.add(domain="local", version=1)
    for i in range(count):
        text = f"""<domain: "local", opset_import: ["": 18]> f{i} (a) => (b)
            {{ c = Identity(a) d = Constant<value_float={i}.5>() b = Add(c, d) }}"""
        proto.functions.append(onnx.parser.parse_function(text))
    return proto


def forest(trees, depth):
    """Full trees, as skl2onnx writes them: one item of each list for every tree node."""
    rng, size, inner = np.random.default_rng(0), 2 ** (depth + 1) - 1, 2**depth - 1
    ids, tree_ids = np.tile(np.arange(size), trees), np.repeat(np.arange(trees), size)
    leaf = ids >= inner
    lists = {
        "nodes_treeids": tree_ids,
        "nodes_nodeids": ids,
        "nodes_featureids": rng.integers(0, 4, ids.size),
        "nodes_values": rng.random(ids.size),
        "nodes_modes": np.where(leaf, "LEAF", "BRANCH_LEQ"),
        "nodes_truenodeids": np.where(leaf, 0, 2 * ids + 1),
        "nodes_falsenodeids": np.where(leaf, 0, 2 * ids + 2),
        "nodes_hitrates": np.ones(ids.size),
        "nodes_missing_value_tracks_true": np.zeros_like(ids),
        "target_treeids": tree_ids[leaf],
        "target_nodeids": ids[leaf],
        "target_ids": np.zeros_like(ids[leaf]),
        "target_weights": rng.random(leaf.sum()),
    }
    proto = model("float[N,1] y", "", ["y = ai.onnx.ml.TreeEnsembleRegressor<n_targets=1>(x0)"])
    proto.opset_import.add(domain="ai.onnx.ml", version=3)
    attributes = (onnx.helper.make_attribute(name, items.tolist()) for name, items in lists.items())
    proto.graph.node[0].attribute.extend(attributes)
    return proto


# Start-up varies by more than a small graph takes, so the clock starts after the imports.
TIMED = """import os, pathlib, sys
{imports}
log, began = pathlib.Path(sys.argv.pop(1)), sum(os.times()[:4])
status = {call}
log.write_text(str(sum(os.times()[:4]) - began))
sys.exit(status)"""
COMMAND = TIMED.format(
    imports="import onnx_preflight.checks, onnx_preflight.memory, onnx_preflight.workflow\n"
    "from onnx_preflight.cli import run",
    call="run()",
)
LOAD = TIMED.format(
    imports="import onnxruntime", call="not onnxruntime.InferenceSession(sys.argv[1])"
)
FAMILIES = {family.__name__: family for family in (chain, strides, wide, initializers, functions)}
COMMANDS = ("rewrite", "check", "plan")


class Bench:
    """Prints rows of the table, from files in one scratch folder."""

    def __init__(self, scratch, rounds):
        self._scratch, self._rounds = scratch, rounds
        self._source, self._output = scratch / "in.onnx", scratch / "out.onnx"

    def _measure(self, *arguments, program=COMMAND, before=lambda: None):
        """Seconds and MiB of the quickest round."""
        log, runs = self._scratch / "log", []
        for _ in range(self._rounds):
            before()
            _, peak = timed([sys.executable, "-c", program, log, *arguments], (0, 1))
            runs.append((float(log.read_text()), peak))
        return min(runs)

    def _print_growth(self, work, command, start, *sizes):
        small, large = ([a - b for a, b in zip(size, start)] for size in sizes)
        cells = ("{:.2f} s, {:.0f} MiB".format(*size) for size in (small, large))
        print_row(work, command, *cells, f"{large[0] / small[0]:.1f}x")

    def family(self, name, command):
        sizes = (10, 400, 4_000) if name == "functions" else (10, 4_000, 40_000)
        found = []
        for nodes in sizes:
            onnx.save(proto := FAMILIES[name](nodes), self._source)
            dims = proto.graph.input[0].type.tensor_type.shape.dim
            flags = {
                "rewrite": ["-o", self._output, "--no-verify"],
                "check": [],
                "plan": [f"--dim={dim.dim_param}=1..1000" for dim in dims if dim.dim_param],
            }
            self._output.unlink(missing_ok=True)
            found.append(self._measure(command, self._source, *flags[command]))
        self._print_growth(f"{name}, {sizes[1]:,} nodes", command, *found)

    def folder(self):
        """Small files beside a model, copied to a new folder and then over their older copies."""
        source, output = self._scratch / "in", self._scratch / "out"
        source.mkdir()
        onnx.save(chain(10), source / "model.onnx")
        arguments = "rewrite", source, "-o", output, "--no-verify"
        first, again = [], []

        def edit():
            for path in source.glob("*.txt"):
                path.write_text(path.read_text() + "more")

        for count in (0, 200, 2_000):
            for index in range(count):
                (source / f"{index}.txt").write_text(str(index))
            first.append(self._measure(*arguments, before=lambda: shutil.rmtree(output, True)))
            again.append(self._measure(*arguments, before=edit))
        self._print_growth("folder, 200 files", "rewrite", *first)
        self._print_growth("folder, 200 changed files", "rewrite", *again)

    def forest(self):
        onnx.save(forest(100, 9), self._source)
        load, _ = self._measure(self._source, program=LOAD)
        check, _ = self._measure("check", self._source)
        print(f"forest: check {check:.2f} s, the runtime's load {load:.2f} s, {check / load:.1f}x")

    def unnamed(self, decoder):
        """`verify` on a decoder's rewrite, with and without the names of its dims."""
        proto, seconds = onnx.load(decoder), []
        for _ in ("named", "unnamed"):
            onnx.save(proto, self._source)
            pf.rewrite(self._source, self._output, verify=False)
            seconds.append(self._measure("verify", self._source, self._output)[0])
            proto.graph.ClearField("value_info")
            for port in (*proto.graph.input, *proto.graph.output):
                for dim in port.type.tensor_type.shape.dim:
                    if dim.dim_param:
                        dim.Clear()
        named, unnamed = seconds
        print(f"decoder: without names {unnamed:.2f} s, with {named:.2f} s, {unnamed / named:.1f}x")


def main(bench, names):
    print_row("Work", "Command", "Once", "Ten times", "Time", header=True)
    for name in names:
        family, _, command = name.partition(":")
        if name.endswith(".onnx"):
            bench.unnamed(name)
        elif name in ("folder", "forest"):
            getattr(bench, name)()
        else:
            for each in [command] if command else COMMANDS:
                bench.family(family, each)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", default=[*FAMILIES, "folder", "forest"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        main(Bench(Path(folder), options.rounds), options.names)
