"""The least and the greatest element of tensors whose elements are not tracked."""

from onnx_preflight.analysis.rules.spans.proven import column_span, result_span, span_of
from onnx_preflight.analysis.rules.spans.reach import callers_choice, reach

__all__ = ["callers_choice", "column_span", "reach", "result_span", "span_of"]
