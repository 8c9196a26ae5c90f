"""One node as the proof sees it, and the normal form that it may have."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_preflight.analysis import Call, Fact, Inference, Int, Unknown, can_evaluate
from onnx_preflight.proof.contents import Contents
from onnx_preflight.proof.sizes import CanonicalSizes, symbols_in
from onnx_preflight.proof.table import Table
from onnx_preflight.proof.terms import Head, Scope, Term

_Read = TypeVar("_Read")


@dataclass
class ProofStep:
    """A node with the terms of its operands. An omitted operand is None."""

    node: ir.Node
    head: Head
    operands: tuple[Term | None, ...]
    scope: Scope
    table: Table
    infer: Callable[[], Inference]

    @property
    def sizes(self) -> CanonicalSizes:
        return self.table.sizes

    @cached_property
    def inference(self) -> Inference:
        return self.infer()

    @property
    def result(self) -> Fact:
        """What holds for the first output, if the node runs."""
        return self.inference.outputs[0]

    @property
    def dtypes(self) -> tuple[ir.DataType | None, ...]:
        """Of the operands. None for one that is omitted, or whose type is unknown."""
        return tuple(term.fact.dtype if term else None for term in self.operands)

    @property
    def read_operands(self) -> tuple[Term | None, ...]:
        """Those whose contents matter. The second of a CastLike only lends its type."""
        return (self.operands[0], None) if self.node.op_type == "CastLike" else self.operands

    @cached_property
    def array(self) -> NDArray[np.generic] | None:
        """The first output, if it can be computed from constants."""
        computed = self.table.computed
        if not can_evaluate(self.node) or not computed.has_all(self.read_operands):
            return None
        return computed.evaluate(self.inference.call, self.result, self.read_operands)

    @property
    def data(self) -> Term:
        """The first operand."""
        assert self.operands[0] is not None
        return self.operands[0]

    @property
    def is_determined(self) -> bool:
        """Whether the node runs at all sizes, and its operands' sizes decide its result's."""
        if self.inference.requirements or self.result.dims is None:
            return False
        known = [symbols_in(term.fact) for term in self.operands if term is not None]
        return symbols_in(self.result) <= set().union(*known)

    def part(self, head: Head, operands: tuple[Term | None, ...], fact: Fact) -> Term:
        """A term that the node's normal form is built from, and that no node need compute."""
        key = head, operands
        term = self.scope.find(key) or self.table.made(head, operands, fact)
        self.scope.put(key, term)
        return term

    def term(self, value: Term | Contents | Application, fact: Fact) -> Term:
        """The value of a form as such a part."""
        if isinstance(value, Application):
            return self.part(value.head, value.operands, fact)
        return self.table.constant(value) if isinstance(value, Contents) else value

    def operand(self, index: int) -> Term | None:
        return self.operands[index] if index < len(self.operands) else None

    def vector(self, index: int) -> tuple[Int, ...] | None:
        """A 1-D operand's elements."""
        term = self.operand(index)
        return term.fact.elements if term and len(term.fact.dims or ()) == 1 else None

    def read(self, reading: Callable[[Call], _Read]) -> _Read | None:
        """What a reading from `ops` makes of the operands, if they are known and valid."""
        try:
            return reading(self.inference.call)
        except Unknown:
            return None


class Safety(enum.Enum):
    """When a node that A does not have is sure not to fail."""

    ALWAYS = enum.auto()
    IF_A_COMPUTES_IT = enum.auto()  # A has the same normal form, reached in another way
    UNPROVEN = enum.auto()


class Application(NamedTuple):
    """A term that may not have been made yet."""

    head: Head
    operands: tuple[Term | None, ...]
    fact: Fact | None = None  # where it is not the node's own result


class NormalForm(NamedTuple):
    """A node's result in normal form, which is the same for equal ways to compute it."""

    value: Term | Contents | Application
    runs: Safety = Safety.ALWAYS


def runs_if(condition: bool, otherwise: Safety = Safety.UNPROVEN) -> Safety:
    return Safety.ALWAYS if condition else otherwise
