"""Print a session's memory through its load and three runs, as JSON. Needs Linux.

    python benchmarks/session_peak.py MODEL FEED.npz default|plain

`plain` turns optimization and prepacking off. Sizes are bytes above the bare process. This imports
nothing of ours, so that PYTHONPATH can choose any release of ONNX Runtime.
"""

import hashlib
import json
import os
import re
import sys
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime as ort


def status(field):
    kibibytes = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    return int(kibibytes) << 10


def one_run(session, feed):
    """The CPU time and a hash of the results, which are then dropped as an app would."""
    began = time.process_time()
    results = session.run(None, feed)
    seconds = time.process_time() - began
    digest = hashlib.sha256()
    for result in results:
        digest.update(np.ascontiguousarray(result))
    return seconds, digest.hexdigest()


def main(model, feed_file, mode):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    if mode == "plain":
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")
    ort.set_seed(0)
    feed = dict(np.load(feed_file))
    bare = status("VmRSS")
    session = ort.InferenceSession(model, options, ["CPUExecutionProvider"])
    load = status("VmHWM") - bare
    times, digests = zip(*(one_run(session, feed) for _ in range(3)))
    peak = status("VmHWM") - bare
    print(json.dumps({"load": load, "peak": peak, "seconds": min(times), "bits": digests[0]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
