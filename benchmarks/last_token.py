"""A decoder's prompt with all logits, and with those of the last token only. Needs Linux.

python benchmarks/last_token.py DECODER.onnx [TOKENS]

The decoder is an Optimum export with a cache. Both variants are rewritten, with external data.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import onnx_preflight as pf
from common import print_row


def prompt(model, tokens):
    ids = np.arange(tokens)[None]
    feed = {"input_ids": ids, "position_ids": ids, "attention_mask": np.ones_like(ids)}
    for port in model.graph.inputs:
        if port.name not in feed:
            feed[port.name] = np.zeros((1, port.shape[1], 0, port.shape[3]), np.float32)
    return {port.name: feed[port.name] for port in model.graph.inputs}


def main(source, tokens="512"):
    model = pf.load(source)
    cache = [port.name for port in model.graph.outputs if port.name != "logits"]
    print_row("Outputs", "Load, MiB", "Peak, MiB", "Run, CPU s", header=True)
    with tempfile.TemporaryDirectory() as folder:
        feed, result = Path(folder, "feed.npz"), Path(folder, "model.onnx")
        np.savez(feed, **prompt(model, int(tokens)))
        for logits in ("logits", "logits[:, -1:]"):
            pf.rewrite(source, result, outputs=[logits, *cache], external_data=True, verify=False)
            script = Path(__file__).with_name("session_peak.py")
            command = [sys.executable, script, result, feed, "default"]
            found = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
            print_row(logits, found["load"] >> 20, found["peak"] >> 20, f"{found['seconds']:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
