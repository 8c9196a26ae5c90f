"""What a rule sees of a node, and the table of rules."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import onnx_ir as ir

from onnx_preflight.analysis.arithmetic import broadcast
from onnx_preflight.analysis.bounds import at_least, equal, upper
from onnx_preflight.analysis.expr import Expr, Int, Origin
from onnx_preflight.analysis.facts import MAX_DIM, UNKNOWN, Fact, Need

if TYPE_CHECKING:
    from onnx_preflight.analysis.engine import Engine

Rule = Callable[["Call"], Fact | Sequence[Fact]]
Operand = tuple[int, int | None] | None  # an input's index, and an axis of it

RULES: dict[tuple[str, str], Rule] = {}


def register_rule(*op_types: str, domain: str = "") -> Callable[[Rule], Rule]:
    """Decorate a function that gives an op's output facts from a `Call`."""

    def register(rule: Rule) -> Rule:
        RULES.update({(domain, op_type): rule for op_type in op_types})
        return rule

    return register


class Unknown(Exception):
    """A rule lacks something that it needs. ONNX's own inference then has a try."""


# What a rule raises on a malformed node. The node's outputs are then unknown.
MALFORMED = (Unknown, ArithmeticError, LookupError, TypeError, ValueError, AttributeError)


class Call:
    """One node with the facts about its inputs. An omitted input is None."""

    __slots__ = ("engine", "inputs", "node")

    def __init__(self, engine: Engine, node: ir.Node, inputs: list[Fact | None]) -> None:
        self.engine, self.node, self.inputs = engine, node, inputs

    @property
    def opset(self) -> int:
        return self.engine.frame.opsets.get(self.node.domain, 1)

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    def fact(self, index: int = 0) -> Fact:
        return (self.inputs[index] if index < len(self.inputs) else None) or UNKNOWN

    def dtype(self, index: int = 0) -> ir.DataType | None:
        return self.fact(index).dtype

    def shape(self, index: int = 0) -> tuple[Int, ...]:
        """An input's dims. Gives up on the rule if its rank is unknown."""
        dims = self.fact(index).dims
        if dims is None:
            raise Unknown
        return dims

    def elements(self, index: int, attribute: str | None = None) -> tuple[Any, ...]:
        """A small input's elements, or the attribute that older opsets use for it."""
        found = (
            self.attr(attribute) if attribute and not self.has(index) else self.fact(index).elements
        )
        if found is None:
            raise Unknown
        return tuple(found) if isinstance(found, Sequence) else (found,)

    def ints(self, index: int, attribute: str | None = None) -> tuple[int, ...] | None:
        """Like `elements`, for an operand that must be constant. None if it is omitted."""
        if not self.has(index) and (attribute is None or self.attr(attribute) is None):
            return None
        found = self.elements(index, attribute)
        if any(isinstance(x, Expr) for x in found):
            raise Unknown
        return found

    def attr(self, name: str, default: Any = None) -> Any:
        attr = self.node.attributes.data.get(name)
        if attr is not None and attr.ref_attr_name is not None:
            attr = self.engine.frame.attribute(attr.ref_attr_name)
        return default if attr is None else attr.value

    def axis(self, rank: int, default: int = 0) -> int:
        """The `axis` attribute, counted from the front."""
        return normalized(self.attr("axis", default), rank)

    def result(self, dims: Sequence[Int | None] | None, dtype: ir.DataType | None = None) -> Fact:
        """A tensor with these dims, by default of the first input's type."""
        return Fact(self.dtype() if dtype is None else dtype, None if dims is None else tuple(dims))

    def unknown_length(self, *factors: Int) -> Int:
        """A length that depends on data and is at most the product of `factors`."""
        name = self.node.outputs[0].name or "unnamed"
        most = math.prod(max(upper(factor), 0) for factor in factors)
        return self.engine.knowledge.fresh(name, 0, min(most, MAX_DIM), Origin.LENGTH)

    def same(self, a: Int, b: Int, *operands: Operand) -> Int:
        """Require two sizes to be equal, and return the simpler."""
        if a == b:
            return a
        if not equal(a, b):
            self.require(Need.EQUAL, a, b, *operands)
        return min(a, b, key=lambda x: x.size if isinstance(x, Expr) else 0)

    def at_least(self, a: Int, b: Int, *operands: Operand) -> Int:
        """Require `a >= b`, and return `a`."""
        if not at_least(a, b):
            self.require(Need.AT_LEAST, a, b, *operands)
        return self.engine.knowledge.current(a)  # type: ignore[no-any-return]

    def broadcast(self, *shapes: Sequence[Int], traced: bool = True) -> tuple[Int, ...]:
        """Broadcast shapes. With `traced`, they are the leading dims of the inputs, in order."""
        result = tuple(shapes[0])
        for index, shape in enumerate(shapes[1:], 1):
            if shape == result or not shape:
                continue
            dims = [1] * (len(shape) - len(result)) + list(result)
            for back in range(-len(shape), 0):
                a, b = dims[back], shape[back]
                if a != b and a != 1 and b != 1 and not equal(a, b):
                    first = next(
                        i for i, s in enumerate(shapes) if len(s) >= -back and s[back] != 1
                    )
                    ends = [(i, len(shapes[i]) + back) if traced else None for i in (first, index)]
                    self.require(Need.BROADCAST, a, b, *ends)
                    current = self.engine.knowledge.current
                    dims[back] = broadcast(current(a), current(b))
                elif a == 1:
                    dims[back] = b
            result = tuple(dims)
        return result

    def require(
        self, need: Need, a: Int, b: Int, *operands: Operand, only_if: Sequence[Int] = ()
    ) -> None:
        """Record that the node fails unless `a` and `b` relate so, where no `only_if` is zero."""
        self.engine.require(self.node, need, a, b, operands, only_if)


def normalized(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Unknown
    return axis % rank
