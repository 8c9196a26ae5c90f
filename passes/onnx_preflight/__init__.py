"""Exact, verified ONNX passes that make an exported model safe to ship."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from onnx_preflight.errors import InputError as InputError
    from onnx_preflight.errors import PreflightError as PreflightError
    from onnx_preflight.remarks import Remark as Remark
    from onnx_preflight.remarks import collect_remarks as collect_remarks

# Names load on first use, so that `--help` never imports onnx.
_HOMES = {
    "InputError": "errors",
    "PreflightError": "errors",
    "Remark": "remarks",
    "collect_remarks": "remarks",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
