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
from onnx_preflight.targets.ort.load_time import fragile_nodes, why_fragile
from onnx_preflight.targets.ort.misinference import disputes
from onnx_preflight.targets.ort.position_ids import position_id_nodes
from onnx_preflight.targets.ort.quantizers import (
    is_changed_in_place,
    is_transposed_in_place,
    shields_weight,
    weight_roles,
)
from onnx_preflight.targets.ort.recognized import feeds_quantizer, is_fused_embedding, spreads_mask

__all__ = [
    "HIDDEN_DIM",
    "disputes",
    "feeds_quantizer",
    "fragile_nodes",
    "fused_by_name",
    "hidden_values",
    "hidden_zeros",
    "is_changed_in_place",
    "is_fused_embedding",
    "is_transposed_in_place",
    "may_round",
    "misinfers_slices",
    "position_id_nodes",
    "scan_outputs",
    "shields_weight",
    "slice_annotations",
    "spreads_mask",
    "unannotated_values",
    "unfused_residuals",
    "unstated_rows",
    "weight_roles",
    "why_fragile",
]
