"""If runs differ: the smallest input and the first node. If they agree: what they missed."""

from onnx_preflight.verification.diagnose.blind_spots import BlindSpotSearch
from onnx_preflight.verification.diagnose.divergence import find_divergence, narrowed_interface
from onnx_preflight.verification.diagnose.idle_outputs import (
    blank_outputs,
    data_outputs,
    never_varied,
)
from onnx_preflight.verification.diagnose.jitter import excuse_rounding
from onnx_preflight.verification.diagnose.optimizations import (
    measure_noise,
    optimized_runs_ahead,
    with_optimized_runs,
)

__all__ = [
    "BlindSpotSearch",
    "blank_outputs",
    "data_outputs",
    "excuse_rounding",
    "find_divergence",
    "measure_noise",
    "narrowed_interface",
    "never_varied",
    "optimized_runs_ahead",
    "with_optimized_runs",
]
