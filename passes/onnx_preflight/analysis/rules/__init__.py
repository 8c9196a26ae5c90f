"""Shape rules by op family: pure functions of a `Call`. Importing a family registers its rules."""

from onnx_preflight.analysis.rules import (  # noqa: F401
    attention,
    classical,
    elementwise,
    indexing,
    linear,
    reductions,
    sequences,
    windows,
)
from onnx_preflight.analysis.rules.further_needs import state_further_needs
from onnx_preflight.analysis.rules.kernels import (
    ARITHMETIC,
    MOVES,
    RESHAPES,
    Array,
    computed,
    contents,
    fits_in_numpy,
)
from onnx_preflight.analysis.rules.layout import replaced, target_dims
from onnx_preflight.analysis.rules.slices import SliceBound, axis_length, slice_bounds
from onnx_preflight.analysis.rules.sources import tensor_fact
from onnx_preflight.analysis.rules.spans import callers_choice, reach, result_span, span_of
from onnx_preflight.analysis.rules.windows import conv_defaults

__all__ = [
    "ARITHMETIC",
    "MOVES",
    "RESHAPES",
    "Array",
    "SliceBound",
    "axis_length",
    "callers_choice",
    "computed",
    "contents",
    "conv_defaults",
    "fits_in_numpy",
    "reach",
    "replaced",
    "result_span",
    "slice_bounds",
    "span_of",
    "state_further_needs",
    "target_dims",
    "tensor_fact",
]
