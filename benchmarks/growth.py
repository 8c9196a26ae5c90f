"""How time and memory above start-up grow from 4,000 to 40,000 nodes.

Usage: python benchmarks/growth.py [FAMILY...]
"""

import sys
import tempfile
from pathlib import Path

import onnx
import onnx.parser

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


# Start-up varies by more than a small graph takes, so the clock starts after the imports.
COMMAND = """import pathlib, sys, time
import onnx_preflight.checks, onnx_preflight.memory, onnx_preflight.workflow
from onnx_preflight.cli import run
log, began = pathlib.Path(sys.argv.pop(1)), time.perf_counter()
status = run()
log.write_text(str(time.perf_counter() - began))
sys.exit(status)"""
FAMILIES = {family.__name__: family for family in (chain, strides, wide, initializers)}


def measure(arguments, log):
    _, peak = timed([sys.executable, "-c", COMMAND, log, *arguments], (0, 1))
    return float(log.read_text()), peak


def main(names, scratch):
    source = scratch / "in.onnx"
    print_row("Graph", "Command", "4,000 nodes", "40,000 nodes", "Time", "Memory", header=True)
    for name in names:
        shape = FAMILIES[name](10).graph.input[0].type.tensor_type.shape
        commands = {
            "rewrite": ["-o", scratch / "out.onnx", "--no-verify"],
            "check": [],
            "check --ignore load,spec": [],  # without ONNX Runtime's trial load
            "plan": [f"--dim={dim.dim_param}=1..1000" for dim in shape.dim if dim.dim_param],
        }
        found = {command: [] for command in commands}
        for nodes in (10, 4_000, 40_000):
            onnx.save(FAMILIES[name](nodes), source)
            for command, flags in commands.items():
                arguments = [*command.split(), source, *flags]
                runs = (measure(arguments, scratch / "log") for _ in range(3))
                found[command].append(min(runs))
        for command, (start, *sizes) in found.items():
            small, large = ([a - b for a, b in zip(size, start)] for size in sizes)
            cells = ("{:.2f} s, {:.0f} MiB".format(*size) for size in (small, large))
            print_row(name, command, *cells, *(f"{b / a:.1f}x" for a, b in zip(small, large)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1:] or FAMILIES, Path(folder))
