"""What each input is for, judged by the nodes that its values reach. Names play no part."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import onnx_ir as ir

from onnx_preflight.graph import is_op, subgraphs
from onnx_preflight.sizes import InputConstraints
from onnx_preflight.verification.inputs.thresholds import COMPARISONS, Threshold, thresholds

_MOST_STEPS = 400  # from one input, so that many inputs stay linear in the graph

# Ops whose result holds the values of their first input, or of any input.
_MOVES_FIRST = frozenset({
    "Identity", "Cast", "CastLike", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Transpose",
    "Expand", "Tile", "Slice", "Gather", "GatherElements", "GatherND", "Split", "Pad", "ReduceMax",
    "ReduceMin", "ReduceMean", "Clip", "Relu", "Ceil", "Floor", "Round", "Abs", "Trilu",
    "SequenceAt", "ConcatFromSequence", "OptionalGetElement",
})  # fmt: skip
_MOVES_ANY = frozenset({"Concat", "Min", "Max"})


def _uses(**by_op: tuple[int, ...]) -> frozenset[tuple[str, int]]:
    return frozenset((op, index) for op, indices in by_op.items() for index in indices)


# (op, operand): the operand that holds the table.
_INDICES = {
    **dict.fromkeys(_uses(Gather=(1,), GatherElements=(1,), GatherND=(1,), Scatter=(1,)), 0),
    **dict.fromkeys(_uses(ScatterElements=(1,), ScatterND=(1,), GatherBlockQuantized=(1,)), 0),
    ("EmbedLayerNormalization", 0): 2,
    ("EmbedLayerNormalization", 1): 4,
    ("EmbedLayerNormalization", 8): 3,
    ("RotaryEmbedding", 1): 2,  # com.microsoft; the standard op has its tables first
    ("RotaryEmbedding", 3): 1,
}
_KINDS = {
    "length": _uses(LSTM=(4,), GRU=(4,), RNN=(4,), ReverseSequence=(1,)),
    "target": _uses(Reshape=(1,)),
    "count": _uses(
        Slice=(1, 2, 3, 4), TopK=(1,), Range=(0, 1, 2), Loop=(0,), Tile=(1,), Expand=(1,),
        Pad=(1,), ConstantOfShape=(0,), Resize=(3,), OneHot=(1,), Split=(1,), Trilu=(1,),
        Squeeze=(1,), Unsqueeze=(1,), CumSum=(1,), ReduceSum=(1,), SequenceAt=(1,),
    ),
    "mask": _uses(
        Where=(0,), Not=(0,), And=(0, 1), Or=(0, 1), If=(0,), Loop=(1,), Attention=(3,),
        MultiHeadAttention=(4,), EmbedLayerNormalization=(7,),
    ),
    "positive": _uses(
        Div=(1,), Mod=(1,), Reciprocal=(0,), Sqrt=(0,), Log=(0,), Resize=(1, 2), Upsample=(1,),
        BatchNormalization=(4,), QuantizeLinear=(1,), DequantizeLinear=(1,),
    ),
}  # fmt: skip


class _Path(NamedTuple):
    """A value that holds `scale * x + offset` for elements x of the input."""

    value: ir.Value
    scale: float = 1
    offset: float = 0

    def source_of(self, number: float) -> float:
        return (number - self.offset) / self.scale


@dataclass
class Role:
    """How an input is used.

    Attributes:
        kinds: Any of `length`, `target`, `count`, `mask` and `positive`.
        tables: The sizes that it indexes, each with the path that leads there.
        constants: The numbers that it is compared with.
        thresholds: Those of the nodes that it reaches, as values of the input.
        positions: The dims of what it is compared with as a length, and whether unscaled.
    """

    kinds: set[str] = field(default_factory=set)
    tables: list[tuple[Any, _Path]] = field(default_factory=list)
    constants: list[float] = field(default_factory=list)
    thresholds: list[Threshold] = field(default_factory=list)
    positions: list[tuple[tuple[Any, ...], bool]] = field(default_factory=list)


def find_role(port: ir.Value, constraints: InputConstraints) -> Role:
    role, seen = Role(), {port}
    pending = deque([_Path(port)])
    integer = port.dtype is not None and port.dtype.is_integer()
    for _ in range(_MOST_STEPS):
        if not pending:
            break
        path = pending.popleft()
        if abs(path.scale) >= 1000 and (path.source_of(0) == 1 or path.scale <= -1e4):
            role.kinds.add("mask")  # (1 - mask) * -10000
        for node, index in list(path.value.uses())[:_MOST_STEPS]:
            _note(role, path, node, index, constraints)
        for step in _steps(path, constraints, integer):
            if step.value not in seen and 0 < abs(step.scale) < math.inf:
                seen.add(step.value)
                pending.append(step)
    role.constants = [c for c in dict.fromkeys(role.constants) if abs(c) < 2**62]
    return role


def _note(
    role: Role, path: _Path, node: ir.Node, index: int, constraints: InputConstraints
) -> None:
    use = node.op_type, index
    role.kinds.update(kind for kind, uses in _KINDS.items() if use in uses)
    role.thresholds += [
        found._replace(number=path.source_of(found.number))
        for found in thresholds(node, constraints)
    ]
    if use == ("Loop", 0):
        # The counter stops one short of the trip count. Also go well past its thresholds, since a
        # sum over all iterations hides a few wrong ones.
        for counter in (value for body in subgraphs(node) for value in body.inputs[:1]):
            role.thresholds += [
                found._replace(number=path.source_of(times * found.number + 1))
                for found in find_role(counter, constraints).thresholds
                for times in (1, 2)
            ]
    is_integer = _is_integer(path.value, constraints)
    if use in _INDICES and _INDICES[use] < len(node.inputs) and is_integer:
        role.tables += [(size, path) for size in _table_sizes(node, _INDICES[use], constraints)]
    elif use == ("OneHot", 0):
        role.tables += [(int(depth), path) for depth in constraints.constant(node.inputs[1]) or [2]]
    elif use in _KINDS["length"]:
        axis = node.attributes.get_int("time_axis", node.attributes.get_int("layout", 0))
        role.positions.append(((constraints.dims(node.inputs[0]) or ())[axis : axis + 1], True))
    elif node.op_type in COMPARISONS and len(node.inputs) == 2:
        other = node.inputs[1 - index]
        numbers = constraints.constant(other, 2**16) or []
        if node.op_type == "Equal" or len(numbers) == 1:
            role.constants += [path.source_of(number) for number in numbers]
        elif (dims := constraints.dims(other)) != ():
            role.kinds.add("length")
            role.positions.append((dims or (), path.scale == 1))
    elif is_op(node, "Cast") and node.attributes.get_int("to") == ir.DataType.BOOL:
        role.kinds.add("mask")
    if use in _uses(ReduceSum=(0,), CumSum=(0,)) and is_integer:  # counts the tokens
        role.kinds.add("mask")


def _table_sizes(node: ir.Node, operand: int, constraints: InputConstraints) -> list[Any]:
    """The sizes of the axes that a node indexes; None where unknown."""
    dims, attributes = constraints.dims(node.inputs[operand]), node.attributes
    if not dims:
        return [None]
    if node.op_type.endswith("ND"):
        depth = (constraints.dims(node.inputs[1]) or [None])[-1]
        return list(
            dims[attributes.get_int("batch_dims", 0) :][: depth if type(depth) is int else None]
        )
    return [dims[attributes.get_int("axis", attributes.get_int("gather_axis", 0)) % len(dims)]]


def _steps(path: _Path, constraints: InputConstraints, integer: bool) -> Iterator[_Path]:
    """The values that hold the path's elements, perhaps scaled or shifted."""
    for node, index in list(path.value.uses())[:_MOST_STEPS]:
        op = node.op_type
        if (
            op in _MOVES_ANY
            or (op in _MOVES_FIRST, index) == (True, 0)
            or (op == "Where" and index)
        ):
            yield from (path._replace(value=output) for output in node.outputs)
        elif op == "Neg":
            yield _Path(node.outputs[0], -path.scale, -path.offset)
        elif op in ("Add", "Sub", "Mul", "Div") and len(node.inputs) == 2:
            numbers = set(constraints.constant(node.inputs[1 - index]) or ())
            if len(numbers) == 1:
                yield from _arithmetic(path, node, index, numbers.pop())
            elif integer and op in ("Add", "Sub") and _is_integer(path.value, constraints):
                yield path._replace(value=node.outputs[0])
        elif op in ("Loop", "Scan") and (op == "Scan" or index > 1):
            for body in subgraphs(node):
                yield from (path._replace(value=inner) for inner in body.inputs[index : index + 1])


def _is_integer(value: ir.Value, constraints: InputConstraints) -> bool:
    dtype = constraints.fact(value).dtype
    return dtype is None or dtype.is_integer()


def _arithmetic(path: _Path, node: ir.Node, index: int, number: float) -> Iterator[_Path]:
    scale, offset, result = path.scale, path.offset, node.outputs[0]
    if node.op_type == "Add":
        yield _Path(result, scale, offset + number)
    elif node.op_type == "Sub":
        yield (
            _Path(result, -scale, number - offset)
            if index
            else _Path(result, scale, offset - number)
        )
    elif node.op_type == "Mul":
        yield _Path(result, scale * number, offset * number)
    elif index == 0 and number:
        yield _Path(result, scale / number, offset / number)
