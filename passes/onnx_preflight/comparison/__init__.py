"""Measure how good an fp16 or quantized copy B of a model A is, and find the layer at fault.

`comparer` is the entry. It runs the `pair` on samples and judges the `outputs`. `layers` then runs
B step by step, and puts A's data in the place of each value that `matching` finds a partner for.
So each layer shows the error that it adds, and `causes` says why. `mending` finds the nodes to keep
in fp32.
"""

from onnx_preflight.comparison.comparer import compare
from onnx_preflight.comparison.report import (
    CompareReport,
    LayerError,
    OutputQuality,
    show_cosine,
    show_error,
)

__all__ = ["CompareReport", "LayerError", "OutputQuality", "compare", "show_cosine", "show_error"]
