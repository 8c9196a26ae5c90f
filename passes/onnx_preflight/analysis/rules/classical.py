"""The ops of `ai.onnx.ml`, as scikit-learn exports them. ONNX infers few of their shapes."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.analysis.call import Call, register_rule
from onnx_preflight.analysis.facts import Fact
from onnx_preflight.ops import expect

_ML = "ai.onnx.ml"
_FLOAT = ir.DataType.FLOAT


@register_rule("Imputer", "Normalizer", "Scaler", domain=_ML)
def _same_shape(call: Call) -> Fact:
    return Fact(call.dtype() if call.node.op_type == "Imputer" else _FLOAT, call.shape())


@register_rule("LinearRegressor", "SVMRegressor", "TreeEnsembleRegressor", domain=_ML)
def _regressor(call: Call) -> Fact:
    rows, _ = call.shape(rank=2)
    name = "n_targets" if call.node.op_type == "TreeEnsembleRegressor" else "targets"
    return Fact(_FLOAT, (rows, call.int_attr(name, 1, least=1)))


@register_rule("SVMClassifier", "TreeEnsembleClassifier", domain=_ML)
def _classifier(call: Call) -> list[Fact]:
    """A label for each row, and a score for each class or else for each pair of classes."""
    rows, _ = call.shape(rank=2)
    texts = call.attr("classlabels_strings", ())
    numbers = call.ints_attr("classlabels_ints") or call.ints_attr("classlabels_int64s")
    scores = classes = len(texts or numbers)
    expect(classes >= 2)
    if any(call.ints_attr("vectors_per_class")) and not call.attr("prob_a"):
        scores = max(classes * (classes - 1) // 2, 2)
    label = ir.DataType.STRING if texts else ir.DataType.INT64
    return [Fact(label, (rows,)), Fact(_FLOAT, (rows, scores))]
