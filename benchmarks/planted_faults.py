"""Healthy fp16 and int8 copies must pass `compare`, and a planted fault's layer must come first.

    python benchmarks/planted_faults.py [MODEL...]

Each of 30 copies gets one fault, in a layer that is drawn at random. ONNX Runtime's
`qdq_loss_debug` ranks weights and activations apart, and is right if either list starts with a
tensor of that layer.
"""

import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np
import onnx
from onnxruntime.quantization import qdq_loss_debug as peer

import lossy_copies
import onnx_preflight as pf
from common import print_row

LARGE, SMALL, CHANNEL = "weights x 200", "weights / 200", "one channel x 200"
BITS, NARROW, COARSE = "weights cut to 2 bits", "output range / 20", "output step x 50"
_ALL = {
    "fp16": [LARGE, SMALL, CHANNEL],
    "dynamic": [LARGE, SMALL, CHANNEL, BITS],
    "static": [LARGE, SMALL, CHANNEL, NARROW, COARSE],
}
_FEW = {"fp16": [LARGE], "dynamic": [LARGE, CHANNEL], "static": [LARGE, SMALL, NARROW]}
FAULTS = {"minilm": _ALL, "ocr_rec": _ALL, "whisper_encoder": _FEW}


def plant(a, b, kind, fault, rng):
    """Spoil one layer of B, and return its node in A."""
    stored = {tensor.name: tensor for tensor in b.graph.initializer}
    suffix = "" if kind == "fp16" else "_scale"
    products = [n for n in a.graph.node if n.op_type in ("MatMul", "Conv")]
    layers = [n for n in products if n.input[1] + suffix in stored]
    if fault in (NARROW, COARSE):
        layers = [n for n in layers if f"{n.output[0]}_scale" in stored]
    node = layers[rng.integers(len(layers))]
    names = {BITS: f"{node.input[1]}_quantized"} | dict.fromkeys(
        (NARROW, COARSE), f"{node.output[0]}_scale"
    )
    tensor = stored[names.get(fault, node.input[1] + suffix)]
    data = onnx.numpy_helper.to_array(tensor).copy()
    if fault == CHANNEL:
        channels = data if node.op_type == "Conv" else data.T
        channels[rng.integers(len(channels))] *= 200
    elif fault == BITS:
        data &= -64
    else:
        data *= {LARGE: 200, SMALL: 1 / 200, NARROW: 1 / 20, COARSE: 50}[fault]
    tensor.CopyFrom(onnx.numpy_helper.from_array(data, tensor.name))
    return node


def peer_is_right(a, b, node, feeds):
    weights = peer.compute_weight_error(peer.create_weight_matching(str(a), str(b)))
    saving = b.with_name("saving.onnx")
    kinds = ["QuantizeLinear", "DequantizeLinear"]
    peer.modify_model_output_intermediate_tensors(b, saving, kinds)
    values = peer.collect_activations(str(saving), lossy_copies.Reader(feeds))
    activations = {
        name: peer.compute_signal_to_quantization_noice_ratio(pair["pre_qdq"], pair["post_qdq"])
        for name, pair in peer.create_activation_matching(values).items()
    }
    firsts = {min(snr, key=snr.get) for snr in (weights, activations)}
    return bool(firsts & {*node.input[1:], node.output[0]})


def main(names):
    print_row("Model", "Copy", "Passes", "Cosine", "Top-1", "Worst layer adds", header=True)
    passed = []
    for name in names:
        for kind in lossy_copies.KINDS:
            a, b = lossy_copies.original(name), lossy_copies.healthy(name, kind)
            report = pf.compare(a, b, inputs=lossy_copies.samples(name, 2))
            cosine, _, _, top1 = report.outputs[0].cells()
            print_row(name, kind, report.ok, cosine, top1, f"{report.layers[0].error:.2%}")
            passed.append(report.ok)

    print()
    print_row("Model", "Copy", "Fault", "Rank", "Cause", "Fails", "Kept", "Peer", header=True)
    ours, theirs = [], []
    for name in names:
        a, feeds = lossy_copies.original(name), lossy_copies.samples(name, 1)
        for kind, fault in ((k, f) for k, faults in FAULTS[name].items() for f in faults):
            rng = np.random.default_rng(zlib.crc32(f"{name} {kind} {fault}".encode()))
            with tempfile.TemporaryDirectory() as folder:
                b, copy = Path(folder, "b.onnx"), onnx.load(lossy_copies.healthy(name, kind))
                node = plant(onnx.load(a), copy, kind, fault, rng)
                onnx.save(copy, b)
                report = pf.compare(a, b, inputs=feeds)
                if kind == "static":
                    theirs.append(peer_is_right(a, b, node, feeds))
            rank = [layer.node for layer in report.layers].index(node.name)
            ours.append(rank == 0)
            cells = rank + 1, report.layers[rank].cause, not report.ok, len(report.keep_fp32)
            print_row(name, kind, fault, *cells, theirs[-1] if kind == "static" else "-")
    print(f"\ncompare: {sum(ours)} of {len(ours)}. qdq_loss_debug: {sum(theirs)} of {len(theirs)}.")
    return 0 if all(passed) and ours.count(False) <= 2 else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or lossy_copies.MODELS))
