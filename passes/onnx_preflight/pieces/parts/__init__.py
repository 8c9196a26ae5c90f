"""Keeping a part of an output, and computing no more than that part needs."""

from onnx_preflight.pieces.parts.cuts import CUT_KEY, cuts_for, operands_to_cut
from onnx_preflight.pieces.parts.selecting import PART_KEY, select_outputs, slice_attributes
from onnx_preflight.pieces.parts.uncut import without_cuts

__all__ = [
    "CUT_KEY",
    "PART_KEY",
    "cuts_for",
    "operands_to_cut",
    "select_outputs",
    "slice_attributes",
    "without_cuts",
]
