"""What ONNX Runtime does beyond the specification, where a rewrite must allow for it.

These modules only answer questions. None changes a model.
"""

from onnx_preflight.rewrites.support.ort_quirks.buffer_reuse import (
    HIDDEN_DIM,
    hidden_values,
    hidden_zeros,
    misinfers_slices,
    slice_annotations,
    unannotated_values,
)
from onnx_preflight.rewrites.support.ort_quirks.disputes import disputes
from onnx_preflight.rewrites.support.ort_quirks.empty_loops import scan_outputs, unstated_rows
from onnx_preflight.rewrites.support.ort_quirks.float16 import may_round
from onnx_preflight.rewrites.support.ort_quirks.fragile import fragile_nodes, why_fragile
from onnx_preflight.rewrites.support.ort_quirks.fusion import fused_by_name, unfused_residuals
from onnx_preflight.rewrites.support.ort_quirks.quantizers import (
    is_changed_in_place,
    is_transposed_in_place,
    shields_weight,
    weight_roles,
)

__all__ = [
    "HIDDEN_DIM",
    "disputes",
    "fragile_nodes",
    "fused_by_name",
    "hidden_values",
    "hidden_zeros",
    "is_changed_in_place",
    "is_transposed_in_place",
    "may_round",
    "misinfers_slices",
    "scan_outputs",
    "shields_weight",
    "slice_annotations",
    "unannotated_values",
    "unfused_residuals",
    "unstated_rows",
    "weight_roles",
    "why_fragile",
]
