"""Run a model file in a target runtime, and judge its results without our own verifier."""

from contextlib import contextmanager

import numpy as np
import onnx_ir as ir

from onnx_preflight.runtime import DrivenRuntime, RunError, Settings
from onnx_preflight.targets import TARGETS

RTOL = 1e-3  # of an output's largest value
TIME_LIMIT = 900  # seconds for a run: WebGPU in software is slow
# Each target and driver, by a name such as `tract`, or `webgpu-native` where there are several.
BACKENDS = {
    f"{name}-{backend.lower()}" if len(target.backends) > 1 else name: (name, driver)
    for name, target in TARGETS.items()
    for backend, driver in target.backends.items()
}


@contextmanager
def started(driver):
    with DrivenRuntime(Settings(time_limit=TIME_LIMIT), driver) as runtime:
        yield runtime


def fault(runtime, path, runs, rtol=RTOL):
    """What goes wrong with a file on these pairs of feed and expected results, or None."""
    graph = ir.load(path).graph
    inputs = [value.name for value in graph.inputs if not value.is_initializer()]
    try:
        runtime.drive(path, inputs, [value.name for value in graph.outputs])
        for feed, expected in runs:
            for (name, got), want in zip(runtime.run(feed).items(), expected, strict=True):
                if got is not None and (problem := mismatch(np.asarray(got), want, rtol)):
                    return f"wrong: {name} {problem}"
    except RunError as error:
        return f"fails: {error}"
    return None


def mismatch(got, want, rtol):
    if got.shape != want.shape:
        return f"has shape {list(got.shape)}, not {list(want.shape)}"
    if want.dtype.kind != "f":
        return None if np.array_equal(got, want) else "has other values"
    largest = np.abs(want[np.isfinite(want)]).max(initial=0)
    if np.allclose(got, want, rtol=0, atol=rtol * float(largest), equal_nan=True):
        return None
    return f"is off by {np.abs(got - want).max():.2g} in {largest:.2g}"
