"""Terms, which are the proof's value numbers, and the tables that keep each unique."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from onnx_preflight.analysis import Fact
from onnx_preflight.proof.contents import Contents


class Head(NamedTuple):
    """What a term does to its operands, such as `Transpose` with a permutation."""

    kind: str
    details: Hashable = None


@dataclass(frozen=True, eq=False)
class Term:
    """A value number: two values with one term have the same contents wherever A runs.

    Attributes:
        head: With `operands`, the first way in which the value was made.
        fact: What holds for the value, in the symbols of A's analysis.
        contents: Set for a constant.
    """

    head: Head
    operands: tuple[Term | None, ...]
    fact: Fact
    contents: Contents | None = None

    def source_of(self, kind: str) -> Term | None:
        """The first operand, if the term is of this kind."""
        return self.operands[0] if self.head.kind == kind else None


class Scope:
    """What is computed under one condition: always, in a branch, or in an iteration.

    A is numbered first. So whatever a scope holds when B looks, A has computed without failing,
    and B can compute it too. Two Ifs on one condition share their scopes.
    """

    def __init__(self, parent: Scope | None = None) -> None:
        self._parent = parent
        self._children: dict[Hashable, Scope] = {}
        self._entries: dict[Hashable, tuple[Term, ...]] = {}

    def child(self, condition: Hashable) -> Scope:
        if condition not in self._children:
            self._children[condition] = Scope(self)
        return self._children[condition]

    def get(self, key: Hashable) -> tuple[Term, ...]:
        """The terms under a key, in the nearest scope that has it."""
        for scope in self._outward():
            if key in scope._entries:
                return scope._entries[key]
        return ()

    def find(self, key: Hashable) -> Term | None:
        return next(iter(self.get(key)), None)

    def put(self, key: Hashable, *terms: Term) -> None:
        self._entries[key] = terms

    def _outward(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope._parent
