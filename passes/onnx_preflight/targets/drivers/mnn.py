"""Convert a model to MNN's format, and run it on the CPU."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import MNN
import numpy as np

# What `mnnconvert` runs, without that command's usage report. It keeps state, so it gets a process.
_CONVERT = "import sys, _tools; _tools.mnnconvert(sys.argv)"


def load(path: str, inputs: list[str], outputs: list[str]) -> Callable[[dict[str, Any]], list[Any]]:
    folder = tempfile.TemporaryDirectory()
    converted = os.path.join(folder.name, "model.mnn")
    flags = ["-f", "ONNX", "--modelFile", path, "--MNNModel", converted, "--bizCode", "MNN"]
    done = subprocess.run(
        [sys.executable, "-c", _CONVERT, *flags], capture_output=True, cwd=folder.name, check=False
    )
    if not os.path.exists(converted):
        said = (done.stdout + done.stderr).decode(errors="replace").strip().splitlines()
        raise RuntimeError(f"its converter failed: {' '.join(said[-3:])}")
    module = MNN.nn.load_module_from_file(converted, inputs, outputs)

    def run(feed: dict[str, Any]) -> list[Any]:
        assert os.path.isdir(folder.name)  # holds the files for as long as the module lives
        results = module.forward([_variable(feed[name]) for name in inputs])
        if len(results) != len(outputs):
            raise RuntimeError("it gave no results")
        return [_array(result) for result in results]

    return run


def _variable(array: Any) -> Any:
    """MNN computes in float32 and int32 only, apart from bytes."""
    kinds = {"float32": MNN.expr.float, "int32": MNN.expr.int, "uint8": MNN.expr.uint8}
    if array.dtype.name not in kinds:
        array = array.astype(np.float32 if "float" in array.dtype.name else np.int32)
    return MNN.expr.const(array.ravel(), list(array.shape), MNN.expr.NCHW, kinds[array.dtype.name])


def _array(variable: Any) -> Any:
    if variable.data_format == MNN.expr.NC4HW4:
        variable = MNN.expr.convert(variable, MNN.expr.NCHW)
    if 0 in variable.shape:
        return np.zeros(variable.shape, np.float32)
    return np.array(variable.read()).reshape(variable.shape)
