"""The shape and bytes of each tensor, at one size of each dim."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cached_property

from onnx_preflight.analysis import (
    Analysis,
    Expr,
    Fact,
    Int,
    Origin,
    Symbol,
    evaluate,
    first_failure,
    upper,
)
from onnx_preflight.memory.program import Block, Tensor, byte_count

# A limit this high comes from the range of an integer type, not from the inputs.
NO_LIMIT = 2**31 - 2


def is_unbounded(symbol: Symbol) -> bool:
    return symbol.hi >= NO_LIMIT


class Sizes:
    """Evaluates the symbolic facts, and analyzes again at these sizes only where they fall short.

    Attributes:
        unbounded: The names met so far that need a bound, each with what it stands for. Such a
            length counts as 1, so that every total is a lower limit.
    """

    def __init__(self, facts: Analysis, sizes: Mapping[str, int]) -> None:
        self._facts, self.sizes = facts, dict(sizes)
        self._shapes: dict[tuple[Int, ...] | None, tuple[int, ...]] = {}
        self.unbounded: dict[str, str] = {}

    @cached_property
    def concrete(self) -> Analysis:
        return self._facts.at(self.sizes)

    def failure(self) -> str | None:
        """Why the model cannot run at these sizes, if that is proven."""
        for requirement in self._facts.requirements:
            try:
                if not requirement.holds(self.sizes):
                    return first_failure(self.concrete)
            except ArithmeticError:
                return first_failure(self.concrete)
            except KeyError:
                sides = (requirement.left, requirement.right)
                symbols = (s for side in sides if isinstance(side, Expr) for s in side.symbols)
                if requirement.guards or any(s.origin is Origin.CAPPED for s in symbols):
                    return first_failure(self.concrete)
        return None

    def runs(self, body: Block) -> bool:
        """False for a branch that is not taken at these sizes, or that could only fail."""
        facts, graph = self.concrete, body.graph
        return not facts.covers(graph) or (facts.may_run(graph) and not facts.fails(graph))

    def shape(self, tensor: Tensor) -> tuple[int, ...] | None:
        dims = tensor.fact.dims
        if dims in self._shapes:
            return self._shapes[dims]
        if dims is not None:
            try:
                self._shapes[dims] = tuple(max(evaluate(dim, self.sizes), 0) for dim in dims)
                return self._shapes[dims]
            except (KeyError, ArithmeticError):
                pass
        return self._largest(self.concrete[tensor.value])

    def bytes(self, tensor: Tensor) -> int:
        shape = self.shape(tensor)
        if shape is None:
            size = self._members(self.concrete[tensor.value])
        else:
            if tensor.block > 1:
                shape = (shape[0], round_up(shape[1], tensor.block), *shape[2:])
            size = byte_count(math.prod(shape), tensor.dtype or self.concrete[tensor.value].dtype)
        producer = tensor.value.producer()
        if size is None and producer is not None and producer.op_type == "SplitToSequence":
            size = self._members(self.concrete[producer.inputs[0]])
        if size is None and tensor.name not in self.sizes:
            self.unbounded[tensor.name] = "bytes"
        return self.sizes.get(tensor.name, 1) if size is None else size

    def _members(self, fact: Fact) -> int | None:
        """The bytes of a tensor, or of all that a container holds."""
        if fact.container is None:
            shape = self._largest(fact)
            return None if shape is None else byte_count(math.prod(shape), fact.dtype)
        members = (fact.item,) if fact.container == "optional" and fact.item else fact.items
        sizes = [None] if members is None else [self._members(member) for member in members]
        return None if None in sizes else sum(size or 0 for size in sizes)

    def _largest(self, fact: Fact) -> tuple[int, ...] | None:
        return None if fact.dims is None else tuple(map(self._most, fact.dims))

    def _most(self, dim: Int | None) -> int:
        if not isinstance(dim, Expr):
            return 1 if dim is None else dim
        open_ended = sorted(s.name for s in dim.symbols if is_unbounded(s))
        if not open_ended or upper(dim) < min(s.hi for s in dim.symbols) ** 0.5:  # min(L, 512)
            return max(upper(dim), 0)
        self.unbounded.update(dict.fromkeys(open_ended, "length"))
        least = {s.name: max(s.lo, 1) if is_unbounded(s) else s.hi for s in dim.symbols}
        try:
            return max(int(evaluate(dim, least)), 1)
        except ArithmeticError:
            return 1


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
