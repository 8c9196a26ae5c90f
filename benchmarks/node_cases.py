"""ONNX's own node tests through the pipeline: bits must hold, and no stated shape may be wrong.

Each test runs twice: with its inputs frozen as initializers, and with every dim symbolic.
Usage: python benchmarks/node_cases.py [PART_OF_NAME]
"""

import logging
import sys
import warnings
from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
from onnx.backend.test.case.node import collect_testcases

import onnx_preflight as pf
from common import exact_session, print_row, same_bits
from shape_truth import all_values, tracing_session, wrong_claims


def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return sorted(collect_testcases(None), key=lambda case: case.name)


def variants(case, *, freeze_integers=False):
    """The frozen and the symbolic model, each with its feed."""
    data = case.data_sets[0][0]
    arrays = [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in data]
    feed = {
        v.name: np.asarray(x) if np.isscalar(x) else x
        for v, x in zip(case.model.graph.input, arrays)
    }
    tensors = {v.name for v in case.model.graph.input if v.type.HasField("tensor_type")}
    small = {
        n for n in tensors if feed[n].ndim <= 1 and (feed[n].dtype.kind == "i" or feed[n].size <= 8)
    }
    for kind, frozen in (("frozen", tensors), ("symbolic", small if freeze_integers else set())):
        proto = onnx.ModelProto()
        proto.CopyFrom(case.model)
        proto.ir_version = max(proto.ir_version, 4)
        graph = proto.graph
        graph.initializer.extend(onnx.numpy_helper.from_array(feed[n], n) for n in sorted(frozen))
        kept = [value for value in graph.input if value.name not in frozen]
        del graph.input[:]
        graph.input.extend(kept)
        for value in (*graph.input, *graph.output) if kind == "symbolic" else ():
            for axis, dim in enumerate(value.type.tensor_type.shape.dim):
                dim.dim_param = f"{value.name}_{axis}"
        yield kind, proto, {name: x for name, x in feed.items() if name not in frozen}


def outcome(proto, feed):
    """`identical`, `skipped` if ONNX Runtime cannot run it or is random, or what went wrong."""
    try:
        expected = exact_session(proto).run(None, feed)
        if not same_bits(expected, exact_session(proto).run(None, feed)):
            return "skipped"
    except Exception:
        return "skipped"
    model = ir.from_proto(proto)
    try:
        values = all_values(tracing_session(proto), feed)
    except RuntimeError:  # an intermediate of a type that NumPy lacks
        values = {}
    if wrong := wrong_claims(model, pf.analyze(model), feed, values):
        return wrong[0]
    try:
        found = exact_session(ir.to_proto(pf.pipeline()(model).model)).run(None, feed)
    except Exception as error:
        return f"fails: {error.__cause__ or error}"
    return "identical" if same_bits(expected, found) else "different bits"


def main(part=""):
    logging.getLogger("onnx_preflight").setLevel(logging.ERROR)
    counts = Counter()
    for case in (case for case in cases() if part in case.name):
        for kind, proto, feed in variants(case):
            result = outcome(proto, feed)
            if result not in ("identical", "skipped"):
                print(f"{case.name} ({kind}): {result}"[:300], flush=True)
                result = "wrong"
            counts[kind, result] += 1
    print_row("Variant", "Identical", "Wrong", "Not runnable, or random", header=True)
    for kind in ("frozen", "symbolic"):
        print_row(kind, *(counts[kind, result] for result in ("identical", "wrong", "skipped")))
    return int(any(result == "wrong" for _, result in counts))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
