"""Writing a standard node for the opset in force."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import onnx
import onnx_ir as ir

from onnx_preflight.ops.operands import NAMED_INPUTS

AttributeValue = int | float | str | Sequence[int] | ir.TensorProtocol

_IR_VERSION = 8  # any that every runtime reads will do for one node


def for_opset(
    op_type: str,
    opset: int,
    inputs: Sequence[ir.Value | None],
    attributes: Mapping[str, AttributeValue],
    constant: Callable[[Sequence[int]], ir.Value],
) -> tuple[list[ir.Value | None], dict[str, AttributeValue]]:
    """The inputs and attributes of a node, with each list of integers where the opset wants it.

    `Squeeze(x, axes=[0])` stays so before opset 13, and is `Squeeze(x, constant([0]))` from then.
    """
    placed, kept = list(inputs), dict(attributes)
    for name, (index, first_opset) in NAMED_INPUTS.get(op_type, {}).items():
        numbers = kept.get(name)
        if opset >= first_opset and isinstance(numbers, Sequence) and not isinstance(numbers, str):
            placed += [None] * (index + 1 - len(placed))
            placed[index] = constant(numbers)
            del kept[name]
    return placed, kept


@functools.cache
def takes_type(op_type: str, opset: int, dtype: ir.DataType) -> bool:
    """Whether the spec lets an op work on tensors of a type. Min takes integers from opset 12."""
    if not onnx.defs.has(op_type, opset):
        return False
    allowed = onnx.defs.get_schema(op_type, opset).type_constraints[0].allowed_type_strs
    return f"tensor({dtype.name.lower()})" in allowed


def identity_takes_containers(opset: int) -> bool:
    """Whether an Identity can pass on sequences and optionals too."""
    return opset >= 16


def integer_extreme(
    op_type: str, opset: int, a: ir.Value | int, b: ir.Value | int, make: Callable[..., ir.Value]
) -> ir.Value:
    """The Min or the Max of two int64 values. `make(op_type, *inputs)` adds a node."""
    if takes_type(op_type, opset, ir.DataType.INT64):
        return make(op_type, a, b)
    return make("Where", make("Less" if op_type == "Min" else "Greater", a, b), a, b)


def alone(node: ir.Node, inputs: Sequence[ir.Value | None], opsets: Mapping[str, int]) -> bytes:
    """A serialized model of only this node, which reads the given values as its inputs."""
    results = [ir.val(f"y{index}") for index in range(len(node.outputs))]
    copy = ir.Node(node.domain, node.op_type, inputs, node.attributes.values(), outputs=results)
    fed = list(filter(None, inputs))
    graph = ir.Graph(fed, results, nodes=[copy], opset_imports=dict(opsets), name="node")
    return ir.to_proto(ir.Model(graph, ir_version=_IR_VERSION)).SerializeToString()
