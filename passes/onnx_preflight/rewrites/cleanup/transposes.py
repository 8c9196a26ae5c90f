"""Transposes that undo each other across elementwise ops, as converters from NHWC leave them."""

from __future__ import annotations

import graphlib
from dataclasses import dataclass, field

import onnx_ir as ir

from onnx_preflight.analysis import Analysis, Unknown
from onnx_preflight.graph import is_op, stored_tensor
from onnx_preflight.ops import permutation
from onnx_preflight.rewrites.support import PassContext, same_dims
from onnx_preflight.targets import MAX_OPERAND_ELEMENTS, ignores_order

_Perm = tuple[int, ...]


def perm_of(transpose: ir.Node, facts: Analysis) -> _Perm | None:
    try:
        return permutation(facts.call(transpose))
    except Unknown:
        return None


def only_moves_ones(perm: _Perm, dims: tuple[object, ...]) -> bool:
    """Whether a Transpose of these dims keeps the elements in their order."""
    moved = [axis for axis in perm if dims[axis] != 1]
    return moved == sorted(moved)


@dataclass
class _Group:
    """Elementwise nodes that feed one another, and the Transposes by `perm` that read them.

    Attributes:
        nodes: Each with those of the group that it reads.
    """

    perm: _Perm
    nodes: dict[ir.Node, list[ir.Node]] = field(default_factory=dict)
    exits: list[ir.Node] = field(default_factory=list)


class TransposedGroups:
    """Computes a group in the layout of its neighbours, if Transposes stand all around it."""

    def __init__(self, context: PassContext) -> None:
        self._context = context
        self._edit, self._facts = context.edit, context.facts
        self._seen: set[ir.Node] = set()  # so that each group is searched once a round

    def cancel(self, transpose: ir.Node) -> None:
        """Take the Transposes from around the group that this one reads."""
        assert transpose.inputs[0] is not None
        last = transpose.inputs[0].producer()
        if last is None or last.graph is not transpose.graph:
            return
        perm = perm_of(transpose, self._facts)
        if perm is None or not self._can_move(last, perm):
            return
        if (group := self._group_around(last, perm)) is not None:
            self._move(group)
            self._context.applied(transpose, "removed the Transposes around elementwise ops")

    def _group_around(self, start: ir.Node, perm: _Perm) -> _Group | None:
        group, pending = _Group(perm), [start]
        while pending:
            node = pending.pop()
            if node in group.nodes:
                continue
            if node in self._seen or node.graph is not start.graph:
                return None
            self._seen.add(node)
            if not self._can_move(node, perm):
                return None
            group.nodes[node] = []
            for value in filter(None, node.inputs):
                if self._is_single(value) or self._is_entry(value, perm):
                    continue
                if (producer := value.producer()) is None:
                    return None
                group.nodes[node].append(producer)
            pending += group.nodes[node]
            for user in node.outputs[0].consumers():
                is_exit = user.graph is start.graph and self._transposes_by(user) == perm
                (group.exits if is_exit else pending).append(user)
        readers = (user for each in group.exits for user in each.outputs[0].consumers())
        return group if group.nodes.keys().isdisjoint(readers) else None

    def _can_move(self, node: ir.Node, perm: _Perm) -> bool:
        context, facts = self._context, self._facts
        if len(node.outputs) != 1 or not ignores_order(node, facts[node.outputs[0]]):
            return False
        if self._edit.is_used_by_name(node.outputs[0]) or context.why_must_stay(node):
            return False
        if self._edit.opset(node.graph) < 7:  # an attribute names the axis to broadcast along
            return False
        dims = facts[node.outputs[0]].dims or ()
        if len(dims) != len(perm) or only_moves_ones(perm, dims):
            return False
        # The proof follows the layout of a computed operand that is not broadcast.
        computed = (v for v in node.inputs if stored_tensor(v, context.model) is None)
        return any(same_dims(facts[value].dims, dims) for value in computed)

    def _transposes_by(self, node: ir.Node | None) -> _Perm | None:
        if node is None or not is_op(node, "Transpose") or self._context.why_must_stay(node):
            return None
        return perm_of(node, self._facts)

    def _is_single(self, value: ir.Value) -> bool:
        return self._facts[value].count == 1

    def _is_entry(self, value: ir.Value, perm: _Perm) -> bool:
        """Whether a value can be had in the other layout without a new node."""
        if (tensor := stored_tensor(value, self._context.model)) is not None:
            return tensor.size <= MAX_OPERAND_ELEMENTS and not self._edit.is_used_by_name(value)
        undone = self._transposes_by(value.producer())
        return undone == tuple(map(perm.index, range(len(perm))))

    def _move(self, group: _Group) -> None:
        edit = self._edit
        order = list(graphlib.TopologicalSorter(group.nodes).static_order())
        moved: dict[ir.Value | None, ir.Value] = {}
        for node in order:
            inputs = [moved.get(v) or self._entered(v, node, group.perm) for v in node.inputs]
            (moved[node.outputs[0]],) = edit.insert_copy(node, node, inputs)
            edit.annotate(moved[node.outputs[0]], None, None)
        for transpose in group.exits:
            edit.bypass(transpose, moved[transpose.inputs[0]])
        for node in reversed(order):
            edit.remove(node)
            copy = moved[node.outputs[0]].producer()
            assert copy is not None
            copy.name = node.name

    def _entered(self, value: ir.Value | None, user: ir.Node, perm: _Perm) -> ir.Value | None:
        """An operand from outside the group, in the other layout."""
        if value is None or self._is_single(value):
            return value
        if (tensor := stored_tensor(value, self._context.model)) is not None:
            array = tensor.numpy()
            padded = array.reshape((1,) * (len(perm) - array.ndim) + array.shape)
            return self._edit.constant(user.graph, padded.transpose(perm))
        transpose = value.producer()
        assert transpose is not None
        return transpose.inputs[0]
