"""Concats of any number of tensors, in nodes of few enough operands for WebGPU."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_preflight.analysis import Fact, equal
from onnx_preflight.rewrites.support.editor import Editor
from onnx_preflight.targets import MAX_OPERANDS


def agree_off_axis(parts: Sequence[Fact], axis: int | None) -> bool:
    """Whether tensors are proven to have equal dims, but for one axis, counted from the front.

    ONNX Runtime skips an empty operand of other dims, so its result could depend on the grouping.
    """
    first = parts[0].dims
    return first is not None and all(
        part.dims is not None
        and len(part.dims) == len(first)
        and all(equal(a, b) for i, (a, b) in enumerate(zip(first, part.dims)) if i != axis)
        for part in parts
    )


def become_concat(edit: Editor, node: ir.Node, parts: Sequence[ir.Value | None], axis: int) -> None:
    """Make a node the Concat of these parts, by way of smaller Concats if there are too many."""
    while len(parts) > MAX_OPERANDS:
        groups = [parts[at : at + MAX_OPERANDS] for at in range(0, len(parts), MAX_OPERANDS)]
        parts = [
            group[0] if len(group) == 1 else edit.insert(node, "Concat", group, axis=axis)
            for group in groups
        ]
    edit.become(node, "Concat", parts, axis=axis)
