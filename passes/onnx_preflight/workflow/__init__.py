"""File to file: load, run the passes, stage the result, verify it, publish it."""

from onnx_preflight.workflow.report import RewriteReport
from onnx_preflight.workflow.rewriting import rewrite

__all__ = ["RewriteReport", "rewrite"]
