"""Where two numberings part: the few nodes that differ, without all that merely follows them."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_preflight.analysis import Fact, Int
from onnx_preflight.proof.sizes import integers_in
from onnx_preflight.proof.terms import Term

_Pair = tuple[Term, Term]


@dataclass(frozen=True)
class Side:
    """One model's part in a mismatch.

    Attributes:
        value: Where the difference comes out. It may be an input or a weight.
        fact: What holds for it. Both sides use the symbols of A's analysis.
        nodes: Those that lead to it and that the other model lacks, the last first.
    """

    value: ir.Value
    fact: Fact
    nodes: tuple[ir.Node, ...]


@dataclass(frozen=True)
class Mismatch:
    """Two values that the models use in the same place, and that are not proven equal."""

    a: Side
    b: Side

    @property
    def unequal_sizes(self) -> list[tuple[Int, Int]]:
        """The dims, and the elements of a small integer tensor, that B computes differently."""
        ours, theirs = self.a.fact, self.b.fact
        if ours.dims is None or theirs.dims is None or len(ours.dims) != len(theirs.dims):
            return []
        return [(x, y) for x, y in zip(integers_in(ours), integers_in(theirs)) if x != y]


class _Unmatched:
    """The terms that lead to one model's outputs and that the other model does not have."""

    def __init__(self, terms: Mapping[ir.Value, Term]) -> None:
        self.values: dict[Term, ir.Value] = {}
        for value, term in terms.items():
            self.values.setdefault(term, value)
        self.terms: dict[Term, None] = {}

    def collect(self, outputs: Iterable[Term], other: _Unmatched) -> None:
        pending = list(outputs)
        while pending:
            term = pending.pop()
            if term not in self.terms and term not in other.values:
                self.terms[term] = None
                pending += filter(None, term.operands)

    def by_landmark(self) -> dict[Hashable, Term]:
        """The terms that their op, with their name or their matched operands, tells apart."""
        found: dict[Hashable, list[Term]] = defaultdict(list)
        for term in self.terms:
            matched = tuple(None if each in self.terms else each for each in term.operands)
            if any(matched):
                found[term.head, matched].append(term)
            if term in self.values:
                found[term.head, self.values[term].name].append(term)
        return {key: terms[0] for key, terms in found.items() if len(terms) == 1}

    def side(self, last: Term, alike: set[Term]) -> Side:
        region = {last: None} if last in self.terms else {}
        pending = deque(region)
        while pending:
            for term in pending.popleft().operands:
                if term in self.terms and term not in alike and term not in region:
                    region[term] = None
                    pending.append(term)
        nodes = (self.values[term].producer() for term in region if term in self.values)
        return Side(self.values[last], last.fact, tuple(dict.fromkeys(filter(None, nodes))))


def find_mismatches(
    terms_a: Mapping[ir.Value, Term], terms_b: Mapping[ir.Value, Term], outputs: Sequence[_Pair]
) -> list[Mismatch]:
    """The mismatches behind these pairs of outputs, in the order of A's nodes.

    Two terms of one op are alike: they differ only through their operands, which are paired in
    turn. The walk starts at the outputs, and past a difference it picks up again at landmarks,
    such as the one MatMul on each side that has a certain weight.
    """
    a, b = _Unmatched(terms_a), _Unmatched(terms_b)
    a.collect((ours for ours, _ in outputs), b)
    b.collect((theirs for _, theirs in outputs), a)
    landmarks = b.by_landmark()
    seeds = [(term, landmarks[key]) for key, term in a.by_landmark().items() if key in landmarks]

    alike: set[Term] = set()
    unlike: list[_Pair] = []
    paired: set[Term] = set()
    seen: set[_Pair] = set()
    for number, start in enumerate((*outputs, *seeds)):
        is_guess = number >= len(outputs)
        if is_guess and not paired.isdisjoint(start):
            continue
        for ours, theirs in _pairs_behind(start, seen):
            paired |= {ours, theirs}
            if _are_alike(ours, theirs):
                alike |= {ours, theirs}
            elif ours in a.values and theirs in b.values:
                unlike.append((ours, theirs))
    place = {term: index for index, term in enumerate(a.values)}
    unlike.sort(key=lambda pair: place[pair[0]])
    return [Mismatch(a.side(ours, alike), b.side(theirs, alike)) for ours, theirs in unlike]


def _pairs_behind(start: _Pair, seen: set[_Pair]) -> Iterator[_Pair]:
    pending = [start]
    while pending:
        ours, theirs = pair = pending.pop()
        if ours is theirs or pair in seen:
            continue
        seen.add(pair)
        yield pair
        if ours.head.kind == theirs.head.kind and len(ours.operands) == len(theirs.operands):
            pending += [(x, y) for x, y in zip(ours.operands, theirs.operands) if x and y]


def _are_alike(ours: Term, theirs: Term) -> bool:
    """Whether they differ only through their operands."""
    same_places = [x is None for x in ours.operands] == [y is None for y in theirs.operands]
    return ours.head == theirs.head and same_places and ours.operands != theirs.operands
