"""How much memory a model needs at given sizes, without running it or reading its weights."""

from onnx_preflight.memory.chart import check_chart_path, draw_chart
from onnx_preflight.memory.planner import Planner
from onnx_preflight.memory.report import Peaks, Plan

__all__ = ["Peaks", "Plan", "Planner", "check_chart_path", "draw_chart"]
