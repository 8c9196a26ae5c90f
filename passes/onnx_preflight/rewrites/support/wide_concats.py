"""Concats of thousands of operands, which the passes see as trees of smaller ones.

onnx-ir copies all inputs of a node for each one that changes, so that replacing every operand of
one Concat takes quadratic time.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import onnx_ir as ir

from onnx_preflight.copies import snapshot
from onnx_preflight.graph import is_op, name_maker, nested_graphs, producer_of
from onnx_preflight.rewrites.support.notes import copy_notes

_WIDE, _SMALLEST_GROUP = 1024, 65  # operands
_STEM = "pf_operand_group"


@contextmanager
def grouped_operands(model: ir.Model) -> Iterator[None]:
    """Have each wide Concat read Concats of its operands, for the length of the block."""
    wide = [n for n in _concats(model) if len(n.inputs) > _WIDE and len(n.outputs) == 1]
    if not wide:
        yield
        return
    fresh = name_maker(model)
    for node in wide:
        groups = [_concat_like(node, part, fresh(_STEM)) for part in _parts(node.inputs)]
        _replace(node, [group.outputs[0] for group in groups], after=groups)
    # The operands still list the old nodes as users. Detaching those is as slow, and a copy is not.
    model.graph = snapshot(model).graph
    try:
        yield
    finally:
        for node in _concats(model):
            _ungroup(node)


def is_group(node: ir.Node | None) -> bool:
    """Whether a node is one of the Concats that go again after the passes."""
    return node is not None and is_op(node, "Concat") and str(node.name).startswith(_STEM)


def _parts(operands: Sequence[ir.Value | None]) -> Iterator[Sequence[ir.Value | None]]:
    """Each is longer than the last, so that no pass finds two groups equal."""
    start, length = 0, _SMALLEST_GROUP
    while len(operands) - start > 2 * length:
        yield operands[start : start + length]
        start, length = start + length, length + 1
    yield operands[start:]


def _concats(model: ir.Model) -> list[ir.Node]:
    return [n for graph in nested_graphs(model.graph) for n in graph if is_op(n, "Concat")]


def _ungroup(node: ir.Node) -> None:
    operands: list[ir.Value | None] = []
    groups: dict[ir.Node, None] = {}
    for value in node.inputs:
        inner = producer_of(value)
        if inner is not None and is_group(inner) and _axis(inner) == _axis(node):
            groups[inner] = None
            operands += inner.inputs
        else:
            operands.append(value)
    if not groups:
        return
    _replace(node, operands, after=[])
    node.resize_inputs(0)
    for group in groups:
        (value,) = group.outputs
        if group.graph is not None and not value.uses() and not value.is_graph_output():
            group.graph.remove(group, safe=True)


def _axis(concat: ir.Node) -> int | None:
    return concat.attributes.get_int("axis")


def _concat_like(node: ir.Node, operands: Sequence[ir.Value | None], name: str | None) -> ir.Node:
    result = ir.Value(name=name)
    return ir.Node("", "Concat", operands, node.attributes.values(), outputs=[result], name=name)


def _replace(node: ir.Node, operands: Sequence[ir.Value | None], after: list[ir.Node]) -> None:
    """Put a Concat of other operands in a node's place, with its names and notes."""
    graph, (old,) = node.graph, node.outputs
    assert graph is not None
    new = _concat_like(node, operands, old.name)
    (result,) = new.outputs
    new.name, result.type, result.shape = node.name, old.type, old.shape
    copy_notes(new, node)
    copy_notes(result, old)
    node.prepend([*after, new])
    old.replace_all_uses_with(result, replace_graph_outputs=True)
    graph.remove(node)
