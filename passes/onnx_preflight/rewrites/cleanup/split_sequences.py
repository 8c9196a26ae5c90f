"""Replace sequences that are read at constant places by plain tensors."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.analysis import Call, Unknown
from onnx_preflight.dims import INT32_MAX, INT64_MAX
from onnx_preflight.graph import is_op
from onnx_preflight.ops import expect, normalized
from onnx_preflight.rewrites.support import NodePass, PassContext, agree_off_axis, become_concat
from onnx_preflight.targets import MAX_OPERANDS

_SOURCES = ("SequenceConstruct", "SequenceEmpty", "SplitToSequence")

# An item of a sequence: a tensor of the graph, or the number of a part of a SplitToSequence.
_Item = ir.Value | int
_Reads = dict[ir.Node, list[_Item]]


class SplitSequencesPass(NodePass):
    """Give each SequenceAt and ConcatFromSequence the tensors themselves. Few runtimes have more.

    1. A SplitToSequence becomes a Split.
    2. If its parts are too many for WebGPU, or their number varies, each that is read is a Slice.
    3. If it drops the axis, each part that is read is a Gather.
    4. SequenceConstruct, SequenceInsert and SequenceErase go.
    5. A ConcatFromSequence becomes a Concat.

    Left alone: a sequence with any other use, such as a place that varies, and float16.
    """

    name = "split-sequences"
    shares_facts = True

    def rewrite(self, context: PassContext) -> None:
        if any(map(context.had_op, _SOURCES)):
            super().rewrite(context)

    def rewrite_node(self, context: PassContext, node: ir.Node) -> None:
        if not is_op(node, *_SOURCES) or len(node.outputs) != 1:
            return
        try:
            parts = _Parts(context, node) if is_op(node, "SplitToSequence") else None
            items = parts.numbers() if parts else list[_Item](filter(None, node.inputs))
            reads = _reads(context, node.outputs[0], items)
        except Unknown:
            context.left(node, "the sequence has a use other than reading it at constant places")
            return
        if any(context.facts[read.outputs[0]].dtype == ir.DataType.FLOAT16 for read in reads):
            context.left(node, "ONNX Runtime may round float16 math otherwise in another form")
            return
        for reader, taken in reads.items():
            tensors = [parts.part(x, reader) if parts and isinstance(x, int) else x for x in taken]
            _read_directly(context, reader, [x for x in tensors if isinstance(x, ir.Value)])
        if reads:
            context.applied(node, "replaced the sequence by its tensors")


def _reads(context: PassContext, sequence: ir.Value, items: list[_Item] | None) -> _Reads:
    """The items that each reader takes. `items` is None for parts whose number varies."""
    reads: _Reads = {}
    pending = [(sequence, items)]
    while pending:
        sequence, items = pending.pop()
        expect(not context.edit.is_used_by_name(sequence))
        for user, index in sequence.uses():
            expect(index == 0 and user.domain == "" and len(user.outputs) == 1)
            expect(user.graph is not None and context.may_edit(user.graph))
            expect(not context.why_must_stay(user))
            call = context.facts.call(user)
            if user.op_type == "SequenceAt":
                reads[user] = [_item_at(items, _place(call, 1))]
            elif items is None:
                raise Unknown
            elif user.op_type == "ConcatFromSequence":
                axis = _joined_axis(call)
                expect(agree_off_axis(call.fact().items or (), axis))
                reads[user] = items
            else:
                pending.append((user.outputs[0], _edited(call, items)))
    return reads


def _place(call: Call, index: int) -> int:
    place = call.size(index)
    if not isinstance(place, int):
        raise Unknown
    return place


def _item_at(items: list[_Item] | None, place: int) -> _Item:
    if items is None:
        expect(place >= 0)
        return place
    return items[normalized(place, len(items))]


def _edited(call: Call, items: list[_Item]) -> list[_Item]:
    """Case 4."""
    if call.node.op_type == "SequenceErase":
        place = normalized(_place(call, 1) if call.has(1) else -1, len(items))
        return items[:place] + items[place + 1 :]
    new = call.node.inputs[1] if call.has(1) else None
    if call.node.op_type != "SequenceInsert" or new is None:
        raise Unknown
    place = _place(call, 2) if call.has(2) else len(items)
    expect(abs(place) <= len(items))
    return [*items[:place], new, *items[place:]]


def _result_axis(call: Call) -> int:
    """The axis of a ConcatFromSequence's result along which it joins."""
    items = call.fact().items
    if not items or items[0].dims is None:
        raise Unknown
    return normalized(call.int_attr("axis"), len(items[0].dims) + call.flag("new_axis"))


def _joined_axis(call: Call) -> int | None:
    """The axis on which the items of a ConcatFromSequence may differ. A stack has none."""
    axis = _result_axis(call)
    return None if call.flag("new_axis") else axis


def _read_directly(context: PassContext, reader: ir.Node, tensors: list[ir.Value]) -> None:
    edit = context.edit
    if reader.op_type == "SequenceAt":
        edit.bypass(reader, tensors[0])
        return
    call = context.facts.call(reader)  # case 5
    axis = _result_axis(call)
    if call.flag("new_axis"):
        tensors = [edit.insert(reader, "Unsqueeze", [tensor], axes=[axis]) for tensor in tensors]
    become_concat(edit, reader, tensors, axis)


class _Parts:
    """The parts of a SplitToSequence, made as they are asked for."""

    def __init__(self, context: PassContext, node: ir.Node) -> None:
        call = context.facts.call(node)
        self._edit, self._node = context.edit, node
        self._axis = call.axis(len(call.shape()))
        self._keeps_axis = call.flag("keepdims", True)
        self._made: list[ir.Value] = []
        # With `split`, the spec ignores `keepdims`, and ONNX Runtime does not always.
        expect(self._keeps_axis or not call.has(1))
        expect(self._edit.can_store(node.graph, ir.DataType.INT64))

        items = context.facts[node.outputs[0]].items
        self._count = None if items is None else len(items)
        self._chunk = call.size(1) if call.has(1) and call.rank(1) == 0 else 1
        lengths = [(item.dims or ())[self._axis] for item in items or () if self._keeps_axis]
        self._lengths = [length for length in lengths if isinstance(length, int)]
        self._has_varying_lengths = len(self._lengths) < len(lengths)
        if call.has(1) and call.rank(1) != 0:  # a length for each part
            expect(self._count is not None)
            takes_lengths = call.opset >= 13 and len(lengths) <= MAX_OPERANDS
            expect(takes_lengths or not self._has_varying_lengths)
        # A Slice reads a bound of INT32_MAX as "to the end".
        expect(not isinstance(self._chunk, int) or 0 < self._chunk < INT32_MAX)

    def numbers(self) -> list[_Item] | None:
        return None if self._count is None else list(range(self._count))

    def part(self, number: int, reader: ir.Node) -> ir.Value:
        edit, data = self._edit, self._node.inputs[0]
        if not self._keeps_axis:  # case 3
            index = edit.integers(reader.graph, number)
            return edit.insert(reader, "Gather", [data, index], axis=self._axis)
        if self._count is not None and self._count <= MAX_OPERANDS:
            self._made = self._made or self._split(self._count)
            return self._made[number]
        bounds = [self._start(number, reader), self._start(number + 1, reader)]  # case 2
        return edit.insert(reader, "Slice", [data, *bounds], axes=[self._axis])

    def _split(self, count: int) -> list[ir.Value]:
        """Case 1."""
        edit, node, data = self._edit, self._node, self._node.inputs[0]
        if not self._has_varying_lengths:
            return edit.insert_many(
                node, "Split", [data], count, axis=self._axis, split=self._lengths
            )
        lengths = edit.insert(node, "Cast", node.inputs[1:], to=ir.DataType.INT64)
        return edit.insert_many(node, "Split", [data, lengths], count, axis=self._axis)

    def _start(self, number: int, reader: ir.Node) -> ir.Value:
        edit, graph = self._edit, reader.graph
        if self._lengths:
            return edit.integers(graph, [sum(self._lengths[:number])])
        if isinstance(self._chunk, int):
            return edit.integers(graph, [min(number * self._chunk, INT64_MAX)])
        chunk = edit.insert(reader, "Cast", self._node.inputs[1:], to=ir.DataType.INT64)
        return edit.insert(reader, "Mul", [chunk, edit.integers(graph, [number])])
