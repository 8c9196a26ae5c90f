"""Chains of layout ops and Casts that are one node, or none."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_preflight.analysis import (
    Int,
    Unknown,
    equal,
    holds_exactly,
    target_dims,
)
from onnx_preflight.graph import is_op, producer_of
from onnx_preflight.rewrites.cleanup.transposes import TransposedGroups, only_moves_ones, perm_of
from onnx_preflight.rewrites.support import (
    PassContext,
    make_target_constant,
    reshape_target,
    same_dims,
)
from onnx_preflight.targets import MAX_OPERANDS, may_round, spreads_mask

_RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
_LINKS = frozenset({"Cast", "CastLike", "Concat", "Transpose", *_RESHAPES})
_MAX_CHAIN = 8  # how far back a value of the same shape is looked for
_MAX_JOINED_SIZES = 64  # they stay on the CPU, where any number of operands works

_Dims = Sequence[Int]


class Chains:
    """Shortens the chain that ends in a node. Nodes must come in order, for one round."""

    def __init__(self, context: PassContext) -> None:
        self._context = context
        self._edit, self._facts = context.edit, context.facts
        self._shared: set[ir.Value] = set()
        self._groups = TransposedGroups(context)

    def shorten(self, node: ir.Node) -> None:
        if node.op_type not in _LINKS or not _is_plain(node):
            return
        if is_op(node, "Cast", "CastLike"):
            self._undo_cast(node)
        elif self._facts[node.outputs[0]].dtype == ir.DataType.FLOAT16:
            return  # the runtime rounds float16 math by how many such nodes are in a row
        elif is_op(node, "Concat"):
            self._join_concats(node)
        elif is_op(node, "Transpose", *_RESHAPES):
            if is_op(node, "Transpose"):
                self._join_transposes(node)
            if node.graph is not None and self._keeps_order(node):
                self._join_reshapes(node)

    def _inner(self, value: ir.Value | None) -> ir.Node | None:
        """The node that makes a value, if a chain may be taken through it."""
        node = producer_of(value)
        if node is None or not _is_plain(node) or self._context.why_must_stay(node):
            return None
        return node

    def _has_one_user(self, inner: ir.Node) -> bool:
        """Whether a node has one user only, and so goes when that reads past it."""
        (value,) = inner.outputs
        # Remembered, since `uses()` is slow on a value with many.
        if value not in self._shared and (
            self._edit.is_used_by_name(value) or len(value.uses()) > 1
        ):
            self._shared.add(value)
        return value not in self._shared

    def _bypass(self, node: ir.Node, source: ir.Value | None, message: str) -> None:
        assert source is not None
        if self._edit.bypass(node, source):
            self._context.applied(node, message)

    def _absorbed(self, node: ir.Node, inner: ir.Node) -> None:
        self._edit.remove(inner)
        self._context.applied(node, f"took in the {inner.op_type} before it")

    # Casts

    def _undo_cast(self, node: ir.Node) -> None:
        inner = self._inner(node.inputs[0])
        if inner is None or not is_op(inner, "Cast", "CastLike") or may_round(inner, self._facts):
            return
        first, wide, last = (
            self._facts[value].dtype for value in (inner.inputs[0], node.inputs[0], node.outputs[0])
        )
        if first == last and wide != ir.DataType.FLOAT16 and holds_exactly(wide, first):
            self._bypass(node, inner.inputs[0], f"removed a Cast to {wide} and back")

    # Transposes

    def _join_transposes(self, node: ir.Node) -> None:
        inner = self._inner(node.inputs[0])
        if inner is None:
            return
        if not is_op(inner, "Transpose"):
            self._groups.cancel(node)
            return
        first, second = perm_of(inner, self._facts), perm_of(node, self._facts)
        if first is None or second is None or len(first) != len(second):
            return
        perm = [first[axis] for axis in second]
        if perm == sorted(perm):
            self._bypass(node, inner.inputs[0], "removed two Transposes that undo each other")
        elif self._has_one_user(inner) and self._facts[inner.inputs[0]].dims is not None:
            self._edit.set_input(node, 0, inner.inputs[0])
            self._edit.set_attribute(node, "perm", perm)
            self._absorbed(node, inner)

    # Ops that keep the elements in their order

    def _keeps_order(self, node: ir.Node) -> bool:
        if not is_op(node, "Transpose"):
            return is_op(node, *_RESHAPES)
        dims, perm = self._facts[node.inputs[0]].dims, perm_of(node, self._facts)
        return dims is not None and perm is not None and only_moves_ones(perm, dims)

    def _join_reshapes(self, node: ir.Node) -> None:
        chain = [node]
        while len(chain) < _MAX_CHAIN:
            inner = self._inner(chain[-1].inputs[0])
            if inner is None or not self._keeps_order(inner):
                break
            chain.append(inner)
        after = self._facts[node.outputs[0]].dims
        for link in reversed(chain):
            if same_dims(self._facts[link.inputs[0]].dims, after):
                self._bypass(node, link.inputs[0], "removed reshaping that ends where it began")
                return
        if len(chain) > 1 and self._has_one_user(chain[1]) and not spreads_mask(chain[1], node):
            self._absorb_reshape(node, chain[1])

    def _absorb_reshape(self, node: ir.Node, inner: ir.Node) -> None:
        source = inner.inputs[0]
        assert source is not None
        if self._means_the_same_on(node, source):
            self._edit.set_input(node, 0, source)
            make_target_constant(self._context, node)  # the source may have dims to copy
        elif not self._reshape_directly(node, source):
            return
        self._absorbed(node, inner)

    def _means_the_same_on(self, node: ir.Node, source: ir.Value) -> bool:
        """Whether a Reshape asks for the same dims of `source`, although a 0 copies a dim."""
        if not is_op(node, "Reshape"):
            return False
        call = self._facts.call(node)
        try:
            old, new = (target_dims(call, x.dims or ()) for x in (call.fact(), self._facts[source]))
        except Unknown:
            return False
        return same_dims([x for x in old if x is not None], [x for x in new if x is not None])

    def _reshape_directly(self, node: ir.Node, source: ir.Value) -> bool:
        """Have the node make its result from `source`, if one op with constant operands can."""
        edit = self._edit
        before, after = self._facts[source].dims, self._facts[node.outputs[0]].dims
        if before is None or after is None:
            return False
        op_type, numbers = "Unsqueeze", _added_ones(before, after)
        if not numbers:
            op_type, numbers = "Squeeze", _added_ones(after, before)
        if not numbers:
            op_type, numbers = "Reshape", reshape_target(before, after)
        if not numbers:
            return False
        if op_type != "Reshape":
            edit.become(node, op_type, [source], axes=numbers)
        elif edit.can_store(node.graph, ir.DataType.INT64):
            edit.become(node, op_type, [source], shape=numbers)
        else:
            return False
        return True

    # Concats

    def _axis(self, concat: ir.Node) -> int | None:
        """None unless all operands are proven to fit: the runtime lets an empty one differ."""
        dims, axis = self._facts[concat.outputs[0]].dims, concat.attributes.get("axis")
        if not dims or axis is None or axis.value not in range(-len(dims), len(dims)):
            return None
        index: int = axis.value % len(dims)
        for value in concat.inputs:
            own = self._facts[value].dims
            if own is None or len(own) != len(dims):
                return None
            if not same_dims(own[:index] + own[index + 1 :], dims[:index] + dims[index + 1 :]):
                return None
        return index

    def _join_concats(self, node: ir.Node) -> None:
        facts, axis = self._facts, self._axis(node)
        if axis is None:
            return
        filled = [value for value in node.inputs if (facts[value].dims or ())[axis] != 0]
        result = facts[node.outputs[0]]
        are_sizes = result.dtype == ir.DataType.INT64 and result.elements is not None
        room = (_MAX_JOINED_SIZES if are_sizes else MAX_OPERANDS) - len(filled)
        parts: list[ir.Value | None] = []
        absorbed = []
        for value in filled:
            inner = self._inner(value)
            fits = inner is not None and is_op(inner, "Concat") and len(inner.inputs) - 1 <= room
            if (
                inner is not None
                and fits
                and self._has_one_user(inner)
                and self._axis(inner) == axis
            ):
                parts += inner.inputs
                absorbed.append(inner)
                room -= len(inner.inputs) - 1
            else:
                parts.append(value)
        if not parts or tuple(parts) == tuple(node.inputs):
            return
        if len(filled) < len(node.inputs):
            self._context.applied(node, "dropped an empty operand")
        self._edit.become(node, "Concat", list(filter(None, parts)), axis=axis)
        for inner in absorbed:
            self._absorbed(node, inner)
        if len(parts) == 1:
            self._bypass(node, parts[0], "removed a Concat of one tensor")


def _is_plain(node: ir.Node) -> bool:
    """Whether a node has an operand, one result, and no attribute that a caller sets."""
    if len(node.outputs) != 1 or not node.inputs or node.inputs[0] is None:
        return False
    return not any(attr.is_ref() for attr in node.attributes.data.values())


def _added_ones(short: _Dims, long: _Dims) -> list[int] | None:
    """The axes of `long` that must go to leave `short`, if each of them is 1."""
    axes, matched = [], 0
    for axis, dim in enumerate(long):
        if matched < len(short) and equal(short[matched], dim):
            matched += 1
        elif dim == 1:
            axes.append(axis)
        else:
            return None
    return axes if matched == len(short) else None
