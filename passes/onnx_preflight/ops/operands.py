"""A node's attributes, and the operands that old opsets hold in attributes, not inputs."""

from __future__ import annotations

import abc
from typing import Any, Generic, NamedTuple, TypeVar

import onnx_ir as ir

from onnx_preflight.errors import Unknown

Number = TypeVar("Number")  # what stands for an integer that is not constant, such as a size

DATA_TYPES = {int(dtype): dtype for dtype in ir.DataType}


class _Input(NamedTuple):
    position: int
    first_opset: int  # before it, an attribute of the same name holds the operand, if anything does


_KINDS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
REDUCTIONS = tuple(f"Reduce{kind}" for kind in _KINDS)
NAMED_INPUTS = {
    **{op: {"axes": _Input(1, 13 if op == "ReduceSum" else 18)} for op in REDUCTIONS},
    "DFT": {"axis": _Input(2, 20)},
    "Pad": {"pads": _Input(1, 11), "axes": _Input(3, 18)},
    "Reshape": {"shape": _Input(1, 5)},
    "Slice": {
        "starts": _Input(1, 10),
        "ends": _Input(2, 10),
        "axes": _Input(3, 10),
        "steps": _Input(4, 10),
    },
    "Split": {"split": _Input(1, 13)},
    "Squeeze": {"axes": _Input(1, 13)},
    "TopK": {"k": _Input(1, 10)},
    "Unsqueeze": {"axes": _Input(1, 13)},
}


def expect(condition: bool) -> None:
    """Give up, by raising `Unknown`, unless a condition holds."""
    if not condition:
        raise Unknown


def normalized(axis: int, rank: int) -> int:
    """An axis counted from the front."""
    expect(-rank <= axis < rank)
    return axis % rank


def is_given(node: ir.Node, name: str) -> bool:
    """Whether a node has an operand, as an input or as an attribute."""
    position = NAMED_INPUTS[node.op_type][name].position
    return name in node.attributes or any(node.inputs[position : position + 1])


class Operands(abc.ABC, Generic[Number]):
    """A node with what is known of its inputs. A subclass says where that knowledge comes from.

    The accessors raise `Unknown` for an operand that is unknown, of another type, or missing with
    no default.
    """

    __slots__ = ("node",)
    node: ir.Node

    @abc.abstractmethod
    def has(self, index: int) -> bool:
        """Whether an input is there."""

    @abc.abstractmethod
    def rank(self, index: int = 0) -> int | None:
        """An input's rank, if it is known."""

    @abc.abstractmethod
    def sizes(self, index: int) -> tuple[int | Number, ...]:
        """The elements of a small integer input."""

    @abc.abstractmethod
    def attribute(self, name: str) -> ir.Attr | None:
        """The node's attribute, or the function's attribute that it refers to."""

    # Operands by name

    def is_given(self, name: str) -> bool:
        return self.has(self._position(name)) or self.has_attr(name)

    def vector(self, name: str, *, or_scalar: bool = False) -> tuple[int | Number, ...]:
        """The integers in an operand, which must have rank 1 unless `or_scalar`."""
        position = self._position(name)
        if self.has(position):
            expect(self.rank(position) in ((0, 1) if or_scalar else (1,)))
            return self.sizes(position)
        if or_scalar and isinstance(number := self.attr(name), int):
            return (number,)
        return tuple(self._typed(name, ir.AttributeType.INTS))

    def constants(self, name: str, *, or_scalar: bool = False) -> tuple[int, ...]:
        """Like `vector`, for an operand that must be the same in every run."""
        found = self.vector(name, or_scalar=or_scalar)
        numbers = tuple(x for x in found if isinstance(x, int))
        expect(len(numbers) == len(found))
        return numbers

    def _position(self, name: str) -> int:
        return NAMED_INPUTS[self.node.op_type][name].position

    # Attributes

    def attr(self, name: str, default: Any = None) -> Any:
        """An attribute's value, whatever its type."""
        attr = self.attribute(name)
        return default if attr is None else attr.value

    def has_attr(self, name: str) -> bool:
        return self.attr(name) is not None

    def int_attr(self, name: str, default: int | None = None, *, least: int | None = None) -> int:
        found = self.attr(name, default)
        if not isinstance(found, int) or (least is not None and found < least):
            raise Unknown
        return found

    def flag(self, name: str, default: bool = False) -> bool:
        """An attribute that is 0 or 1. Kernels read any other number in their own ways."""
        found = self.int_attr(name, default)
        expect(found in (0, 1))
        return found == 1

    def ints_attr(self, name: str) -> tuple[int, ...]:
        """A list of integers, which is empty if the attribute is missing."""
        return tuple(self._typed(name, ir.AttributeType.INTS)) if self.has_attr(name) else ()

    def str_attr(self, name: str, default: str | None = None) -> str:
        found = self.attr(name, default)
        if not isinstance(found, str):
            raise Unknown
        return found

    def dtype_attr(self, name: str, default: ir.DataType | None = None) -> ir.DataType:
        code = self.int_attr(name, default)
        expect(code in DATA_TYPES)
        return DATA_TYPES[code]

    def tensor_attr(self, name: str) -> ir.TensorProtocol:
        tensor: ir.TensorProtocol = self._typed(name, ir.AttributeType.TENSOR)
        return tensor

    def graph_attr(self, name: str) -> ir.Graph:
        graph: ir.Graph = self._typed(name, ir.AttributeType.GRAPH)
        return graph

    def axis(self, rank: int, default: int = 0) -> int:
        """The `axis` attribute, counted from the front."""
        return normalized(self.int_attr("axis", default), rank)

    def _typed(self, name: str, kind: ir.AttributeType) -> Any:
        attr = self.attribute(name)
        if attr is None or attr.type is not kind or attr.value is None:
            raise Unknown
        return attr.value
