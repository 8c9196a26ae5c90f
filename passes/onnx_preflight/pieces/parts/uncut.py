"""Putting cuts back at the outputs, so that a proof can see the whole computation.

The metadata says which Slices are cuts. We take them out of a copy of the model, and have the axis
rules confirm, with the facts about that copy, that they stood exactly where they may.
"""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from onnx_preflight.analysis import Analysis, Unknown, at_least
from onnx_preflight.conditions import AxisPart
from onnx_preflight.graph import is_op, name_maker, opset_version, producer_of, upstream
from onnx_preflight.ops import expect, slice_axes
from onnx_preflight.pieces.node_list import NodeList
from onnx_preflight.pieces.parts.cuts import CUT_KEY, operands_to_cut, part_of_cut
from onnx_preflight.pieces.parts.selecting import PART_KEY, slice_attributes


class _CutAxis(NamedTuple):
    axis: int
    cut: AxisPart


def without_cuts(model: ir.Model) -> ir.Model | None:
    """A copy that takes each part last. None if there is no cut, or one is not of the form."""
    if not any(CUT_KEY in node.metadata_props for node in model.graph):
        return None
    whole = model.clone()
    try:
        _Uncutter(whole).run()
    except (Unknown, ValueError):  # the latter for metadata that makes no sense
        return None
    return whole


class _Uncutter:
    def __init__(self, model: ir.Model) -> None:
        self._model, self._facts = model, Analysis(model)
        self._cut_uses: dict[tuple[ir.Node, int], _CutAxis] = {}
        self._shortened: set[ir.Value] = set()  # all that is computed from a cut

    def run(self) -> None:
        graph = self._model.graph
        cuts = [node for node in graph if is_op(node, "Slice") and CUT_KEY in node.metadata_props]
        served: dict[str, _CutAxis] = {}
        for node in cuts:
            ((axis, cut),) = self._parts(node).items()
            output_axis, name = node.metadata_props[CUT_KEY].split(" ", 1)
            served[name] = _CutAxis(int(output_axis), cut)
            self._cut_uses |= dict.fromkeys(node.outputs[0].uses(), _CutAxis(axis, cut))
            self._note_shortened(node.outputs[0])
        ends = []
        for value in list(graph.outputs):
            if value.name in served:
                cut_axis = served[value.name]
                ends.append((self._take_part_last(value, cut_axis), cut_axis))
            else:
                expect(value not in self._shortened)
        for node in cuts:
            if (source := node.inputs[0]) is None or source in self._shortened:
                raise Unknown
            node.outputs[0].replace_all_uses_with(source)
        self._remove_unused()
        facts = Analysis(self._model)
        for value, cut_axis in ends:
            self._confirm(value, cut_axis, facts)

    def _parts(self, node: ir.Node) -> dict[int, AxisPart]:
        call, parts = self._facts.call(node), {}
        for axis, start, end, step in slice_axes(call):
            stop = None if at_least(end, call.shape()[axis]) else end
            if not (isinstance(start, int) and isinstance(step, int) and step > 0):
                raise Unknown
            if stop is not None and not isinstance(stop, int):
                raise Unknown
            parts[axis] = AxisPart(start, stop, step)
        return parts

    def _note_shortened(self, start: ir.Value) -> None:
        pending = [start]
        while pending:
            value = pending.pop()
            if value not in self._shortened:
                self._shortened.add(value)
                expect(all(node.graph is self._model.graph for node in value.consumers()))
                pending += [result for node in value.consumers() for result in node.outputs]

    def _take_part_last(self, output: ir.Value, cut_axis: _CutAxis) -> ir.Value:
        """Put one Slice after the whole value that this output is a part of, and return that."""
        squeeze, value = _marked(output, "Squeeze"), output
        if squeeze is not None:
            expect(self._shortened.isdisjoint(squeeze.inputs[1:]))
            value = squeeze.inputs[0] or value
        parts: dict[int, AxisPart] = {}
        if (last := _marked(value, "Slice")) is not None:
            parts, value = self._parts(last), last.inputs[0] or value
        axis, cut = cut_axis
        if (part := part_of_cut(cut, parts[axis]) if axis in parts else cut) is None:
            raise Unknown
        graph, fresh = self._model.graph, name_maker(self._model)
        nodes = NodeList(opset_version(graph) or 0, fresh)
        result = nodes.op("Slice", value, **slice_attributes(parts | {axis: part}))
        if squeeze is not None:
            squeeze.prepend(nodes.nodes)
            squeeze.replace_input_with(0, result)
            return value
        result.name, result.type, result.shape = output.name, output.type, output.shape
        output.name = fresh("pf_whole")
        graph.extend(nodes.nodes)
        graph.outputs[graph.outputs.index(output)] = result
        return value

    def _remove_unused(self) -> None:
        graph = self._model.graph
        needed = upstream(graph.outputs)
        replaced = [n for n in graph if n not in needed and self._shortened.intersection(n.outputs)]
        graph.remove(replaced, safe=True)
        for value in self._shortened.difference(graph.outputs):
            value.shape = None

    def _confirm(self, end: ir.Value, cut_axis: _CutAxis, facts: Analysis) -> None:
        """Each operand that the rules cut was cut or came from a cut, and no other operand."""
        axes, pending = {end: cut_axis.axis}, [end]
        while pending:
            value = pending.pop()
            node = value.producer()
            if node is None or value not in self._shortened or axes[value] < 0:
                raise Unknown
            if (to_cut := operands_to_cut(node, axes[value], cut_axis.cut, facts)) is None:
                raise Unknown
            for index, operand in enumerate(node.inputs):
                made = self._cut_uses.get((node, index))
                if index not in to_cut or operand is None:
                    expect(made is None and operand not in self._shortened)
                elif made is not None:
                    expect(made == (to_cut[index], cut_axis.cut))
                else:
                    pending += [] if operand in axes else [operand]
                    expect(axes.setdefault(operand, to_cut[index]) == to_cut[index])


def _marked(value: ir.Value, op_type: str) -> ir.Node | None:
    node = producer_of(value)
    return node if node and is_op(node, op_type) and PART_KEY in node.metadata_props else None
