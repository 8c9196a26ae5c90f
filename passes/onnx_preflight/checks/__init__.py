"""Read-only reports on what will break, and at which size."""

from onnx_preflight.checks.checker import check
from onnx_preflight.checks.findings import KINDS, CheckReport, Finding, grouped
from onnx_preflight.checks.portability import target_findings

__all__ = ["KINDS", "CheckReport", "Finding", "check", "grouped", "target_findings"]
