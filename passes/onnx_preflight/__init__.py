"""Exact, verified ONNX passes that make an exported model safe to ship."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from onnx_preflight.analysis import Analysis as Analysis
    from onnx_preflight.analysis import Call as Call
    from onnx_preflight.analysis import Fact as Fact
    from onnx_preflight.analysis import analyze as analyze
    from onnx_preflight.analysis import register_rule as register_rule
    from onnx_preflight.checks import CheckReport as CheckReport
    from onnx_preflight.checks import Finding as Finding
    from onnx_preflight.checks import check as check
    from onnx_preflight.errors import InputError as InputError
    from onnx_preflight.errors import PreflightError as PreflightError
    from onnx_preflight.memory import Plan as Plan
    from onnx_preflight.memory import plan as plan
    from onnx_preflight.presets import pipeline as pipeline
    from onnx_preflight.remarks import Remark as Remark
    from onnx_preflight.remarks import collect_remarks as collect_remarks
    from onnx_preflight.rewrites.fold_constants import (
        GuardedFoldConstantsPass as GuardedFoldConstantsPass,
    )
    from onnx_preflight.rewrites.lazy_weights import LazyWeightsPass as LazyWeightsPass
    from onnx_preflight.rewrites.pin_dims import PinDimsPass as PinDimsPass
    from onnx_preflight.rewrites.precast_weights import PrecastWeightsPass as PrecastWeightsPass
    from onnx_preflight.rewrites.repair_shapes import RepairShapesPass as RepairShapesPass
    from onnx_preflight.rewrites.simplify_shapes import SimplifyShapesPass as SimplifyShapesPass
    from onnx_preflight.rewrites.slice_sentinels import (
        ReplaceSliceSentinelsPass as ReplaceSliceSentinelsPass,
    )
    from onnx_preflight.storage import load as load
    from onnx_preflight.storage import save as save
    from onnx_preflight.verification import Verification as Verification
    from onnx_preflight.verification import VerificationError as VerificationError
    from onnx_preflight.verification import Verified as Verified
    from onnx_preflight.verification import verify as verify
    from onnx_preflight.workflow import RewriteReport as RewriteReport
    from onnx_preflight.workflow import rewrite as rewrite

# Names load on first use, so that `--help` never imports onnx.
_HOMES = {
    "Analysis": "analysis",
    "Call": "analysis",
    "CheckReport": "checks",
    "Fact": "analysis",
    "Finding": "checks",
    "GuardedFoldConstantsPass": "rewrites.fold_constants",
    "InputError": "errors",
    "LazyWeightsPass": "rewrites.lazy_weights",
    "PinDimsPass": "rewrites.pin_dims",
    "Plan": "memory",
    "PrecastWeightsPass": "rewrites.precast_weights",
    "PreflightError": "errors",
    "Remark": "remarks",
    "RepairShapesPass": "rewrites.repair_shapes",
    "ReplaceSliceSentinelsPass": "rewrites.slice_sentinels",
    "RewriteReport": "workflow",
    "SimplifyShapesPass": "rewrites.simplify_shapes",
    "Verification": "verification",
    "VerificationError": "verification",
    "Verified": "verification",
    "analyze": "analysis",
    "check": "checks",
    "collect_remarks": "remarks",
    "load": "storage",
    "pipeline": "presets",
    "plan": "memory",
    "register_rule": "analysis",
    "rewrite": "workflow",
    "save": "storage",
    "verify": "verification",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
