"""Computing a part of a graph band by band: the rules, the regions, and their Loop."""

from onnx_preflight.pieces.axis_rules import Dependence, Follow, dependence
from onnx_preflight.pieces.loop import LEAST_OPSET, Looped, as_loop
from onnx_preflight.pieces.region import Band, Region, ceil_div, region_of
from onnx_preflight.pieces.undo import first_cut_input, piece_loops, without_pieces

__all__ = [
    "LEAST_OPSET",
    "Band",
    "Dependence",
    "Follow",
    "Looped",
    "Region",
    "as_loop",
    "ceil_div",
    "dependence",
    "first_cut_input",
    "piece_loops",
    "region_of",
    "without_pieces",
]
