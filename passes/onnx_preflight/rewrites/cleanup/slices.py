"""A Slice of a Slice on other axes is one Slice."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import onnx_ir as ir

from onnx_preflight.analysis import SliceBound, Unknown, slice_bounds
from onnx_preflight.graph import is_op, producer_of
from onnx_preflight.rewrites.support import PassContext
from onnx_preflight.targets import behind_transposes


class SliceJoiner:
    """Joins Slices with constant bounds, as those of `x[..., ::2, 1::2]`, for one round."""

    def __init__(self, context: PassContext) -> None:
        self._context = context
        self._seen: set[ir.Node] = set()

    def join(self, node: ir.Node) -> None:
        """If a Slice reads a Slice, have it and its fellow readers take the work of that over."""
        context, edit, inner = self._context, self._context.edit, producer_of(node.inputs[0])
        if inner is None or not is_op(inner, "Slice") or inner in self._seen:
            return
        self._seen.add(inner)
        first, readers = self._bounds(inner), inner.outputs[0].consumers()
        if not first or edit.is_used_by_name(inner.outputs[0]) or not _run_together(readers):
            return
        joined = {}
        for reader in readers:
            second = self._bounds(reader) if reader.inputs[0] is inner.outputs[0] else []
            if not second or {b.axis for b in first} & {b.axis for b in second}:
                return
            joined[reader] = sorted([*first, *second])
        if inner in self._behind_transposes:
            return
        for reader, bounds in joined.items():
            axes, starts, ends, steps = zip(*bounds)
            numbers = [edit.integers(reader.graph, each) for each in (starts, ends, axes, steps)]
            edit.become(reader, "Slice", [inner.inputs[0], *numbers])
            context.applied(reader, "took in the Slice before it")
        edit.remove(inner)

    @cached_property
    def _behind_transposes(self) -> set[ir.Node]:
        return behind_transposes(self._context.model)

    def _bounds(self, node: ir.Node) -> list[SliceBound]:
        """Those of a Slice that may be joined: forward, and given as constant inputs. Else none."""
        context, facts = self._context, self._context.facts
        if not is_op(node, "Slice") or len(node.inputs) < 3 or context.why_must_stay(node):
            return []
        data = facts[node.inputs[0]]
        # The runtime rounds float16 math by how many nodes that only move data are in a row.
        if data.dims is None or data.dtype == ir.DataType.FLOAT16:
            return []
        if any(facts[value].constant is None for value in filter(None, node.inputs[1:])):
            return []
        try:
            bounds = slice_bounds(facts.call(node))
        except Unknown:
            return []
        return bounds if all(bound.forward and not bound.sentinels for bound in bounds) else []


def _run_together(readers: Sequence[ir.Node]) -> bool:
    """Whether there is one, or all feed one node. Else the source would have to live longer."""
    later = {user for reader in readers for user in reader.successors()}
    return len(readers) == 1 or len(later) == 1
