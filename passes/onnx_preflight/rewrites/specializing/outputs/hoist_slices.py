"""Compute only what a part of an output needs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from onnx_preflight.conditions import AxisPart
from onnx_preflight.graph import is_op, label
from onnx_preflight.pieces import CUT_KEY, PART_KEY, cuts_for, operands_to_cut, slice_attributes
from onnx_preflight.rewrites.specializing.outputs.cut_rounding import CutRounding
from onnx_preflight.rewrites.specializing.outputs.keep_outputs import TO_HOIST
from onnx_preflight.rewrites.support import PassContext, RewritePass
from onnx_preflight.runtime import Runtime, Settings

_STAYS = "onnx_preflight.stays"  # in a Slice's `meta`: why it was not moved

_Use = tuple[ir.Node, int]


@dataclass
class _Move:
    """One way to move a Slice up.

    Attributes:
        axis: The axis of the Slice that is moved.
        nodes: Those that it passes, last first, each with the axis of its operands by index.
        obstacle: Why it does not pass the nearest other node.
    """

    axis: int
    cut: AxisPart
    nodes: dict[ir.Node, Mapping[int, int]] = field(default_factory=dict)
    obstacle: str | None = None

    def uses_to_cut(self) -> dict[_Use, int]:
        """The operands that come from other nodes, each with its axis."""
        return {
            (node, index): axis
            for node, axes in self.nodes.items()
            for index, axis in axes.items()
            if _operand(node, index).producer() not in self.nodes
        }


class HoistSlicesPass(RewritePass):
    """Move each Slice that `KeepOutputsPass` has made as far up as is exact, on one of its axes.

    It stops below a node if:

    1. Something else needs the node's whole result.
    2. The node mixes the elements of that axis, or no rule says that it does not.
    3. Its kernel gives other bits on fewer elements, in a run of the node alone.
    4. A Slice before it would change where float16 is rounded, or split a quantized op.
    """

    name = "hoist-slices"

    def rewrite(self, context: PassContext) -> None:
        for node in list(context.model.graph):
            parts = node.meta.pop(TO_HOIST, None)
            if parts and is_op(node, "Slice"):  # it may have been folded
                with Runtime(Settings()) as runtime:
                    rounding = CutRounding(context.model, context.facts, runtime)
                    _hoist(context, node, parts, rounding)
            if _STAYS in node.meta:
                context.left(node.metadata_props[PART_KEY], node.meta[_STAYS])


def _hoist(
    context: PassContext, last: ir.Node, parts: dict[int, AxisPart], rounding: CutRounding
) -> None:
    dims = context.facts[last.inputs[0]].dims
    moves = [
        _farthest(context, last, _Move(axis, cut), rounding)
        for axis, part in parts.items()
        for cut in cuts_for(part)
        if dims is not None and not _keeps_all(cut, dims[axis])
    ]
    best = max(moves, key=lambda move: len(move.nodes), default=None)
    if best is None:
        return
    if not best.nodes:
        last.meta[_STAYS] = f"the whole of it is still computed, since {best.obstacle}"
        return
    name = last.metadata_props[PART_KEY]
    _insert_cuts(context, best, f"{best.axis} {name}")
    if best.cut == parts[best.axis]:
        rest = {axis: part for axis, part in parts.items() if axis != best.axis}
        attributes = slice_attributes(rest) if rest else {}
        context.edit.become(last, "Slice" if rest else "Identity", last.inputs[:1], **attributes)
    context.reanalyze()
    count = f"{len(best.nodes)} nodes compute" if len(best.nodes) > 1 else "1 node computes"
    limit = f"; above them, {best.obstacle}" if best.obstacle else ""
    context.applied(name, f"{count} only [{best.cut}] of axis {best.axis}{limit}")


def _keeps_all(cut: AxisPart, length: object) -> bool:
    return isinstance(length, int) and len(cut.of(length)) == length


def _farthest(context: PassContext, last: ir.Node, move: _Move, rounding: CutRounding) -> _Move:
    cut_uses: dict[_Use, int] = {(last, 0): move.axis}
    for node in reversed(context.model.graph):
        wanted = {cut_uses.get(use) for value in node.outputs for use in value.uses()}
        if not wanted - {None} or is_op(node, "Constant"):
            continue
        axis = wanted.pop()
        if wanted or axis is None or any(value.is_graph_output() for value in node.outputs):
            obstacle = "is also needed whole"  # case 1
        elif node in context.frozen_nodes():
            obstacle = "must stay as it is"
        elif (axes := operands_to_cut(node, axis, move.cut, context.facts)) is None:
            obstacle = "may need the whole axis"  # case 2
        elif not rounding.is_exact(node, axis, axes, move.cut):
            obstacle = "does not give the same bits on a part"  # case 3
        else:
            move.nodes[node] = axes
            cut_uses |= {(node, index): at for index, at in axes.items()}
            continue
        move.obstacle = move.obstacle or f"{label(node)} {obstacle}"
    while harms := [why for use in move.uses_to_cut() if (why := _harm(context, *use))]:  # case 4
        move.nodes.popitem()
        move.obstacle = harms[0]
    return move


def _harm(context: PassContext, node: ir.Node, index: int) -> str | None:
    """What a Slice before this operand would do to the model in ONNX Runtime."""
    value = _operand(node, index)
    producer = value.producer()
    if producer is None or is_op(producer, "Constant"):
        return None
    if context.facts[value].dtype == ir.DataType.FLOAT16:
        return f"a Slice after {label(producer)} could change where float16 is rounded"
    if producer.op_type == "DequantizeLinear" or node.op_type == "QuantizeLinear":
        return f"a Slice after {label(producer)} would split a quantized op"
    return None


def _insert_cuts(context: PassContext, move: _Move, mark: str) -> None:
    made: dict[tuple[ir.Value, int], ir.Value] = {}
    for (node, index), axis in reversed(move.uses_to_cut().items()):  # first readers first
        value = _operand(node, index)
        if (value, axis) not in made:
            attributes = slice_attributes({axis: move.cut})
            made[value, axis] = context.edit.insert(node, "Slice", [value], **attributes)
            producer = made[value, axis].producer()
            assert producer is not None
            producer.metadata_props[CUT_KEY] = mark
        context.edit.set_input(node, index, made[value, axis])
    for node in move.nodes:
        context.edit.annotate(node.outputs[0], None, None)


def _operand(node: ir.Node, index: int) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value
