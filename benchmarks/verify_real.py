"""What `verify`, with no flags, says of our rewrite and of the peers' rewrites of real models."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import onnx_preflight as pf
import real_models
from common import print_row

PEERS = ("onnxslim", "onnxsim")


def cell(original, result):
    report = pf.verify(original, result)
    if not report.ok:
        print(f"{original.stem}, {result.stem}: {report}", file=sys.stderr)
    verdict = "proven" if report.proven else report.verdict
    return f"{verdict}, {report.runs} runs"


def peer_cell(peer, original, folder):
    result = folder / f"{peer}.onnx"
    subprocess.run([sys.executable, "-m", peer, original, result], capture_output=True, cwd=folder)
    return cell(original, result) if result.exists() else "no model"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(real_models.MODELS), help="or files")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    args = parser.parse_args()
    print_row("Model", "Ours", *args.peers, header=True)
    for name in args.models:
        path = real_models.fetch(name) if name in real_models.MODELS else Path(name).resolve()
        with tempfile.TemporaryDirectory() as folder:
            ours = pf.rewrite(path, Path(folder, "ours.onnx"), verify=False).files[0]
            theirs = [peer_cell(peer, path, Path(folder)) for peer in args.peers]
            print_row(name, cell(path, ours), *theirs)


if __name__ == "__main__":
    main()
