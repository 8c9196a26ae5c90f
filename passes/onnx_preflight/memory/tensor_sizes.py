"""The shape and bytes of each tensor, at one size of each dim."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterator, Mapping
from functools import cached_property

from onnx_preflight.analysis import (
    Analysis,
    Expr,
    Fact,
    Int,
    Origin,
    Requirement,
    Symbol,
    evaluate,
    first_failure,
    symbols_of,
    upper,
)
from onnx_preflight.graph import is_op
from onnx_preflight.memory.heap import round_up
from onnx_preflight.memory.program import Block, Tensor, byte_count

# An upper bound this high is only the range of an integer type, so it counts as none.
_NO_LIMIT = 2**31 - 2
_MAP_BYTES, _MAP_ENTRY_BYTES = 48, 64  # of the `std::map` that ZipMap makes of each row


class Unbounded(enum.Enum):
    """What a name without a bound stands for."""

    LENGTH = "a length that depends on data"
    BYTES = "the size of a value whose rank or type is unknown"


class TensorSizes:
    """Evaluates the symbolic facts, and analyzes again at these sizes only where they fall short.

    Attributes:
        dims: The size of each input dim, and of each other name that the user gave a bound.
        unbounded: The names met so far that need a bound. Each counts as 1, so that every total
            is a lower limit.
    """

    def __init__(self, facts: Analysis, dims: Mapping[str, int]) -> None:
        self._facts = facts
        self._shapes: dict[tuple[Int, ...], tuple[int, ...]] = {}
        self.dims = dict(dims)
        self.unbounded: dict[str, Unbounded] = {}

    @cached_property
    def concrete(self) -> Analysis:
        return self._facts.at(self.dims)

    def failure(self) -> str | None:
        """Why the model cannot run at these sizes, if that is proven."""
        if any(map(self._may_fail, self._facts.requirements)):
            return first_failure(self.concrete)
        return None

    def runs(self, body: Block) -> bool:
        """False for a branch that is not taken at these sizes, or that could only fail."""
        facts, graph = self.concrete, body.graph
        return not facts.covers(graph) or (facts.may_run(graph) and not facts.fails(graph))

    def running_blocks(self, block: Block) -> Iterator[Block]:
        """A block, and those inside it that run at these sizes."""
        yield block
        for step in block.steps:
            for body in filter(self.runs, step.bodies):
                yield from self.running_blocks(body)

    def shape(self, tensor: Tensor) -> tuple[int, ...] | None:
        """A length that depends on data is at its largest. None if the rank is unknown."""
        dims = tensor.fact.dims
        if dims is None:
            return self._largest_shape(self.concrete[tensor.value])
        if dims not in self._shapes:
            try:
                self._shapes[dims] = tuple(max(evaluate(dim, self.dims), 0) for dim in dims)
            except (KeyError, ArithmeticError):
                return self._largest_shape(self.concrete[tensor.value])
        return self._shapes[dims]

    def bytes(self, tensor: Tensor) -> int:
        size = self._proven_bytes(tensor)
        if size is not None:
            return size
        if tensor.name not in self.dims:
            self.unbounded[tensor.name] = Unbounded.BYTES
        return self.dims.get(tensor.name, 1)

    def _may_fail(self, requirement: Requirement) -> bool:
        """Whether it is worth analyzing the model again, at these sizes, for this requirement."""
        try:
            return not requirement.holds(self.dims)
        except ArithmeticError:
            return True
        except KeyError:
            # It names more than the input dims. A new analysis can still decide it if it is in a
            # branch, or if a symbol stands for an expression that was too long to keep.
            symbols = symbols_of((requirement.left, requirement.right))
            return bool(requirement.guards) or any(s.origin is Origin.CAPPED for s in symbols)

    def _proven_bytes(self, tensor: Tensor) -> int | None:
        shape = self.shape(tensor)
        if shape is not None:
            if tensor.channel_block > 1:
                shape = (shape[0], round_up(shape[1], tensor.channel_block), *shape[2:])
            return byte_count(math.prod(shape), tensor.dtype or self.concrete[tensor.value].dtype)
        size = self._largest_bytes(self.concrete[tensor.value])
        producer = tensor.value.producer()
        if size is None and producer is not None and is_op(producer, "SplitToSequence"):
            # However many the pieces are, they add up to the whole.
            return self._largest_bytes(self.concrete[producer.inputs[0]])
        if producer is not None and (producer.domain, producer.op_type) == ("ai.onnx.ml", "ZipMap"):
            if scores := self._largest_shape(self.concrete[producer.inputs[0]]):
                return math.prod(scores[:-1]) * (_MAP_BYTES + _MAP_ENTRY_BYTES * scores[-1])
        return size

    def _largest_bytes(self, fact: Fact) -> int | None:
        """The bytes of a tensor, or of all that a container holds."""
        if fact.container is None:
            shape = self._largest_shape(fact)
            return None if shape is None else byte_count(math.prod(shape), fact.dtype)
        if fact.container == "optional" and fact.item:
            return self._largest_bytes(fact.item)
        if fact.items is None:
            return None
        sizes = [self._largest_bytes(member) for member in fact.items]
        return None if None in sizes else sum(size or 0 for size in sizes)

    def _largest_shape(self, fact: Fact) -> tuple[int, ...] | None:
        return None if fact.dims is None else tuple(map(self._largest_length, fact.dims))

    def _largest_length(self, dim: Int | None) -> int:
        if not isinstance(dim, Expr):
            return 1 if dim is None else dim
        open_ended = sorted(s.name for s in dim.symbols if _is_open_ended(s))
        # `min(L, 512)` has a bound although L has none. `L // 160` stays near L's own vast limit.
        if not open_ended or upper(dim) < math.sqrt(min(s.hi for s in dim.symbols)):
            return max(upper(dim), 0)
        self.unbounded.update(dict.fromkeys(open_ended, Unbounded.LENGTH))
        stand_ins = {s.name: max(s.lo, 1) if _is_open_ended(s) else s.hi for s in dim.symbols}
        try:
            return max(int(evaluate(dim, stand_ins)), 1)
        except ArithmeticError:
            return 1


def _is_open_ended(symbol: Symbol) -> bool:
    return symbol.hi >= _NO_LIMIT
