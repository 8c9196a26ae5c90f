"""Download the real models, rewrite them, and check bits, size and sentinels.

The judge is ONNX Runtime itself, at the listed sizes, and not our own verifier.
Usage: python benchmarks/rewrite_real.py [MODEL...]
"""

import sys
import tempfile
from pathlib import Path

import onnx_preflight as pf
import real_models
from common import exact_session, print_row, same_bits, seeded
from onnx_preflight.analysis import is_sentinel
from onnx_preflight.graph import all_nodes


def sentinel_slices(path):
    model = pf.load(path)
    facts = pf.analyze(model)
    slices = (node for node in all_nodes(model) if node.op_type == "Slice")
    return sum(
        any(is_sentinel(x) for value in node.inputs[1:3] for x in facts[value].elements or ())
        for node in slices
    )


def results(path, feeds):
    session = exact_session(seeded(path))
    return [session.run(None, feed) for feed in feeds]


def main(names):
    print_row("Model", "Nodes", "Sentinel Slices", "Bytes", "Bit-identical", header=True)
    good = True
    for name in names:
        source, feeds = real_models.fetch(name), real_models.feeds(name)
        with tempfile.TemporaryDirectory() as scratch:
            output = Path(scratch, "model.onnx")
            report = pf.rewrite(source, output, verify=False)
            identical = same_bits(results(source, feeds), results(output, feeds))
            left = sentinel_slices(output)
        good &= identical and not left and report.bytes_after <= 1.01 * report.bytes_before + 65536
        print_row(
            name,
            f"{report.nodes_before:,} to {report.nodes_after:,}",
            f"{sentinel_slices(source)} to {left}",
            f"{report.bytes_before:,} to {report.bytes_after:,}",
            "yes" if identical else "NO",
        )
    return 0 if good else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or real_models.MODELS))
