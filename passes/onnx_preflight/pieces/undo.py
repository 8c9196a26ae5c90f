"""Putting the whole region back in place of a Loop over its pieces, so that a proof can see it.

The metadata says which nodes were the region. We write those out in a copy of the model, have the
axis rules confirm the region, and build its Loop again. Only if that equals the Loop at hand, node
for node, does the copy stand for the model.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import onnx_ir as ir

from onnx_preflight.analysis import Analysis
from onnx_preflight.graph import all_nodes, is_op, opset_version, producer_of, subgraphs
from onnx_preflight.pieces.branch import move_weights, take_out_of_branch
from onnx_preflight.pieces.loop import (
    ADDED_KEY,
    AXIS_KEY,
    BLOCK_KEY,
    LEAST_OPSET,
    LOWERED_KEY,
    RESULT_KEY,
    as_loop,
)
from onnx_preflight.pieces.region import region_of
from onnx_preflight.targets import patternless_branch


class _OtherForm(Exception):
    """A Loop has the metadata, but not the form."""


@dataclass
class _WrittenOut:
    """A region in the copy, and the Loop with its nodes in a second copy that stays as it was."""

    axes: dict[ir.Node, int]
    outputs: list[ir.Value]
    block: int
    looped_outputs: list[ir.Value]


def piece_loops(model: ir.Model) -> list[ir.Node]:
    return [n for n in all_nodes(model) if is_op(n, "Loop") and BLOCK_KEY in n.metadata_props]


def first_cut_input(loop: ir.Node) -> ir.Value:
    """The first tensor that a Loop over pieces cuts."""
    body = loop.attributes["body"].as_graph()
    return next(_first_operand(node.outputs[0]) for node in body if is_op(node, "Slice"))


def without_pieces(model: ir.Model) -> ir.Model | None:
    """A copy with no steps of a budget. None if it has none, or if a Loop is not of the form."""
    loops, opset = piece_loops(model), opset_version(model.graph) or 0
    if not (loops or patternless_branch(model)) or opset < LEAST_OPSET:
        return None
    whole = model.clone()
    take_out_of_branch(whole)
    try:
        regions = [_write_out(*pair) for pair in zip(piece_loops(whole), loops, strict=True)]
        facts = Analysis(whole)
        for each in regions:
            _confirm(each, facts, opset)
    except (_OtherForm, LookupError, ValueError):  # the latter for metadata that makes no sense
        return None
    return whole


def _write_out(loop: ir.Node, untouched: ir.Node) -> _WrittenOut:
    graph, body = loop.graph, loop.attributes["body"].as_graph()
    assert graph is not None
    move_weights(body, graph, list(body.initializers.values()))
    axes = {n: int(n.metadata_props[AXIS_KEY]) for n in body if AXIS_KEY in n.metadata_props}
    results = [_first_operand(kept) for kept in body.outputs[1:]]
    joined = [_joined(stack) for stack in loop.outputs]
    scaffold = set(body).difference(axes)
    released = []
    for node in axes:
        del node.metadata_props[AXIS_KEY]
        for index, value in enumerate(node.inputs):
            if _has_key(value, ADDED_KEY):
                node.resize_inputs(index)
                break
            if value is not None and (value.producer() in scaffold or _has_key(value, LOWERED_KEY)):
                node.replace_input_with(index, _first_operand(value))
                released.append(value)
    body.remove(axes)
    graph.insert_before(loop, list(axes))
    for old, new in zip(joined, results, strict=True):
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        new.name, new.type, new.shape = old.name, old.type, old.shape
    _remove_unused([*joined, *released])
    if loop.graph is not None:
        raise _OtherForm
    looped = [_joined(stack) for stack in untouched.outputs]
    return _WrittenOut(axes, results, int(loop.metadata_props[BLOCK_KEY]), looped)


def _first_operand(value: ir.Value) -> ir.Value:
    node = value.producer()
    if node is None or not node.inputs or node.inputs[0] is None:
        raise _OtherForm
    return node.inputs[0]


def _has_key(value: ir.Value | None, key: str) -> bool:
    node = producer_of(value)
    return node is not None and key in node.metadata_props


def _joined(stack: ir.Value) -> ir.Value:
    """The tensor that a stack of blocks ends up as."""
    value = stack
    while readers := [node for node in value.consumers() if not is_op(node, "Shape")]:
        value = readers[0].outputs[0]
        if RESULT_KEY in readers[0].metadata_props:
            return value
    raise _OtherForm


def _remove_unused(values: list[ir.Value]) -> None:
    """Remove the nodes that only served these values."""
    pending: list[ir.Value | None] = list(values)
    while pending:
        node = producer_of(pending.pop())
        if node is None or node.graph is None:
            continue
        if any(value.uses() or value.is_graph_output() for value in node.outputs):
            continue
        for member in [node, *(inner for body in subgraphs(node) for inner in body)]:
            pending += member.inputs
            member.resize_inputs(0)
        node.graph.remove(node)


def _confirm(written: _WrittenOut, facts: Analysis, opset: int) -> None:
    region = region_of(written.axes, written.outputs, facts)
    if region is None or written.block < region.least_block:
        raise _OtherForm
    serials = itertools.count()
    rebuilt = as_loop(region, written.block, facts, opset, lambda stem: f"{stem}{next(serials)}")
    own = {*rebuilt.nodes, *(node for body in subgraphs(rebuilt.loop) for node in body)}
    comparison = _Comparison(own)
    pairs = zip(written.looped_outputs, rebuilt.outputs, strict=True)
    is_same = all(comparison.same_node(a.producer(), b.producer()) for a, b in pairs)
    for node in own:
        node.resize_inputs(0)  # they read values of the copy
    if not is_same:
        raise _OtherForm


class _Comparison:
    """Compares nodes of the model with `rebuilt` ones. Other values go by their names."""

    def __init__(self, rebuilt: set[ir.Node]) -> None:
        self._rebuilt = rebuilt
        self._twins: dict[ir.Node | ir.Value, ir.Node | ir.Value] = {}

    def same_node(self, a: ir.Node | None, b: ir.Node | None) -> bool:
        if a is None or b is None or b in self._twins:
            return b is not None and self._twins[b] is a
        self._twins[b] = a
        if a.op_identifier() != b.op_identifier() or a.attributes.keys() != b.attributes.keys():
            return False
        if (len(a.inputs), len(a.outputs)) != (len(b.inputs), len(b.outputs)):
            return False
        return all(map(self._same_value, a.inputs, b.inputs)) and all(
            self._same_attribute(attr, b.attributes[name]) for name, attr in a.attributes.items()
        )

    def _same_value(self, a: ir.Value | None, b: ir.Value | None) -> bool:
        if a is None or b is None:
            return a is b
        if b in self._twins:
            return self._twins[b] is a
        if b.producer() not in self._rebuilt:
            return a.name == b.name
        # A false annotation could make the runtime share a buffer.
        has_same_place = a.index() == b.index() and a.shape == b.shape
        return has_same_place and self.same_node(a.producer(), b.producer())

    def _same_attribute(self, a: ir.Attr, b: ir.Attr) -> bool:
        if a.type is not b.type:
            return False
        if a.type is ir.AttributeType.GRAPH:
            return self._same_body(a.as_graph(), b.as_graph())
        if a.type is ir.AttributeType.TENSOR:
            x, y = a.as_tensor(), b.as_tensor()
            return (x.dtype, x.shape, x.tobytes()) == (y.dtype, y.shape, y.tobytes())
        return bool(a.value == b.value)

    def _same_body(self, a: ir.Graph, b: ir.Graph) -> bool:
        if [(v.type, v.shape) for v in a.inputs] != [(v.type, v.shape) for v in b.inputs]:
            return False
        self._twins |= dict(zip(b.inputs, a.inputs))
        # In order, so that no comparison recurses far.
        return (
            (len(a), len(a.outputs)) == (len(b), len(b.outputs))
            and all(map(self.same_node, a, b))
            and all(map(self._same_value, a.outputs, b.outputs))
        )
