"""Computing a part of a graph band by band: the rules, the regions, and their Loop."""

from onnx_preflight.pieces.axis_rules import Dependence, Follow, dependence
from onnx_preflight.pieces.branch import can_branch, move_filters_inside, put_in_branch
from onnx_preflight.pieces.loop import LEAST_OPSET, Looped, as_loop
from onnx_preflight.pieces.parts import (
    CUT_KEY,
    PART_KEY,
    cuts_for,
    operands_to_cut,
    select_outputs,
    slice_attributes,
    without_cuts,
)
from onnx_preflight.pieces.region import Band, Region, ceil_div, region_of
from onnx_preflight.pieces.undo import first_cut_input, piece_loops, without_pieces

__all__ = [
    "CUT_KEY",
    "LEAST_OPSET",
    "PART_KEY",
    "Band",
    "Dependence",
    "Follow",
    "Looped",
    "Region",
    "as_loop",
    "can_branch",
    "ceil_div",
    "cuts_for",
    "dependence",
    "first_cut_input",
    "move_filters_inside",
    "operands_to_cut",
    "piece_loops",
    "put_in_branch",
    "region_of",
    "select_outputs",
    "slice_attributes",
    "without_cuts",
    "without_pieces",
]
