"""What a rule sees of a node, and the table of rules.

A rule is a pure function from a `Call` to facts. It gives up by raising `Unknown`, which the
accessors here do for an operand that is unknown, missing or of the wrong kind. Any other exception
is a mistake in the rule, and reaches the caller of `analyze`.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from onnx_preflight.analysis.facts import (
    INTEGER_RANGES,
    MAX_DIM,
    UNKNOWN,
    Certainty,
    Fact,
    Need,
    Requirement,
    SizeSource,
    may_be_zero,
)
from onnx_preflight.analysis.symbolic import (
    Expr,
    Int,
    Origin,
    Unknown,
    at_least,
    broadcast,
    complexity,
    equal,
    symbol,
    upper,
)
from onnx_preflight.ops import Operands, expect

MICROSOFT = "com.microsoft"

Rule = Callable[["Call"], Fact | Sequence[Fact]]
# Where a size in a requirement comes from: an input's index, and an axis of it if it is a dim.
Operand = tuple[int, int | None] | None
# What a function's attribute stands for. `Unknown` if its calls do not agree.
Binding = ir.Attr | Unknown

RULES: dict[tuple[str, str], Rule] = {}


def register_rule(*op_types: str, domain: str = "") -> Callable[[Rule], Rule]:
    """Decorate a function that gives an op's output facts from a `Call`."""

    def register(rule: Rule) -> Rule:
        RULES.update({(domain, op_type): rule for op_type in op_types})
        return rule

    return register


def output_name(node: ir.Node) -> str:
    """What to call a symbol that a node gives rise to."""
    return (node.outputs[0].name if node.outputs else None) or "unnamed"


@dataclasses.dataclass(frozen=True)
class Frame:
    """Where a node is visited.

    Attributes:
        opsets: The versions that the model, or the function around the node, imports.
        attributes: The attributes of that function.
        guards: The node runs only where none of these is zero.
        callers: The nodes that called the functions around it, outermost first.
        depth: The number of subgraphs and functions around it.
    """

    opsets: Mapping[str, int]
    attributes: Mapping[str, Binding] = dataclasses.field(default_factory=dict)
    guards: tuple[Int, ...] = ()
    callers: tuple[ir.Node, ...] = ()
    depth: int = 0


class Context:
    """All that a rule can ask of the solver.

    This base class knows nothing. It serves a call that is read after the analysis.

    Attributes:
        for_report: Whether the facts may rest on the assumptions of `Analysis.for_report`.
    """

    for_report = False
    _symbols_made = 0

    def fresh(self, name: str, lo: int, hi: int, origin: Origin) -> Int:
        """A symbol that differs from all others of this context."""
        self._symbols_made += 1
        return symbol(f"{name}'{self._symbols_made}", lo, hi, origin)

    def current(self, x: Int) -> Int:
        """`x` simplified by the requirements so far."""
        return x

    def fits(self, x: Int, lo: int, hi: int) -> bool:
        """Whether `x` is proven to stay in a range."""
        return at_least(x, lo) and at_least(hi, x)


class Call(Operands[Expr]):
    """One node with the facts about its inputs. An omitted input is None.

    Attributes:
        requirements: What the node's rule has required so far.
    """

    __slots__ = ("_on_requirement", "context", "frame", "inputs", "requirements")

    def __init__(
        self,
        node: ir.Node,
        inputs: Sequence[Fact | None],
        frame: Frame,
        context: Context | None = None,
        on_requirement: Callable[[Call, Requirement, tuple[Int, ...]], None] | None = None,
    ) -> None:
        """`on_requirement` also gets those of a requirement's guards that the rule gave."""
        self.node = node
        self.inputs = inputs
        self.frame = frame
        self.context = context or Context()
        self.requirements: list[Requirement] = []
        self._on_requirement = on_requirement

    @property
    def opset(self) -> int:
        return self.frame.opsets.get(self.node.domain, 1)

    # Inputs

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    def fact(self, index: int = 0) -> Fact:
        return (self.inputs[index] if index < len(self.inputs) else None) or UNKNOWN

    def rank(self, index: int = 0) -> int | None:
        dims = self.fact(index).dims
        return None if dims is None else len(dims)

    def dtype(self, index: int = 0) -> ir.DataType | None:
        return self.fact(index).dtype

    def shape(
        self, index: int = 0, *, rank: int | None = None, min_rank: int = 0
    ) -> tuple[Int, ...]:
        """An input's dims. Gives up if its rank is unknown, or is not the one asked for."""
        dims = self.fact(index).dims
        if dims is None or len(dims) < min_rank or (rank is not None and len(dims) != rank):
            raise Unknown
        return dims

    def elements(self, index: int) -> tuple[Any, ...]:
        """A small input's elements, of any type."""
        if (found := self.fact(index).elements) is None:
            raise Unknown
        return found

    def ints(self, index: int) -> tuple[int, ...] | None:
        """Like `elements`, for an input that must be constant. None if it is omitted."""
        if not self.has(index):
            return None
        expect(self.fact(index).constant is not None)
        return self.elements(index)

    def sizes(self, index: int) -> tuple[Int, ...]:
        """Like `elements`, for an input that must hold integers."""
        expect(self.dtype(index) in INTEGER_RANGES)
        return self.elements(index)

    def size(self, index: int) -> Int:
        """The integer in an input that has one element."""
        found = self.sizes(index)
        expect(len(found) == 1)
        return found[0]

    def axes(self, index: int) -> tuple[int, ...] | None:
        """Like `ints`, for an input that must hold integers."""
        expect(not self.has(index) or self.dtype(index) in INTEGER_RANGES)
        return self.ints(index)

    def attribute(self, name: str) -> ir.Attr | None:
        attr = self.node.attributes.data.get(name)
        if attr is None or attr.ref_attr_name is None:
            return attr
        bound = self.frame.attributes.get(attr.ref_attr_name)
        if isinstance(bound, Unknown):
            raise Unknown
        return bound

    # Results and requirements

    def result(self, dims: Sequence[Int | None] | None, dtype: ir.DataType | None = None) -> Fact:
        """A tensor with these dims, by default of the first input's type."""
        return Fact(self.dtype() if dtype is None else dtype, None if dims is None else tuple(dims))

    def unknown_length(self, *factors: Int) -> Int:
        """A length that depends on data and is at most the product of `factors`."""
        most = math.prod(max(upper(factor), 0) for factor in factors)
        return self.context.fresh(output_name(self.node), 0, min(most, MAX_DIM), Origin.LENGTH)

    def same(self, a: Int, b: Int, *operands: Operand) -> Int:
        """Require two sizes to be equal, and return the simpler."""
        if a == b:
            return a
        if not equal(a, b):
            self.require(Need.EQUAL, a, b, *operands)
        return min(a, b, key=complexity)

    def at_least(self, a: Int, b: Int, *operands: Operand) -> Int:
        """Require `a >= b`, and return `a`."""
        if not at_least(a, b):
            self.require(Need.AT_LEAST, a, b, *operands)
        return self.context.current(a)

    def broadcast(self, *shapes: Sequence[Int], traced: bool = True) -> tuple[Int, ...]:
        """Broadcast shapes. With `traced`, shape i is that of input i, which messages then name."""
        expect(len(shapes) > 0)
        result = tuple(shapes[0])
        for index, shape in enumerate(shapes[1:], 1):
            if shape == result or not shape:
                continue
            dims = [1] * (len(shape) - len(result)) + list(result)
            for axis in range(-len(shape), 0):  # shapes line up at their ends
                a, b = dims[axis], shape[axis]
                if a == 1:
                    dims[axis] = b
                elif a != b and b != 1 and not equal(a, b):
                    operands = _broadcast_operands(shapes, index, axis) if traced else ()
                    self.require(Need.BROADCAST, a, b, *operands)
                    dims[axis] = broadcast(self.context.current(a), self.context.current(b))
            result = tuple(dims)
        return result

    def require(
        self,
        need: Need,
        a: Int,
        b: Int,
        *operands: Operand,
        only_if: Sequence[Int] = (),
        certainty: Certainty = Certainty.ALWAYS,
    ) -> None:
        """Record that the node needs this relation of `a` and `b`, unless an `only_if` is zero."""
        own_guards = may_be_zero(only_if)
        sources = tuple(map(self._source, (*operands, None, None)[:2]))
        guards = may_be_zero(self.frame.guards) + own_guards
        requirement = Requirement(self.node, need, a, b, sources, guards, certainty)
        if not requirement.constant_verdict:
            self.requirements.append(requirement)
            if self._on_requirement is not None:
                self._on_requirement(self, requirement, own_guards)

    def _source(self, operand: Operand) -> SizeSource | None:
        if operand is None or not self.has(operand[0]):  # it may be an attribute
            return None
        value = self.node.inputs[operand[0]]
        return None if value is None else SizeSource(value, operand[1])


def _broadcast_operands(shapes: Sequence[Sequence[Int]], index: int, axis: int) -> list[Operand]:
    """The two input axes that are broadcast: the first that is not 1, and that of `index`."""
    first = next(i for i, shape in enumerate(shapes) if len(shape) >= -axis and shape[axis] != 1)
    return [(i, len(shapes[i]) + axis) for i in (first, index)]
