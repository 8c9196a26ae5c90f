"""Replace huge Slice bounds by the tensor's own dims."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from onnx_preflight.analysis import (
    MAX_DIM,
    Int,
    SliceBound,
    Unknown,
    at_least,
    axis_length,
    is_sentinel,
    show_integer,
    slice_bounds,
)
from onnx_preflight.dims import INT32_MAX
from onnx_preflight.graph import is_op
from onnx_preflight.rewrites.support.oversized import rederive
from onnx_preflight.rewrites.support.rounds import Round, RoundsPass


class _FromDim(NamedTuple):
    """The bound `dim`, or `-dim - 1` if `backward`, brought no further out than `limit`."""

    backward: bool
    limit: int | None


class _Row(NamedTuple):
    position: int  # in the node's own starts and ends
    bound: SliceBound
    start: Int | _FromDim
    end: Int | _FromDim


class ReplaceSliceSentinelsPass(RoundsPass):
    """Replace Slice starts and ends such as INT64_MAX by forms that are exact at every size.

    - A bound beyond the axis becomes a constant where one is exact, or else the dim (`-dim - 1`
      for the end of a reversal), read from one shared Shape.
    - One that an axis could really reach, such as 1e9, becomes `Min(dim, bound)`.
    - An axis that is taken whole is dropped, and a Slice that takes everything goes.

    Left alone: a negative step that ends at INT64_MAX or INT32_MAX, which runtimes read
    differently; steps of unknown sign; axes given at run time; dynamic dims before opset 10.
    """

    name = "slice-sentinels"

    def _rewrite(self, model: ir.Model) -> None:
        for node, message in rederive(model):
            self._applied(node, message, warning=True)
        super()._rewrite(model)

    def _round(self, look: Round) -> None:
        reader = _DimReader(look)
        for node in look.nodes():
            if is_op(node, "Shape") and not node.attributes:
                reader.offer(node)
            elif is_op(node, "Slice") and node.inputs and node.inputs[0] is not None:
                self._slice(look, reader, node, node.inputs[0])

    def _slice(self, look: Round, reader: _DimReader, node: ir.Node, data: ir.Value) -> None:
        call = look.facts.call(node)
        try:
            bounds = slice_bounds(call)
        except Unknown:
            if any(is_sentinel(x) for i in (1, 2) for x in call.fact(i).elements or ()):
                self._left(node, "its axes are not known before the run")
            return
        dims = [axis_length(call, bound.axis) for bound in bounds]
        if all(bound.takes_all(dim) for bound, dim in zip(bounds, dims)):
            look.edit.bypass(node, data)
            self._applied(node, "removed a Slice that takes everything")
            return
        if not any(bound.sentinels for bound in bounds):
            return
        rows = [
            self._row(node, position, bound, dim)
            for position, (bound, dim) in enumerate(zip(bounds, dims))
            if not bound.takes_all(dim)
        ]
        if len(rows) == len(bounds) and all(row[2:] == row.bound[1:3] for row in rows):
            return
        if len(node.inputs) == 1:
            for name, column in (("starts", 2), ("ends", 3)):
                node.attributes.add(ir.AttrInt64s(name, [row[column] for row in rows]))  # type: ignore[misc]
            node.attributes.add(ir.AttrInt64s("axes", [row.bound.axis for row in rows]))
        else:
            _rebuild(look, reader, node, rows, len(bounds))
        gone = dict.fromkeys(show_integer(x) for bound in bounds for x in bound.sentinels)
        self._applied(node, f"replaced {', '.join(gone)} by the real bound")

    def _row(self, node: ir.Node, position: int, bound: SliceBound, dim: Int) -> _Row:
        kept = _Row(position, bound, bound.start, bound.end)
        if not bound.sentinels:
            return kept
        if bound.ambiguous:
            self._left(
                node,
                f"a negative step ends at {show_integer(bound.end)}: the spec gives nothing and "
                "ONNX Runtime the whole reversal; end it at INT64_MIN to reverse",
                warning=True,
            )
            return kept
        if not bound.forward and not bound.backward:
            self._left(node, "the sign of its step is not known before the run")
            return kept
        start = _exact_form(bound.start, dim, bound.forward, is_end=False)
        end = _exact_form(bound.end, dim, bound.forward, is_end=True)
        if len(node.inputs) == 1 and (isinstance(start, _FromDim) or isinstance(end, _FromDim)):
            self._left(node, "before opset 10 a bound cannot be a dynamic dim; raise the opset")
            start = bound.start if isinstance(start, _FromDim) else start
            end = bound.end if isinstance(end, _FromDim) else end
        return _Row(position, bound, start, end)


def _exact_form(index: Int, dim: Int, forward: bool, *, is_end: bool) -> Int | _FromDim:
    """A bound that selects the same elements at every size."""
    if not isinstance(index, int) or not is_sentinel(index) or at_least(dim, abs(index)):
        return index
    # ONNX Runtime reads an end of INT32_MAX as "to the end", however long the axis is.
    beyond = at_least(min(abs(index), MAX_DIM + 1) - 1, dim) or abs(index) > MAX_DIM
    beyond = beyond or (is_end and index == INT32_MAX) or (index > 0 and at_least(index, dim))
    if not beyond:
        return _FromDim(index < 0, index)
    if index > 0:
        return -1 if not forward else dim if isinstance(dim, int) else _FromDim(False, None)
    if forward or not is_end:
        return 0
    return -dim - 1 if isinstance(dim, int) else _FromDim(True, None)


class _DimReader:
    """Builds bounds from dims, each once in a graph."""

    def __init__(self, look: Round) -> None:
        self._look = look
        self._made: dict[tuple[object, ...], ir.Value] = {}

    def offer(self, shape: ir.Node) -> None:
        self._made.setdefault((shape.graph, "Shape", shape.inputs[0]), shape.outputs[0])

    def op(self, before: ir.Node, op_type: str, *inputs: ir.Value, **attributes: int) -> ir.Value:
        key = (before.graph, op_type, *inputs)
        if key not in self._made:
            self._made[key] = self._look.edit.insert(before, op_type, inputs, **attributes)
        return self._made[key]

    def bound(self, node: ir.Node, axis: int, form: _FromDim) -> ir.Value:
        edit, data = self._look.edit, node.inputs[0]
        assert data is not None
        value = self.op(node, "Shape", data)
        if len(self._look.facts.call(node).fact().dims or ()) != 1:
            value = self.op(node, "Gather", value, edit.integers(node.graph, [axis]))
        if form.backward:
            value = self.op(node, "Sub", edit.integers(node.graph, [-1]), value)
        if form.limit is None:
            return value
        limit = edit.integers(node.graph, [form.limit])
        if edit.opset(node.graph) >= 12:  # from here on, Min and Max take integers
            return self.op(node, "Max" if form.backward else "Min", value, limit)
        nearer = self.op(node, "Greater" if form.backward else "Less", value, limit)
        return self.op(node, "Where", nearer, value, limit)


def _rebuild(look: Round, reader: _DimReader, node: ir.Node, rows: list[_Row], count: int) -> None:
    """Give a Slice new index inputs. They are all int64, which holds any dim."""
    edit, graph = look.edit, node.graph
    narrow = look.facts[node.inputs[2]].dtype != ir.DataType.INT64

    def column(index: int, entries: list[Int | _FromDim]) -> ir.Value:
        old = node.inputs[index]
        if old is not None and not narrow and tuple(entries) == look.facts[old].elements:
            return old
        if all(isinstance(entry, int) for entry in entries):
            return edit.integers(graph, entries)  # type: ignore[arg-type]
        pieces = []
        for row, entry in zip(rows, entries):
            if isinstance(entry, _FromDim):
                pieces.append(reader.bound(node, row.bound.axis, entry))
            elif isinstance(entry, int):
                pieces.append(edit.integers(graph, [entry]))
            else:
                assert old is not None
                wide = reader.op(node, "Cast", old, to=ir.DataType.INT64) if narrow else old
                at = edit.integers(graph, [row.position])
                pieces.append(wide if count == 1 else reader.op(node, "Gather", wide, at))
        return pieces[0] if len(pieces) == 1 else reader.op(node, "Concat", *pieces, axis=0)

    columns: dict[int, list[Int | _FromDim]] = {
        1: [row.start for row in rows],
        2: [row.end for row in rows],
        3: [row.bound.axis for row in rows],
        4: [row.bound.step for row in rows],
    }
    node.resize_inputs(max(len(node.inputs), 4 if len(rows) < count else 0))
    for index in range(1, len(node.inputs)):
        if node.inputs[index] is not None or (index == 3 and len(rows) < count):
            edit.set_input(node, index, column(index, columns[index]))
    # With a computed bound, other tools' inference forgets every dim of the result.
    (output,), fact = node.outputs, look.facts[node.outputs[0]]
    if output.shape is None and fact.dims is not None and fact.dtype is not None:
        output.type = ir.TensorType(fact.dtype)
        output.shape = ir.Shape([dim if isinstance(dim, int) else None for dim in fact.dims])
