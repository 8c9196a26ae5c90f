"""Run the peers over the case corpus. Does `verify`, with no hints, see what they break?

A result is broken if, on one of the case's own feeds, it fails or differs from the original by more
than float rounding.
"""

import contextlib
import io
import logging
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import onnxscript.optimizer
import onnxsim
import onnxslim

from common import print_row
from onnx_preflight.verification import verify

sys.path.append(str(Path(__file__).parent.parent / "tests"))
import support

PEERS = {
    "onnxscript": onnxscript.optimizer.optimize,
    "onnxslim": onnxslim.slim,
    "onnxsim": lambda proto: onnxsim.simplify(proto)[0],
}
COLUMNS = ("Rewritten", "Broken", "Of those, called different", "Others called different")


def is_broken(original, result, feeds):
    expected = [support.run(original, feed) for feed in feeds]
    try:
        found = [support.run(result, feed) for feed in feeds]
    except Exception:
        return True
    return not all(agree(a, b) for runs in zip(expected, found) for a, b in zip(*runs))


def agree(a, b):
    if a.dtype.kind != "f" or (a.dtype, a.shape) != (b.dtype, b.shape):
        return support.same_bits(a, b)
    return np.allclose(a, b, rtol=4 * np.finfo(a.dtype).eps, atol=0, equal_nan=True)


def main():
    logging.disable(logging.ERROR)
    ort.set_default_logger_severity(4)
    print_row("Tool", *COLUMNS, header=True)
    for peer, optimize in PEERS.items():
        tally = Counter()
        for path in support.CASES:
            model, feeds = support.load_case(path)
            result = None
            with contextlib.suppress(Exception), contextlib.redirect_stdout(io.StringIO()):
                result = optimize(ir.to_proto(model))
            if not isinstance(result, onnx.ModelProto):
                continue
            broken, report = is_broken(model, result, feeds), verify(path, result)
            different = report.verdict == "different"
            counts = 1, broken, broken and different, different and not broken
            tally.update(dict(zip(COLUMNS, map(int, counts))))
            if broken != different:
                print(f"{peer} {path.stem}, broken={broken}: {report}", file=sys.stderr)
        print_row(peer, *(tally[column] for column in COLUMNS))


if __name__ == "__main__":
    main()
