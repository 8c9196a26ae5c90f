"""The values of both models at the proof's mismatches."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_preflight.proof import Mismatch, Side
from onnx_preflight.verification.runs import Comparison, ModelUnderTest
from onnx_preflight.verification.tracing import ModelPart, Tracer

_MOST_VALUES = 256
_MOST_ELEMENTS = 2**25  # of a weight


def readable(comparison: Comparison, mismatches: Sequence[Mismatch]) -> list[Mismatch]:
    """The mismatches whose values can be fetched: tensors of the main graphs, and not too many."""
    a, b = comparison.a.inlined, comparison.b.inlined
    found = [each for each in mismatches if _is_readable(each.a, a) and _is_readable(each.b, b)]
    return found[:_MOST_VALUES]


def cut_at(tested: ModelUnderTest, sides: Sequence[Side]) -> ModelPart:
    """The beginning of a model, with these values as its outputs."""
    return Tracer(tested, tested.inlined_copy()).cut(side.value.name for side in sides)


def _is_readable(side: Side, model: ir.Model) -> bool:
    fits = (side.fact.count or 0) <= _MOST_ELEMENTS
    return side.value.graph is model.graph and not side.fact.container and fits
