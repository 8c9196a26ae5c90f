"""`simplify`: `rewrite` for a caller who holds a ModelProto, or wants one."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import Any

import onnx

from onnx_preflight import storage
from onnx_preflight.analysis import ModelSource, as_model
from onnx_preflight.errors import InputError
from onnx_preflight.presets import Weights
from onnx_preflight.workflow import rewrite

_FILE_KEYWORDS = ("output", "single_file", "external_data", "data_file", "shard_size")


def simplify(model: ModelSource, **keywords: Any) -> onnx.ModelProto:
    """A new, verified model with all its weights in it. The argument is not changed.

    Args:
        model: A `ModelProto`, an `ir.Model`, or the path of a model.
        keywords: Those of `rewrite`, but for the ones that lay out files.

    Raises:
        InputError: The model or a keyword cannot be used.
        VerificationError: The results differ or could not be compared.
        BudgetError: The model cannot be made to fit.
    """
    _refuse_files(model, keywords)
    with tempfile.TemporaryDirectory(prefix="onnx-preflight-") as folder:
        original, result = Path(folder, "model.onnx"), Path(folder, "simplified.onnx")
        if not isinstance(model, str | os.PathLike):
            storage.save(as_model(model), original)
            model = original
        # A budget must hold for the model as `onnx.save` writes it.
        rewrite(model, result, single_file=keywords.get("budget") is not None, **keywords)
        return onnx.load(result)


def _refuse_files(model: ModelSource, keywords: dict[str, Any]) -> None:
    needs_files = [f"{name}=" for name in _FILE_KEYWORDS if name in keywords]
    if keywords.get("weights") == Weights.PREPACKED.value:
        needs_files.append("prepacked weights")
    if isinstance(model, str | os.PathLike) and os.path.isdir(model):
        needs_files.append("a folder")
    if needs_files:
        raise InputError(
            f"simplify returns one model and writes no file; for {needs_files[0]}, use pf.rewrite"
        )
