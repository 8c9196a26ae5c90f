"""Stated shapes against those that ONNX Runtime really produces, for us and three peers.

A value is known if its stated dims evaluate to numbers from the input dims alone, and wrong if
those differ from the run's. Run benchmarks/export_torch.py first to include its two models.
Usage: python benchmarks/shapes.py [corpus | nodes | MODEL]...
"""

import logging
import math
import multiprocessing
import re
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

import node_cases
import onnx_preflight as pf
import real_models
from common import print_row
from onnx_preflight.analysis import Origin, symbols_of
from shape_truth import all_values, input_sizes, tracing_session, wrong_claims

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support import CASES, load_case

PEER_SECONDS = 60
_FUNCTIONS = {"floor": math.floor, "ceiling": math.ceil, "Min": min, "Max": max, "Abs": abs}
_FUNCTIONS |= {"min": min, "max": max, "Mod": lambda a, b: a % b, "__builtins__": {}}


def by_onnx(proto):
    return onnx.shape_inference.infer_shapes(proto, data_prop=True)


def by_onnx_shape_inference(proto):
    from onnx_shape_inference import infer_symbolic_shapes

    return ir.to_proto(infer_symbolic_shapes(ir.from_proto(proto)))


def by_runtime_tool(proto):
    from onnxruntime.tools.symbolic_shape_infer import SymbolicShapeInference

    return SymbolicShapeInference.infer_shapes(proto, auto_merge=True)


PEERS = {
    "ONNX": by_onnx,
    "onnx-shape-inference": by_onnx_shape_inference,
    "ORT's tool": by_runtime_tool,
}


def stated_by(peer, data):
    logging.disable()
    try:
        graph = PEERS[peer](onnx.load_from_string(data)).graph
    except Exception:
        return {}
    typed = [(v.name, v.type.tensor_type) for v in (*graph.value_info, *graph.output)]
    return {
        name: [d.dim_value if d.HasField("dim_value") else d.dim_param for d in t.shape.dim]
        for name, t in typed
        if t.HasField("shape")
    }


class Peers:
    """Runs them in a process of their own, since one can hang."""

    def __init__(self):
        self.pool = multiprocessing.get_context("spawn").Pool(1)

    def stated(self, peer, proto):
        try:
            return self.pool.apply_async(stated_by, (peer, proto.SerializeToString())).get(
                PEER_SECONDS
            )
        except multiprocessing.TimeoutError:
            self.pool.terminate()
            self.__init__()
            return {}


def number(dim, sizes):
    try:
        return dim if isinstance(dim, int) else int(eval(dim, _FUNCTIONS, sizes))
    except Exception:
        return None


def plain(proto):
    """The model without stored shapes, and with input dim names that every tool can parse."""
    del proto.graph.value_info[:]
    for value in proto.graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    for value in proto.graph.input:
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if not dim.HasField("dim_value") or dim.dim_value < 0:
                name = dim.dim_param if dim.dim_param.strip("?") else f"{value.name}_{axis}"
                dim.dim_param = "d_" + re.sub(r"\W", "_", name)
    return proto


def score(proto, feeds, peers):
    """Counts of values, and for each tool of those known and those wrong."""
    model, counts = ir.from_proto(plain(proto)), Counter()
    analysis, session = pf.analyze(model), tracing_session(proto)
    stated = {peer: peers.stated(peer, proto) for peer in PEERS}
    made = {
        value.name for node in model.graph if node.op_type != "Constant" for value in node.outputs
    }
    for feed in feeds:
        values, sizes = all_values(session, feed), input_sizes(model, feed)
        for wrong in wrong_claims(model, analysis, feed, values):
            counts["ours", "wrong"] += 1
            print(wrong, file=sys.stderr)
        for name in made & values.keys():
            counts["values"] += 1
            dims = analysis[name].dims
            origins = {Origin.CAPPED} if dims is None else {s.origin for s in symbols_of(dims)}
            counts["ours", "known"] += origins <= {Origin.INPUT}
            counts["data"] += Origin.LENGTH in origins
            for peer, shapes in stated.items():
                if name in shapes:
                    claim, real = [number(dim, sizes) for dim in shapes[name]], values[name].shape
                    counts[peer, "known"] += None not in claim
                    agree = len(claim) == len(real) and all(
                        c in (None, r) for c, r in zip(claim, real)
                    )
                    counts[peer, "wrong"] += not agree
    return counts


def subjects(name):
    rng = np.random.default_rng(0)
    if name == "corpus":
        yield from ((ir.to_proto(model), feeds) for model, feeds in map(load_case, CASES))
    elif name == "nodes":
        for case in node_cases.cases():
            _, proto, feed = list(node_cases.variants(case, freeze_integers=True))[1]
            try:
                all_values(tracing_session(proto), feed)
            except Exception:
                continue
            yield proto, [feed]
    elif name in real_models.MODELS:
        yield onnx.load(real_models.fetch(name)), real_models.feeds(name)
    elif (real_models.CACHE / f"{name}.onnx").exists():
        proto = onnx.load(real_models.CACHE / f"{name}.onnx")
        if name == "distilgpt2":
            ids = [rng.integers(0, 999, shape) for shape in ((1, 1), (2, 7), (3, 33))]
            yield proto, [{"x": x, "attention_mask": np.ones_like(x)} for x in ids]
        else:
            yield (
                proto,
                [{proto.graph.input[0].name: rng.random((b, 80, 3000), "f")} for b in (1, 2)],
            )


def main(names):
    print_row("Known / wrong", "Values", "Ours", "Ours, by data", *PEERS, header=True)
    peers, wrong = Peers(), 0
    for name in names:
        counts = sum((score(proto, feeds, peers) for proto, feeds in subjects(name)), Counter())
        if total := counts["values"]:
            ours, *others = (
                f"{counts[t, 'known'] / total:.1%} / {counts[t, 'wrong']}" for t in ("ours", *PEERS)
            )
            print_row(name, f"{total:,}", ours, f"{counts['data'] / total:.1%}", *others)
            wrong += counts["ours", "wrong"]
    peers.pool.terminate()
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(
        main(
            sys.argv[1:]
            or ["corpus", "nodes", *real_models.MODELS, "distilgpt2", "whisper_encoder"]
        )
    )
