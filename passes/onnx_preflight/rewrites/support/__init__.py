"""What the passes share: their base classes, the context of a run, and the editor."""

from onnx_preflight.rewrites.support.concats import agree_off_axis, become_concat
from onnx_preflight.rewrites.support.context import PassContext
from onnx_preflight.rewrites.support.editor import Editor
from onnx_preflight.rewrites.support.loop import MAX_ROUNDS, NodePass, RewritePass, run_passes
from onnx_preflight.rewrites.support.no_ops import (
    does_nothing,
    make_target_constant,
    reshape_target,
    same_dims,
)
from onnx_preflight.rewrites.support.node_keys import (
    NEVER_SHARED,
    is_size,
    node_key,
)
from onnx_preflight.rewrites.support.notes import copy_notes
from onnx_preflight.rewrites.support.oversized import mend_oversized_constants, oversized_constants
from onnx_preflight.rewrites.support.wide_concats import grouped_operands

__all__ = [
    "MAX_ROUNDS",
    "NEVER_SHARED",
    "Editor",
    "NodePass",
    "PassContext",
    "RewritePass",
    "agree_off_axis",
    "become_concat",
    "copy_notes",
    "does_nothing",
    "grouped_operands",
    "is_size",
    "make_target_constant",
    "mend_oversized_constants",
    "node_key",
    "oversized_constants",
    "reshape_target",
    "run_passes",
    "same_dims",
]
