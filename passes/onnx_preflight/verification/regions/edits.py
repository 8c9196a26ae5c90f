"""Each edit as two regions with the same inputs: the nodes of A, and those of B in their place."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from onnx_preflight.proof import Numbered, Term
from onnx_preflight.verification.regions.cutout import Cutout, is_read

_MOST_NODES = 64


def edited_regions(a: Numbered, b: Numbered) -> Iterator[tuple[Cutout, Cutout]]:
    """A pair for each value that the models are said to share, but compute with other nodes.

    Sizes and constants are left out: each node that computes one is checked alone.
    """
    ours, theirs = _Cutter(a, b), _Cutter(b, a)
    for value in ours.edited_values(theirs):
        yield from _pair(ours, value, theirs)
    for value in theirs.edited_values(ours):
        yield from (pair[::-1] for pair in _pair(theirs, value, ours))


class _Cutter:
    """Cuts regions out of one of the models."""

    def __init__(self, own: Numbered, other: Numbered) -> None:
        self.numbered = own
        self.first = {term: value for value, term in reversed(list(own.terms.items()))}
        self.computations = set(own.computations.values())
        self._shared = set(other.terms.values())

    def edited_values(self, other: _Cutter) -> Iterator[ir.Value]:
        for node, computation in self.numbered.computations.items():
            if computation not in other.computations:
                for value in node.outputs:
                    term = self.numbered.terms[value]
                    if term in self._shared and not _is_known(term):
                        yield value

    def cut(self, value: ir.Value, *, with_producer: bool) -> tuple[list[ir.Node], list[Term]]:
        """The nodes from a value back to the region's inputs, and the terms of those."""
        nodes: dict[ir.Node, None] = {}
        inputs: dict[Term, None] = {}

        def visit(value: ir.Value, depth: int) -> None:
            node = value.producer()
            is_root = with_producer and depth == 0
            is_inside = node in self.numbered.computations and (
                is_root or not self._is_input(value)
            )
            if node is None or not is_inside or depth > _MOST_NODES:
                inputs[self.numbered.terms[value]] = None
            elif node not in nodes:
                for operand in filter(None, node.inputs):
                    visit(operand, depth + 1)
                nodes[node] = None

        visit(value, 0)
        return list(nodes), list(inputs)

    def _is_input(self, value: ir.Value) -> bool:
        """Whether a value can be made up, whatever the region's other inputs hold.

        The result of a MatMul that both models have can. That of a Transpose cannot, since the
        other model may read its source. Neither can indices that are computed from sizes.
        """
        term, node = self.numbered.terms[value], value.producer()
        if node is None or _is_known(term):
            return True
        head, operands, _ = self.numbered.computations[node]
        is_as_written = term.head.kind == head.kind and term.operands == operands
        return is_as_written and term in self._shared and term.fact.span is None


def _pair(own: _Cutter, value: ir.Value, other: _Cutter) -> Iterator[tuple[Cutout, Cutout]]:
    term = own.numbered.terms[value]
    counterpart = other.first[term]
    nodes, inputs = own.cut(value, with_producer=True)
    other_nodes, other_inputs = other.cut(counterpart, with_producer=term not in inputs)
    # Data that only one side reads must be without effect, as an empty part of a Concat is. If
    # each has some, they are two forms of a weight, which the runs of the whole models compare.
    data, other_data = ({t for t in terms if _is_made_up(t)} for terms in (inputs, other_inputs))
    if (data <= other_data or other_data <= data) and len(nodes) + len(other_nodes) <= _MOST_NODES:
        inputs = list(dict.fromkeys(inputs + other_inputs))
        yield (
            Cutout(own.numbered, nodes, inputs, [value]),
            Cutout(other.numbered, other_nodes, inputs, [counterpart]),
        )


def _is_known(term: Term) -> bool:
    return term.contents is not None or term.fact.elements is not None


def _is_made_up(term: Term) -> bool:
    return term.fact.elements is None and not is_read(term)
