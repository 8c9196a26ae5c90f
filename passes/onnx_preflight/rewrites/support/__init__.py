"""What the passes share: their base classes, the context of a run, and the editor."""

from onnx_preflight.rewrites.support.base import NodePass, RewritePass, repeat_until_stable
from onnx_preflight.rewrites.support.branches import inline_branch
from onnx_preflight.rewrites.support.context import PassContext
from onnx_preflight.rewrites.support.dim_naming import DimNaming
from onnx_preflight.rewrites.support.editor import Editor
from onnx_preflight.rewrites.support.narrow_weights import (
    WeightCast,
    cast_rows,
    cast_whole_tables,
    find_weight_casts,
    looks_up_rows,
    repeat_move,
)
from onnx_preflight.rewrites.support.no_ops import constant_target, does_nothing, reshape_target
from onnx_preflight.rewrites.support.node_keys import (
    MAX_COMPARED_BYTES,
    NEVER_SHARED,
    is_size,
    node_key,
)
from onnx_preflight.rewrites.support.notes import copy_notes
from onnx_preflight.rewrites.support.ort_quirks import (
    HIDDEN_DIM,
    hidden_values,
    hidden_zeros,
    is_changed_in_place,
    may_round,
    misinfers_slices,
    scan_outputs,
    shields_weight,
    slice_annotations,
    unannotated_values,
    unfused_residuals,
    weight_roles,
)
from onnx_preflight.rewrites.support.oversized import mend_oversized_constants, oversized_constants
from onnx_preflight.rewrites.support.position_ids import position_id_nodes
from onnx_preflight.rewrites.support.schedule import run_together
from onnx_preflight.rewrites.support.size_table import SizeTable
from onnx_preflight.rewrites.support.veils import veil_inputs

__all__ = [
    "HIDDEN_DIM",
    "MAX_COMPARED_BYTES",
    "NEVER_SHARED",
    "DimNaming",
    "Editor",
    "NodePass",
    "PassContext",
    "RewritePass",
    "SizeTable",
    "WeightCast",
    "cast_rows",
    "cast_whole_tables",
    "constant_target",
    "copy_notes",
    "does_nothing",
    "find_weight_casts",
    "hidden_values",
    "hidden_zeros",
    "inline_branch",
    "is_changed_in_place",
    "is_size",
    "looks_up_rows",
    "may_round",
    "mend_oversized_constants",
    "misinfers_slices",
    "node_key",
    "oversized_constants",
    "position_id_nodes",
    "repeat_move",
    "repeat_until_stable",
    "reshape_target",
    "run_together",
    "scan_outputs",
    "shields_weight",
    "slice_annotations",
    "unannotated_values",
    "unfused_residuals",
    "veil_inputs",
    "weight_roles",
]
