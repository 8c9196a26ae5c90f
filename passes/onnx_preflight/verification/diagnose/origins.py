"""The walk back from the outputs that differ, to the values at which the difference starts."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import onnx_ir as ir

from onnx_preflight.graph import is_op
from onnx_preflight.verification.diagnose.trace import Trace
from onnx_preflight.verification.tracing import operands

_MOST_OPERANDS = 16


class Pair(NamedTuple):
    """A value of A, and what stands for it in B."""

    a: ir.Value
    b: ir.Value | None


def find_origins(ours: Trace, theirs: Trace) -> list[Pair]:
    """The diverged values whose inputs have not diverged, the likeliest first."""
    return _BackwardWalk(ours, theirs).origins()


class _BackwardWalk:
    """In its methods `a` is a value of A's trace, and `b` one of B's."""

    def __init__(self, ours: Trace, theirs: Trace) -> None:
        self._ours, self._theirs = ours, theirs
        self._in_a, self._in_b = ours.digests(), theirs.digests()
        entered = {theirs.model.graph, *theirs.taken.values()}
        self._named = {
            value.name: value
            for node in theirs.model.graph.all_nodes()
            if node.graph in entered
            for value in node.outputs
        }
        pairs = zip(ours.model.graph.outputs, theirs.model.graph.outputs)
        self._outputs = [Pair(a, b) for a, b in pairs if not self._same(a, b)]

    def origins(self) -> list[Pair]:
        partners: dict[ir.Value, ir.Value | None] = {}
        found: dict[ir.Value, None] = {}
        pending: list[Pair] = list(self._outputs)
        while pending:
            a, b = pending.pop()
            if a in partners and (partners[a] is not None or b is None):
                continue
            partners[a] = b
            causes = self._causes(a, b)
            pending += causes
            if causes:
                found.pop(a, None)
            else:
                found[a] = None
        place = {value: index for index, value in enumerate(self._ours.prints)}
        ranked = sorted(
            found, key=lambda a: (self._has_right_user(a), not partners[a], place.get(a, 0))
        )
        return [Pair(a, partners[a]) for a in ranked]

    def _causes(self, a: ir.Value, b: ir.Value | None) -> list[Pair]:
        """The inputs of a's node that have diverged too."""
        node = a.producer()
        if node is None:
            return []
        if is_op(node, "Identity") and (source := node.inputs[0]) is not None:
            both_pass_on = b is not None and is_op(b.producer(), "Identity")
            if both_pass_on or not self._b_has(source):
                partner = None if b is None else self._source(b, through_if=False)
                if source in self._ours.prints and not self._same(source, partner):
                    return [Pair(source, partner)]
                return []
        if node in self._ours.taken:
            return self._branch_causes(a, node, b)
        return self._operand_causes(node, b)

    def _operand_causes(self, node: ir.Node, b: ir.Value | None) -> list[Pair]:
        b_node = None if b is None else self._source(b, through_if=True).producer()
        mine = operands(node)
        theirs = [] if b_node is None else operands(b_node)
        same_op = b_node is not None and b_node.op_identifier() == node.op_identifier()
        aligned = same_op and len(mine) == len(theirs)
        if aligned:  # drop the inputs that agree; the rest may be in another order
            unlike = [i for i in range(len(mine)) if not self._same(mine[i], theirs[i])]
            mine = [mine[i] for i in unlike]
            theirs = [theirs[i] for i in unlike]
        causes = []
        for index, value in enumerate(mine):
            if value.producer() is None or value not in self._ours.prints:
                continue
            if any(self._same(value, other) for other in theirs[:_MOST_OPERANDS]):
                continue
            partner = theirs[index] if aligned else self._same_named(value)
            if self._diverged(value, partner):
                causes.append(Pair(value, partner))
        # Different sizes may mean the same, as 0 and -1 can in a Reshape, so blame data first.
        data = [pair for pair in causes if not self._ours.prints[pair.a].is_size]
        return data or causes

    def _branch_causes(self, a: ir.Value, node: ir.Node, b: ir.Value | None) -> list[Pair]:
        """For an If: its condition if that differs, and else what the taken branch returned."""
        source = None if b is None else self._source(b, through_if=False)
        b_node = None if source is None else source.producer()
        condition = node.inputs[0]
        if b_node is not None and is_op(b_node, "If") and condition is not None:
            if not self._same(condition, b_node.inputs[0]):
                return [Pair(condition, b_node.inputs[0])] if condition.producer() else []
        inner = self._ours.taken[node].outputs[a.index() or 0]
        if source is not None and b_node in self._theirs.taken:
            b = self._theirs.taken[b_node].outputs[source.index() or 0]
        return [Pair(inner, b)] if inner.producer() else []

    def _source(self, b: ir.Value, *, through_if: bool) -> ir.Value:
        """The value of B behind Identities and, with `through_if`, behind an If's outputs."""
        while (node := b.producer()) is not None:
            if is_op(node, "Identity") and node.inputs[0] is not None:
                b = node.inputs[0]
            elif through_if and node in self._theirs.taken:
                b = self._theirs.taken[node].outputs[b.index() or 0]
            else:
                break
        return b

    def _diverged(self, a: ir.Value, b: ir.Value | None) -> bool:
        if b is None:
            return not self._b_has(a)
        if self._same(a, b):
            return False
        if not self._b_has(a) or a.name == b.name:
            return True
        # B has this value somewhere. Was the node's input rewired, or is that a coincidence?
        if self._same(a, self._named.get(a.name)):
            return False
        other = self._theirs.print_of(b)
        return other is None or other.is_size or other.digest not in self._in_a

    def _same_named(self, a: ir.Value) -> ir.Value | None:
        """B's value of the same name, if it is wrong and has the same op or an equal operand."""
        b = self._named.get(a.name)
        if b is None or b not in self._wrong_in_b:
            return None
        node, b_node = a.producer(), b.producer()
        assert node is not None and b_node is not None
        if node.op_type == b_node.op_type and (self._ours.prints[a].is_size or not self._b_has(a)):
            return b
        shared = any(self._same(x, y) for x in operands(node) for y in operands(b_node))
        return b if shared and not self._b_has(a) else None

    @cached_property
    def _wrong_in_b(self) -> set[ir.Value]:
        """B's values back from its wrong outputs, as far as the first that A also computes."""
        seen: set[ir.Value] = set()
        pending = [pair.b for pair in self._outputs if pair.b is not None]
        while pending:
            value = pending.pop()
            if value in seen or (node := value.producer()) is None:
                continue
            seen.add(value)
            found = self._theirs.prints.get(value)
            if found is None or found.is_size or found.digest not in self._in_a:
                pending += operands(node)
                if node in self._theirs.taken:
                    pending.extend(self._theirs.taken[node].outputs)
        return seen

    def _has_right_user(self, a: ir.Value) -> bool:
        """Whether B has the result of a node that reads this value, which then is no cause."""
        outputs = (value for node in a.consumers() for value in node.outputs)
        return any(self._b_has(value) and not self._ours.prints[value].is_size for value in outputs)

    def _b_has(self, a: ir.Value) -> bool:
        """Whether B computes the same contents anywhere."""
        return a in self._ours.prints and self._ours.prints[a].digest in self._in_b

    def _same(self, a: ir.Value, b: ir.Value | None) -> bool:
        if b is None or (ours := self._ours.print_of(a)) is None:
            return False
        if b.const_value is not None and b.const_value.shape != ours.shape:
            return False  # without reading the weight
        theirs = self._theirs.print_of(b)
        return theirs is not None and ours.digest == theirs.digest
