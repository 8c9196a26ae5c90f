"""What ONNX Runtime does beyond the specification, where a rewrite must allow for it.

These modules only answer questions. None changes a model.
"""

from onnx_preflight.targets.ort.buffer_reuse import (
    HIDDEN_DIM,
    hidden_values,
    hidden_zeros,
    misinfers_slices,
    slice_annotations,
    unannotated_values,
)
from onnx_preflight.targets.ort.empty_loops import scan_outputs, unstated_rows
from onnx_preflight.targets.ort.float16 import may_round
from onnx_preflight.targets.ort.fusion import fused_by_name, unfused_residuals
from onnx_preflight.targets.ort.misinference import misinferences
from onnx_preflight.targets.ort.quantizers import (
    feeds_quantizer,
    is_changed_in_place,
    is_transposed_in_place,
    shields_weight,
    weight_roles,
)
from onnx_preflight.targets.ort.recognized import is_fused_embedding, spreads_mask

__all__ = [
    "HIDDEN_DIM",
    "feeds_quantizer",
    "fused_by_name",
    "hidden_values",
    "hidden_zeros",
    "is_changed_in_place",
    "is_fused_embedding",
    "is_transposed_in_place",
    "may_round",
    "misinferences",
    "misinfers_slices",
    "scan_outputs",
    "shields_weight",
    "slice_annotations",
    "spreads_mask",
    "unannotated_values",
    "unfused_residuals",
    "unstated_rows",
    "weight_roles",
]
