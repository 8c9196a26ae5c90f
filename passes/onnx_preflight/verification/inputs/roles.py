"""What each input is for, judged by the nodes that its values reach. Names play no part."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import onnx_ir as ir

from onnx_preflight.analysis import COMPARISONS
from onnx_preflight.graph import is_op, stored_tensor, subgraphs
from onnx_preflight.sizes import InputConstraints

Mark = float | str  # a value that a node holds, or that is fed because of it

NO_LIMIT = 2**62  # a bound beyond this stands for none

_LARGEST_OPERAND = 256  # elements; a larger constant is a weight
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
        readers: The nodes that it reaches, each with the path there and the operand's index.
        positions: The dims of what it is compared with as a length, and whether unscaled.
        is_data: Whether any value of its type may be valid: it is no index, size or mask.
    """

    kinds: set[str] = field(default_factory=set)
    tables: list[tuple[Any, _Path]] = field(default_factory=list)
    constants: list[float] = field(default_factory=list)
    readers: list[tuple[_Path, ir.Node, int]] = field(default_factory=list)
    positions: list[tuple[tuple[Any, ...], bool]] = field(default_factory=list)
    is_data: bool = False

    @property
    def is_binary(self) -> bool:
        """Whether it is a mask and nothing else, so that a rewrite may take it for 0 or 1."""
        return "mask" in self.kinds and not self.tables and not self.is_data

    @property
    def only_counts_trips(self) -> bool:
        uses = {(node.op_type, index) for _, node, index in self.readers}
        return uses & _KINDS["count"] == {("Loop", 0)}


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
            _record_use(role, path, node, index, constraints)
        for step in _steps(path, constraints, integer):
            if step.value not in seen and 0 < abs(step.scale) < math.inf:
                seen.add(step.value)
                pending.append(step)
    role.constants = [c for c in dict.fromkeys(role.constants) if abs(c) < NO_LIMIT]
    role.is_data = not role.tables and role.kinds <= {"positive"}
    for path, node, index in role.readers:
        if (
            is_op(node, "ReduceSum", "CumSum")
            and index == 0
            and _is_integer(path.value, constraints)
        ):
            role.kinds.add("mask")  # it may count the tokens
    return role


def held_values(node: ir.Node, constraints: InputConstraints) -> list[Mark]:
    """The numbers and strings in a node's attributes and small constant operands."""
    values: list[Any] = []
    tensors = [stored_tensor(value, constraints.model) for value in node.inputs if value]
    tensors = [tensor for tensor in tensors if tensor and tensor.size <= _LARGEST_OPERAND]
    for attribute in node.attributes.values():
        if attribute.type is ir.AttributeType.TENSOR:
            tensors.append(attribute.value)
        else:
            values += (
                attribute.value if isinstance(attribute.value, list | tuple) else [attribute.value]
            )
    for tensor in filter(None, tensors):
        values += tensor.numpy().reshape(-1).tolist()
    values = [x.decode(errors="replace") if isinstance(x, bytes) else x for x in values]
    # One object stands for every NaN, so that lists and sets find it equal to itself.
    return [x if x == x else math.nan for x in values if type(x) in (int, float, str)]


def decides_sizes(port: ir.Value) -> bool:
    """Whether an input's values may reach a size or a trip count, by any path."""
    pending, seen = [port], {port}
    while pending:
        for node, index in pending.pop().uses():
            use = node.op_type, index
            if use in _KINDS["count"] or use in _KINDS["target"]:
                return True
            if not is_op(node, "Shape", "Size"):
                pending += (value for value in node.outputs if value not in seen)
                seen.update(node.outputs)
    return False


def _record_use(
    role: Role, path: _Path, node: ir.Node, index: int, constraints: InputConstraints
) -> None:
    use = node.op_type, index
    role.kinds.update(kind for kind, uses in _KINDS.items() if use in uses)
    role.readers.append((path, node, index))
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
        is_chosen_by_where = op == "Where" and index > 0
        if op in _MOVES_ANY or (op in _MOVES_FIRST and index == 0) or is_chosen_by_where:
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
        sign = -1 if index else 1
        yield _Path(result, sign * scale, sign * (offset - number))
    elif node.op_type == "Mul":
        yield _Path(result, scale * number, offset * number)
    elif index == 0 and number:
        yield _Path(result, scale / number, offset / number)
