"""How much memory a model needs at given sizes, without running it or reading its weights."""

from onnx_preflight.memory.chart import check_chart_path, draw_chart
from onnx_preflight.memory.hiding import Hiding, HidingPlanner
from onnx_preflight.memory.planner import Planner, peaks_if_bounded
from onnx_preflight.memory.report import Peaks, Plan
from onnx_preflight.memory.reuse import BufferReuse, KnownShapes, Loss, known_shapes, shapes_in

__all__ = [
    "BufferReuse",
    "Hiding",
    "HidingPlanner",
    "KnownShapes",
    "Loss",
    "Peaks",
    "Plan",
    "Planner",
    "check_chart_path",
    "draw_chart",
    "known_shapes",
    "peaks_if_bounded",
    "shapes_in",
]
